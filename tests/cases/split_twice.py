"""A wrapper shards batches by rank on top of a sampler that already did."""

import sys

import group
import torch
import torch.distributed as dist
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, TensorDataset


class EveryOtherBatch:
    def __init__(self, batches):
        self.batches = batches

    def __iter__(self):
        return iter(list(self.batches)[dist.get_rank() :: dist.get_world_size()])


if __name__ == "__main__":
    group.join()
    numbers = TensorDataset(torch.arange(1_600))
    batches = BatchSampler(DistributedSampler(numbers), 20, drop_last=False)
    if "--fixed" not in sys.argv:
        batches = EveryOtherBatch(batches)
    mine = [n for (batch,) in DataLoader(numbers, batch_sampler=batches) for n in batch.tolist()]
    seen = [None, None]
    dist.all_gather_object(seen, mine)
    if dist.get_rank() == 0:
        print(f"symptom: {len({*seen[0], *seen[1]})} of {len(numbers)} samples read")
    dist.destroy_process_group()

# case: {"launcher": "torchrun", "finding": "missing-samples", "names": "800"}
