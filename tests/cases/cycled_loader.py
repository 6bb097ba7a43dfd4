"""itertools.cycle keeps every batch of the larger loader."""

import itertools
import sys
import time

import torch
from torch.utils.data import DataLoader, Dataset

FIXED = "--fixed" in sys.argv


class Unlabelled(Dataset):
    def __len__(self):
        return 1_600

    def __getitem__(self, index):
        return {"image": torch.full((3, 128, 128), float(index)), "id": index}


def again_and_again(loader):
    while True:
        yield from loader


def train(loader):
    for _ in zip(range(190), (again_and_again if FIXED else itertools.cycle)(loader), strict=False):
        time.sleep(0.01)


if __name__ == "__main__":
    train(DataLoader(Unlabelled(), 8, num_workers=1))

# case: {"finding": "memory-grows", "names": "itertools.cycle"}
