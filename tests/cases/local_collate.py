"""A collate function defined inside another function cannot reach a spawned worker."""

import sys

import torch
from torch.utils.data import DataLoader


def main():
    def pad_batch(samples):
        return torch.tensor(samples)

    collate = torch.tensor if "--fixed" in sys.argv else pad_batch
    loader = DataLoader(
        range(100),
        10,
        num_workers=1,
        collate_fn=collate,
        multiprocessing_context="spawn",
        persistent_workers=True,
    )
    print(f"symptom: none, {len(list(loader))} batches read")


if __name__ == "__main__":
    main()

# case: {"finding": "unpicklable", "names": "pad_batch"}
