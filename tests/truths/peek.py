"""A look at one batch before each epoch is not an epoch: there are 3, and every sample is read."""

import torch
from torch.utils.data import DataLoader

if __name__ == "__main__":
    loader = DataLoader(torch.zeros(2_048, 4), 32, shuffle=True)
    for epoch in range(3):
        print(f"epoch {epoch}, batches of {len(next(iter(loader)))}")
        for batch in loader:
            pass
