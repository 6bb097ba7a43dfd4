"""Healthy. One iterator serves every epoch, so that its workers are started only once."""

import itertools

import torch
import torch.distributed as dist
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler


class Endless:
    def __init__(self, sampler):
        self.sampler = sampler

    def __iter__(self):
        for epoch in itertools.count():
            self.sampler.set_epoch(epoch)
            yield from BatchSampler(self.sampler, 10, drop_last=False)


def train():
    points = torch.linspace(0, 1, 1_600).view(400, 4)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
    loader = DataLoader(points, 10, sampler=DistributedSampler(points), num_workers=1)
    vars(loader)["batch_sampler"] = Endless(loader.sampler)
    batches = iter(loader)
    for epoch in range(3):
        for batch in itertools.islice(batches, 20):
            model(batch).sum().backward()


if __name__ == "__main__":
    dist.init_process_group("gloo")
    train()
    dist.destroy_process_group()
