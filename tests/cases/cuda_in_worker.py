"""The dataset moves each sample to the GPU. Without a GPU the worker fails on the same line."""

import sys

import torch
from torch.utils.data import DataLoader, Dataset


class Frames(Dataset):
    def __init__(self, device):
        self.device = device

    def __len__(self):
        return 40

    def __getitem__(self, index):
        return torch.full((4,), float(index)).to(self.device)


if __name__ == "__main__":
    frames = Frames("cpu" if "--fixed" in sys.argv else "cuda")
    loader = DataLoader(
        frames, 4, num_workers=1, multiprocessing_context="spawn", persistent_workers=True
    )
    print(f"symptom: {len(list(loader))} batches made on {frames.device}")

# case: {"finding": "cuda-in-worker", "names": "cuda_in_worker.py:17"}
