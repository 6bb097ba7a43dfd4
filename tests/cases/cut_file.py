"""The script writes a mapped file anew and shorter, while its workers read it."""

import os
import resource
import sys
import tempfile

import numpy as np
from torch.utils.data import DataLoader, Dataset

FIXED = "--fixed" in sys.argv


class Rows(Dataset):
    def __init__(self, path):
        self.table = np.load(path, mmap_mode="r")

    def __len__(self):
        return len(self.table)

    def __getitem__(self, index):
        return self.table[index].copy()


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with tempfile.TemporaryDirectory() as folder:
        np.save(path := f"{folder}/rows.npy", np.ones((400, 1024)))
        for step, _ in enumerate(DataLoader(Rows(path), 10, num_workers=2)):
            if step == 10:
                if FIXED:
                    os.unlink(path)
                np.save(path, np.ones(1))

# case: {"finding": "worker-killed", "names": "a mapped file"}
