"""Rank 0 writes a picture at every step, and the other rank waits for it in the all-reduce."""

import sys
import time

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler


def log_picture():
    time.sleep(0.06)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    model, data = (
        torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1)),
        torch.rand(2400, 4),
    )
    began = time.perf_counter()
    for step, rows in enumerate(DataLoader(data, 8, sampler=DistributedSampler(data))):
        time.sleep(0.04)
        model(rows).sum().backward()
        if dist.get_rank() == 0 and ("--fixed" not in sys.argv or step % 100 == 0):
            log_picture()
    print(f"symptom: the loop took {time.perf_counter() - began:.1f} s")
    dist.destroy_process_group()

# case: {"finding": "slow-rank", "names": "log_picture", "launcher": "torchrun with a port"}
