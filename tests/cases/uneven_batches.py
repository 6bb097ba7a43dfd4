"""A split by hand leaves one rank a batch more, and its last all-reduce has no partner."""

import sys
import time
from datetime import timedelta

import group
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Subset, TensorDataset

if __name__ == "__main__":
    group.join()
    fixed = "--fixed" in sys.argv
    rows = TensorDataset(torch.rand(400 if fixed else 401, 4, generator=torch.manual_seed(0)))
    mine = Subset(rows, range(dist.get_rank(), len(rows), 2))
    impatient = dist.new_group(timeout=timedelta(seconds=5))
    model = DistributedDataParallel(torch.nn.Linear(4, 1), process_group=impatient)
    loader = DataLoader(mine, 10)
    print(f"symptom: rank {dist.get_rank()} has {len(loader)} batches", flush=True)
    for (batch,) in loader:
        model(batch).sum().backward()
    time.sleep(0 if fixed else 8)
    dist.destroy_process_group()

# case: {"launcher": "torchrun", "finding": "uneven-batches", "names": "21"}
