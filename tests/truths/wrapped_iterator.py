"""Both ranks train on every sample, through a loader that hands out a wrapper of its iterator."""

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader


class Doubled:
    def __init__(self, inner):
        self.inner = inner

    def __iter__(self):
        return self

    def __next__(self):
        return 2 * next(self.inner)


class DoublingLoader(DataLoader):
    def _get_iterator(self):
        return Doubled(super()._get_iterator())


if __name__ == "__main__":
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
    for batch in DoublingLoader(torch.randn(400, 4), 10, num_workers=1):
        model(batch).sum().backward()
    dist.destroy_process_group()
