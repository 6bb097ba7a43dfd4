"""A step deep in the transform is given a new size, which persistent workers never see."""

import sys

import torch
from torch.utils.data import DataLoader, Dataset, Subset


class Crop(torch.nn.Module):
    def __init__(self, size):
        super().__init__()
        self.size = size

    def forward(self, image):
        return image[: self.size]


class Images(Dataset):
    def __init__(self):
        self.first, self.steps = 8, [abs, Crop(8)]

    def __len__(self):
        return 100

    def __getitem__(self, index):
        image = torch.full((64,), float(index))
        for step in self.steps:
            image = step(image)
        return image


if __name__ == "__main__":
    images, kept = Images(), "--fixed" not in sys.argv
    loader = DataLoader(Subset(images, range(80)), 10, num_workers=1, persistent_workers=kept)
    for epoch in range(4):
        if epoch == 2:
            images.steps[1].size = 32
        list(loader)

# case: {"finding": "stale-workers", "names": "dataset.dataset.steps[1].size"}
