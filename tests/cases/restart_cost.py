"""Ranks started by mp.spawn wait seconds for the first batch of every epoch."""

import sys
import tempfile
import time

import numpy as np
import torch.distributed as dist
import torch.multiprocessing as mp
from torch.utils.data import DataLoader, Dataset, DistributedSampler


class Corpus(Dataset):
    def __init__(self):
        self.sentences = [np.arange(10 + i % 40) for i in range(30_000)]

    def __len__(self):
        return len(self.sentences)

    def __getitem__(self, index):
        return index, len(self.sentences[index])


def train(rank, store, fixed):
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    corpus = Corpus()
    sampler = DistributedSampler(corpus)
    context = "fork" if fixed else None
    loader = DataLoader(
        corpus, 500, sampler=sampler, num_workers=2, multiprocessing_context=context
    )
    for epoch in range(2):
        sampler.set_epoch(epoch)
        began = time.perf_counter()
        for step, _ in enumerate(loader):
            if step == 0:
                waited = time.perf_counter() - began
    if rank == 0:
        print(f"symptom: second epoch waited {waited:.2f} s for its first batch")
    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        mp.spawn(train, args=(f"{folder}/store", "--fixed" in sys.argv), nprocs=2)

# case: {"finding": "slow-worker-start", "names": "spawn", "may_add": ["dataset-copied-per-worker"]}
