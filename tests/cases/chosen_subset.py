"""Healthy: loaders that read part of the data, repeat samples or stop early on purpose."""

import torch
from torch.utils.data import DataLoader, SubsetRandomSampler, TensorDataset, WeightedRandomSampler

if __name__ == "__main__":
    rows = TensorDataset(torch.arange(1_000))
    training = DataLoader(rows, 32, sampler=SubsetRandomSampler(range(800)), drop_last=True)
    validation = DataLoader(rows, 32, sampler=range(800, 1_000))
    balanced = DataLoader(rows, 32, sampler=WeightedRandomSampler(torch.rand(1_000), 1_000))
    next(iter(training))
    steps = sum(1 for _ in range(2) for loader in (training, validation, balanced) for _ in loader)
    print(f"symptom: none, {steps} steps")

# case: {"finding": null}
