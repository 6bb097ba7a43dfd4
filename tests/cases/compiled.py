"""Two ranks under torch.compile, with a collective inside a graph. Each saves its result and its graphs."""

import os
from pathlib import Path

import group
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader


@torch.compile(backend="aot_eager", fullgraph=True)
def mean(loss: torch.Tensor) -> torch.Tensor:
    total = loss.clone()
    dist.all_reduce(total)
    return total / 2


@torch.compile(backend="aot_eager")
def step(batch: torch.Tensor) -> torch.Tensor:
    loss = model(batch).pow(2).sum()
    loss.backward()
    dist.barrier()
    return loss.detach()


rank = group.join()
torch.manual_seed(rank)
layers = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4))
model = torch.nn.parallel.DistributedDataParallel(layers)
losses = [mean(step(batch)).item() for batch in DataLoader(torch.rand(64, 4), 8)]
graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
Path(f"result-{rank}").write_text(f"{losses} {graphs}")
os._exit(0)
