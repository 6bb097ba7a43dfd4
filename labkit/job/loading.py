"""Builds a rank's DataLoader: its share of the data, its batch sampler and its collate object."""

import gc
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch.utils import data

from labkit.experiment import Experiment
from labkit.job import datasets, gpu


def augment(tokens: Any) -> Any:
    """Per-sample work. It takes one sample's array or a whole batch's tensor alike."""
    for _ in range(20):
        tokens = tokens * 31 % datasets.VOCABULARY
    return tokens


class Batches:
    """A batch sampler whose lists of indices are built before the epoch starts."""

    def __init__(self, sampler: Any, batch_size: int, multiple_of: int = 1) -> None:
        self.sampler = sampler
        self.batch_size = batch_size
        self.multiple_of = multiple_of
        self._build()

    def set_epoch(self, epoch: int) -> None:
        if epoch and isinstance(self.sampler, data.DistributedSampler):
            self.sampler.set_epoch(epoch)
            self._build()

    def _build(self) -> None:
        lists = list(data.BatchSampler(self.sampler, self.batch_size, drop_last=False))
        extra = -len(lists) % self.multiple_of
        self.lists = lists + (lists[:1] * extra)

    def __iter__(self) -> Iterator[list[int]]:
        return iter(self.lists)

    def __len__(self) -> int:
        return len(self.lists)


class Pad:
    """Collates samples into one tensor, padded with zeros to the longest."""

    def __init__(self, experiment: Experiment, lists_sample_ids: bool) -> None:
        self.augments = experiment.augment == "worker"
        self.device = gpu.current if experiment.cuda_trigger == "collate" else None
        self.lists_sample_ids = lists_sample_ids

    def __call__(self, samples: list[Any]) -> dict[str, Any]:
        if not self.lists_sample_ids:
            samples = [datasets.Sample(-1, datasets.tokens_of(sample)) for sample in samples]
        ids, rows = zip(*samples, strict=True)
        if self.augments:
            rows = tuple(augment(row.astype(np.int64)) for row in rows)
        lengths = np.array([*map(len, rows)])
        filled = np.arange(max(1, lengths.max())) < lengths[:, None]
        padded = np.zeros(filled.shape, np.int16)  # The vocabulary fits in 16 bits.
        padded[filled] = np.concatenate(rows)
        batch = torch.from_numpy(padded)
        if self.device is not None:
            batch = gpu.move(batch, self.device)  # cuda_trigger="collate"
        return {"tokens": batch, "sample_ids": list(ids)}


class StartWorker:
    def __init__(self, experiment: Experiment) -> None:
        self.collects = experiment.garbage != "default"
        self.device = gpu.current if experiment.cuda_trigger == "worker_init" else None

    def __call__(self, worker: int) -> None:
        if self.collects:
            gc.collect()  # A long run gets one sooner or later.
        if self.device is not None:
            gpu.move(torch.zeros(1), self.device)  # cuda_trigger="worker_init"


def _dataset(e: Experiment, rank: int, ranks: int) -> Any:
    if e.dataset == "photos":
        from labkit.job import photos

        return photos.Photos(e.samples, e.latency_s)
    return datasets.build(e.dataset, e.samples, rank, ranks, split=e.split != "none")


def share_of(e: Experiment, rank: int, ranks: int) -> Any:
    """Return the dataset as this rank holds it."""
    dataset: Any = None
    if e.split != "scatter" or rank == 0:
        dataset = _dataset(e, rank, ranks)
        if isinstance(dataset, data.IterableDataset):
            if e.split == "scatter" or e.augment == "precomputed" or e.feed == "producer":
                raise ValueError(
                    'A stream has no indices, which split="scatter", augment="precomputed" and '
                    'feed="producer" need. Use a dataset with __getitem__.'
                )
            return dataset
        if e.augment == "precomputed":
            rows = (dataset[index].tokens.astype(np.int64) for index in range(len(dataset)))
            dataset = datasets.flatten(map(augment, rows))
    if e.split == "slice":
        return data.Subset(dataset, range(rank, len(dataset), ranks))
    if e.split == "scatter" and ranks > 1:
        shares = None
        if rank == 0:
            shares = [[dataset[i] for i in range(r, len(dataset), ranks)] for r in range(ranks)]
        mine: list[Any] = [None]
        dist.scatter_object_list(mine, shares)
        return Received(mine[0])
    return dataset


class Received(data.Dataset):
    """The samples that rank 0 sent to this rank."""

    def __init__(self, samples: list[datasets.Sample]) -> None:
        self.samples = samples

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> datasets.Sample:
        return self.samples[index]


def make_loader(e: Experiment, rank: int, ranks: int, deals_to: int = 1) -> data.DataLoader:
    """Return a rank's loader. A producer must give equally many batches to `deals_to` ranks."""
    dataset = share_of(e, rank, ranks)
    stream = isinstance(dataset, data.IterableDataset)
    collate: Any = Pad(e, lists_sample_ids=not stream or e.dataset == "stream")
    if e.cuda_trigger == "import":
        from labkit.job.scaling import Scaler

        collate.scaler = Scaler()
    if e.cuda_trigger == "dataset":
        dataset.mean = gpu.move(torch.zeros(1))  # Never used, but pickled with the dataset.

    options: dict[str, Any] = {"batch_size": e.batch_size}
    if not stream:
        sampler: Any = data.SequentialSampler(dataset)
        if e.split == "sampler":
            sampler = data.DistributedSampler(dataset, num_replicas=ranks, rank=rank)
        options = {"batch_sampler": Batches(sampler, e.batch_size, deals_to)}
    if e.num_workers:
        if e.preload_torch and "forkserver" in mp.get_all_start_methods():
            mp.set_forkserver_preload(["torch"])
        options |= {
            "multiprocessing_context": e.start_method,
            "prefetch_factor": e.prefetch_factor,
            "persistent_workers": e.persistent_workers,
            "worker_init_fn": StartWorker(e),
        }
    if e.garbage == "freeze":
        gc.freeze()
    if e.dataset != "photos":
        options["collate_fn"] = collate
    return data.DataLoader(
        dataset,
        num_workers=e.num_workers,
        pin_memory=e.pin_memory and gpu.KIND == "cuda",
        **options,
    )


def start_epoch(e: Experiment, loader: data.DataLoader, epoch: int) -> None:
    if e.set_epoch and isinstance(loader.batch_sampler, Batches):
        loader.batch_sampler.set_epoch(epoch)
    elif e.set_epoch and isinstance(loader.sampler, data.DistributedSampler):
        loader.sampler.set_epoch(epoch)


def for_a_while(loader: data.DataLoader, seconds: float) -> Iterator[Any]:
    """Yield an epoch's batches, until `seconds` after the first. 0 is no limit."""
    first = None
    for batch in loader:
        first = first or time.time()
        yield batch
        if seconds and time.time() > first + seconds:
            return
