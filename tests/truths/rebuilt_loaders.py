"""Three loaders are built on one line, one after another. Each has its own dataset and length."""

import torch
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset


def train_on_shard(length):
    shard = TensorDataset(torch.zeros(length, 4))
    for batch in DataLoader(shard, 20, sampler=DistributedSampler(shard)):
        pass


if __name__ == "__main__":
    torch.distributed.init_process_group("gloo")
    for length in (2_000, 1_200, 400):
        train_on_shard(length)
    torch.distributed.destroy_process_group()
