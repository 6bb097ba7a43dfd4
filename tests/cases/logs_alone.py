"""Only rank 0 reduces the loss that it logs, while the other goes on to its next step."""

import sys

import group
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler

if __name__ == "__main__":
    rank, metrics = group.join(), dist.new_group()
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
    rows = torch.arange(3200.0).view(-1, 4)
    for step, batch in enumerate(DataLoader(rows, 10, sampler=DistributedSampler(rows)), 1):
        loss = model(batch).sum()
        loss.backward()
        if step % 25 == 0 and (rank == 0 or "--fixed" in sys.argv):
            dist.all_reduce(loss.detach(), group=metrics)
    dist.destroy_process_group()

# case: {"launcher": "torchrun", "finding": "hang", "names": "the backward pass", "seconds": 20}
