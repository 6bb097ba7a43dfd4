"""A shuffling DistributedSampler is never told the epoch."""

import sys

import group
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

if __name__ == "__main__":
    group.join()
    numbers = TensorDataset(torch.arange(800))
    sampler = DistributedSampler(numbers, shuffle=True)
    training = DataLoader(numbers, 20, sampler=sampler)
    held_out = TensorDataset(torch.arange(800, 1_000))
    validation = DataLoader(held_out, 20, sampler=DistributedSampler(held_out, shuffle=False))
    orders = set()
    for epoch in range(3):
        if "--fixed" in sys.argv:
            sampler.set_epoch(epoch)
        orders.add(tuple(n for (batch,) in training for n in batch.tolist()))
        for _ in validation:
            pass
    if dist.get_rank() == 0:
        print(f"symptom: {len(orders)} distinct training orders in 3 epochs")
    dist.destroy_process_group()

# case: {"launcher": "torchrun", "finding": "same-order-every-epoch", "names": "set_epoch"}
