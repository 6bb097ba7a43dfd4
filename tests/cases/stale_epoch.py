"""A stream shuffles by its epoch number, which its persistent workers never see change."""

import random
import sys

from torch.utils.data import DataLoader, IterableDataset, get_worker_info


class Shards(IterableDataset):
    def __init__(self):
        self.epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        worker, order = get_worker_info(), list(range(600))
        random.Random(self.epoch).shuffle(order)
        return iter(order[worker.id :: worker.num_workers])


if __name__ == "__main__":
    shards = Shards()
    loader = DataLoader(shards, 20, num_workers=2, persistent_workers="--fixed" not in sys.argv)
    orders = set()
    for epoch in range(4):
        shards.set_epoch(epoch)
        orders.add(tuple(i for batch in loader for i in batch.tolist()))
    print(f"symptom: {len(orders)} distinct orders in 4 epochs")

# case: {"finding": "stale-workers", "names": ".epoch"}
