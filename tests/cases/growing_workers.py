"""Forked workers only read the dataset, yet each ends up with its own copy."""

import sys

import numpy as np
import psutil
from torch.utils.data import DataLoader, Dataset


class Boxes(Dataset):
    def __init__(self, packed):
        self.class_names = [f"class {i}" for i in range(80)]
        if packed:
            self.annotations = np.zeros(250_000, [("id", "i8"), ("box", "f8", 16)])
            self.annotations["id"] = np.arange(250_000)
        else:
            self.annotations = [
                {"id": i, "box": [i + k / 7 for k in range(16)]} for i in range(250_000)
            ]

    def __len__(self):
        return len(self.annotations)

    def __getitem__(self, index):
        row = self.annotations[index]
        return row["id"], sum(row["box"])


if __name__ == "__main__":
    loader = DataLoader(
        Boxes("--fixed" in sys.argv),
        500,
        shuffle=True,
        num_workers=2,
        multiprocessing_context="fork",
    )
    for step, _ in enumerate(loader):
        if step == len(loader) - 1:
            private = max(p.memory_full_info().uss for p in psutil.Process().children())
    print(f"symptom: a worker ended with {private >> 20} MiB of private memory")

# case: {"finding": "dataset-copied-per-worker", "names": "annotations"}
