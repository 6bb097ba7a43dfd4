"""A memoised function keeps every image. With a limit, it fills and then stays level."""

import functools
import sys
import time

import numpy as np
from torch.utils.data import DataLoader, Dataset

FIXED = "--fixed" in sys.argv


@functools.lru_cache(maxsize=200 if FIXED else None)
def decode(index):
    return np.full((256, 256), index, np.float32)


class Images(Dataset):
    def __len__(self):
        return 2_000

    def __getitem__(self, index):
        return decode(index)[:8, :8].copy()


if __name__ == "__main__":
    for _ in DataLoader(Images(), 10, num_workers=2):
        time.sleep(0.01)

# case: {"finding": "memory-grows", "names": "memoised function decode"}
