"""Quick workers fill deep queues with large batches."""

import sys
import time

import torch
from torch.utils.data import DataLoader


class Volumes:
    def __len__(self):
        return 120

    def __getitem__(self, index):
        return torch.full((2**21,), float(index))


if __name__ == "__main__":
    depth = None if "--fixed" in sys.argv else 28
    for _ in DataLoader(Volumes(), num_workers=2, prefetch_factor=depth):
        time.sleep(0.04)

# case: {"finding": "prefetch-memory", "names": "prefetch_factor=2,"}
