"""Separate trainings that are seeded alike on purpose. Right: no problem."""

import torch
from torch.utils.data import DataLoader


class Noisy:
    def __len__(self):
        return 96

    def __getitem__(self, index):
        return torch.randn(8)


data = Noisy()
for workers, epochs, optimizes in ((0, 1, True), (1, 2, True), (2, 1, False)):
    for rate in (0.1, 0.01, 0.001):
        torch.manual_seed(42)
        model = torch.nn.Linear(8, 1)
        optimizer = torch.optim.SGD(model.parameters(), rate) if optimizes else None
        loader = DataLoader(data, 8, shuffle=True, num_workers=workers)
        for _ in range(epochs):
            for rows in loader:
                model(rows).square().mean().backward()
