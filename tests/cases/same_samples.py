"""DDP does not split the input: without a sampler both ranks report one loss."""

import sys

import group
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

if __name__ == "__main__":
    group.join()
    torch.manual_seed(0)
    points = TensorDataset(torch.randn(2_000, 8), torch.randn(2_000, 1))
    sampler = DistributedSampler(points) if "--fixed" in sys.argv else None
    model = DistributedDataParallel(torch.nn.Linear(8, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for inputs, targets in DataLoader(points, 20, sampler=sampler):
        optimizer.zero_grad()
        loss = torch.nn.functional.mse_loss(model(inputs), targets)
        loss.backward()
        optimizer.step()
    losses = [None, None]
    dist.all_gather_object(losses, round(loss.item(), 4))
    if dist.get_rank() == 0:
        print(f"symptom: last loss by rank {losses}")
    dist.destroy_process_group()

# case: {"launcher": "torchrun", "finding": "duplicate-samples", "names": "DistributedSampler"}
