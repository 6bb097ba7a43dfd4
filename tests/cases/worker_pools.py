"""Each worker multiplies matrices in a pool of threads that torch does not limit."""

import os
import sys
import time

os.environ["OPENBLAS_NUM_THREADS"] = "1" if "--fixed" in sys.argv else str(os.cpu_count())

import numpy as np
from torch.utils.data import DataLoader


class Products:
    def __len__(self):
        return 100

    def __getitem__(self, index):
        square = np.full((500, 500), float(index))
        return (square @ square).sum()


if __name__ == "__main__":
    for _ in DataLoader(Products(), num_workers=2):
        time.sleep(0.04)

# case: {"finding": "threads-oversubscribed", "severity": "note", "names": "pool of"}
