"""Every rank on the machine loads the same large array."""

import sys
import tempfile

import group
import numpy as np
import psutil
import torch.distributed as dist
from torch.utils.data import DataLoader, Dataset, DistributedSampler


class Spectra(Dataset):
    def __init__(self, path, mapped):
        self.features = np.load(path, mmap_mode="r" if mapped else None)

    def __len__(self):
        return len(self.features)

    def __getitem__(self, index):
        return self.features[index].copy()


if __name__ == "__main__":
    group.join()
    with tempfile.NamedTemporaryFile(suffix=".npy") as file:
        path = [file.name]
        if dist.get_rank() == 0:
            np.save(file.name, np.random.default_rng(0).random((40_000, 2_000), np.float32))
        dist.broadcast_object_list(path)
        spectra = Spectra(path[0], "--fixed" in sys.argv)
        for _ in DataLoader(spectra, 100, sampler=DistributedSampler(spectra)):
            pass
        dist.barrier()
        if dist.get_rank() == 1:
            private = sum(m.anonymous for m in psutil.Process().memory_maps())
            print(f"symptom: rank 1 holds {private >> 20} MiB of anonymous memory")
        dist.barrier()
    dist.destroy_process_group()

# case: {"launcher": "torchrun", "finding": "dataset-copied-per-rank", "names": "features"}
