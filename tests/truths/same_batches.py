"""Two ranks read the same batches: `same_batches.py HOW`. Right: a problem only if both have the model."""

import os
import sys

import torch
import torch.distributed as dist
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.data import DataLoader

how, rank = sys.argv[1], int(os.environ["RANK"])
dist.init_process_group("gloo", f"file://{os.environ['STORE']}", rank=rank, world_size=2)
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Linear(16, 1))
if how == "tensor parallel":
    plan = {"0": ColwiseParallel(), "1": RowwiseParallel()}
    model = parallelize_module(model, dist.init_device_mesh("cpu", (2,)), plan)
elif how == "columns by hand":
    model[0].weight.data = torch.randn(2, 16, 8)[rank]
elif how == "DDP within each rank's own group":
    groups = [dist.new_group([each]) for each in range(2)]
    model = torch.nn.parallel.DistributedDataParallel(model, process_group=groups[rank])
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for rows in DataLoader(torch.randn(400, 8), 8, shuffle=True):
    model(rows).square().mean().backward()
    for parameter in model.parameters() if how == "averaged by hand" else ():
        dist.all_reduce(parameter.grad)
dist.destroy_process_group()
