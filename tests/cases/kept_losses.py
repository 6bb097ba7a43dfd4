"""Each rank keeps a logged loss with its autograd graph, and with it every step's activations."""

import sys
import time

import group
import psutil
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

if __name__ == "__main__":
    group.join()
    points = TensorDataset(torch.rand(25_600, 8, generator=torch.manual_seed(0)))
    model = nn.parallel.DistributedDataParallel(nn.Linear(8, 2_048))
    optimiser = torch.optim.SGD(model.parameters(), 0.01)
    history, sizes = [], []
    for step, (batch,) in enumerate(DataLoader(points, 64, sampler=DistributedSampler(points)), 1):
        features = model(batch)
        optimiser.zero_grad()
        features.square().mean().backward()
        optimiser.step()
        smooth_loss = (features.tanh() - features.sigmoid()).square().mean()
        history.append(smooth_loss.item() if "--fixed" in sys.argv else smooth_loss)
        time.sleep(0.02)  # The rest of the accelerator's step.
        if step % 50 == 0:
            sizes.append(psutil.Process().memory_info().rss >> 20)
    if dist.get_rank() == 0:
        print(f"symptom: rank 0's memory every 50 steps is {sizes} MiB")
    dist.destroy_process_group()

# case: {"launcher": "torchrun", "finding": "memory-grows", "names": "history"}
