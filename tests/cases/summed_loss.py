"""A running total of a loss that is never backpropagated keeps each step's graph."""

import sys
import time

import torch
from torch.utils.data import DataLoader


def train(model, loader):
    running = 0
    for batch in loader:
        model(batch).square().mean().backward()
        metric = model(batch).tanh().square().mean()
        running += metric.item() if "--fixed" in sys.argv else metric
        time.sleep(0.005)


if __name__ == "__main__":
    train(torch.nn.Linear(8, 4_096), DataLoader(torch.rand(12_800, 8), 64))

# case: {"finding": "memory-grows", "names": "running is a tensor"}
