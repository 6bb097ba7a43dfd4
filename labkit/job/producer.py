"""`feed="producer"`: one process loads every batch and deals them to the ranks through queues."""

from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from labkit.experiment import Experiment
from labkit.job import datasets, gpu, loading


@datasets.no_exit()
def produce(e: Experiment, queues: list[Any], finished: Any) -> None:
    torch.set_num_threads(1)
    loader = loading.make_loader(e, rank=0, ranks=1, deals_to=len(queues))
    devices = torch.cuda.device_count() if gpu.KIND == "cuda" else len(queues)
    for epoch in range(e.epochs):
        loading.start_epoch(e, loader, epoch)
        for queue in queues:
            queue.put(len(loader) // len(queues))
        for step, batch in enumerate(loader):
            rank = step % len(queues)
            if e.moves_batches == "producer" and e.dataset == "photos":
                batch = [gpu.move(part, rank % devices) for part in batch]
            elif e.moves_batches == "producer":
                batch["tokens"] = gpu.move(batch["tokens"], rank % devices)
            queues[rank].put(batch)
    finished.wait()  # A tensor in a queue is only a handle to this process's memory.


class Inbox(IterableDataset):
    """One rank's queue: each epoch brings a count, then that many batches."""

    def __init__(self, queue: Any) -> None:
        self.queue = queue

    def __iter__(self) -> Iterator[Any]:
        for _ in range(self.queue.get()):
            yield self.queue.get()


class AsItIs:
    def __init__(self, lists_sample_ids: bool = True) -> None:
        self.lists_sample_ids = lists_sample_ids

    def __call__(self, batch: Any) -> Any:
        return batch


def read(queue: Any, lists_sample_ids: bool = True) -> DataLoader:
    return DataLoader(Inbox(queue), batch_size=None, collate_fn=AsItIs(lists_sample_ids))
