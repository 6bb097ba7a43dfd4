"""Batches of 16 MiB, where /dev/shm holds 8."""

import sys

import torch
from torch.utils.data import DataLoader

samples = [torch.ones(2**10 if "--fixed" in sys.argv else 2**20)] * 40
for _ in DataLoader(samples, 4, num_workers=1, timeout=10, multiprocessing_context="fork"):
    pass

# case: {"finding": "shared-memory-full", "names": "8 MiB of shared memory", "shm": "8m"}
