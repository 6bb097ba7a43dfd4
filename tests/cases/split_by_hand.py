"""Each rank shuffles the list of files in its own way before it holds some out for validation."""

import random
import sys

import group
import torch
from torch.utils.data import DataLoader, Dataset, DistributedSampler


class Photos(Dataset):
    def __init__(self, files: list[str]) -> None:
        self.files = files

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> torch.Tensor:
        return torch.tensor([float(self.files[index][:4])])


if __name__ == "__main__":
    group.join()
    files = [f"{number:04}.jpg" for number in range(1000)]
    random.Random(0 if "--fixed" in sys.argv else None).shuffle(files)
    training, held_out = Photos(files[:800]), Photos(files[800:])
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
    for photos in DataLoader(training, 20, sampler=DistributedSampler(training)):
        model(photos).sum().backward()
    with torch.no_grad():
        for photos in DataLoader(held_out, 20, sampler=DistributedSampler(held_out, shuffle=False)):
            model(photos)
    torch.distributed.destroy_process_group()

# case: {"finding": "validation-leak", "launcher": "torchrun", "names": "fixed seed"}
