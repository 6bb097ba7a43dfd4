"""Rank 0 validates through the DDP wrapper, whose buffer broadcast the other rank never joins."""

import sys

import group
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

if __name__ == "__main__":
    group.join()
    torch.manual_seed(0)
    train, held_out = TensorDataset(torch.rand(640, 8)), TensorDataset(torch.rand(96, 8))
    model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(8, 4), nn.BatchNorm1d(4)))
    sampler = DistributedSampler(train)
    loader = DataLoader(train, 16, sampler=sampler)
    for epoch in range(2):
        sampler.set_epoch(epoch)
        model.train()
        for (rows,) in loader:
            model(rows).square().mean().backward()
        if dist.get_rank() == 0:
            print(f"symptom: rank 0 starts to validate epoch {epoch}", flush=True)
            judge = (model.module if "--fixed" in sys.argv else model).eval()
            with torch.no_grad():
                for (rows,) in DataLoader(held_out, 16):
                    judge(rows)
        dist.barrier()
    print("finished")
    dist.destroy_process_group()

# case: {"launcher": "torchrun", "finding": "hang", "names": "validates_alone.py:28", "seconds": 20}
