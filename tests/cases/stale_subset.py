"""A new subset is written into the dataset's array each epoch, and persistent workers keep the first."""

import sys

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset


class Negatives(Dataset):
    def __init__(self, shared):
        self.picks = (
            torch.zeros(500, dtype=torch.int64).share_memory_() if shared else np.zeros(500, "i8")
        )

    def redraw(self, seed):
        np.asarray(self.picks)[:] = np.random.default_rng(seed).choice(2_000, 500, replace=False)

    def __len__(self):
        return len(self.picks)

    def __getitem__(self, index):
        return int(self.picks[index])


if __name__ == "__main__":
    negatives = Negatives("--fixed" in sys.argv)
    loader = DataLoader(negatives, 25, shuffle=True, num_workers=2, persistent_workers=True)
    seen = set()
    for epoch in range(6):
        negatives.redraw(epoch)
        for batch in loader:
            seen.update(batch.tolist())
    print(f"symptom: 6 epochs reached {len(seen)} of 2000 samples")

# case: {"finding": "stale-workers", "names": "picks"}
