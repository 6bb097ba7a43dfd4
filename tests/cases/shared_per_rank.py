"""Every rank calls share_memory_ on its own tensor, so the machine still holds one copy per rank."""

import sys
import tempfile

import group
import psutil
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, Dataset, DistributedSampler


class Embeddings(Dataset):
    def __init__(self, path, mapped):
        self.vectors = torch.load(path, mmap=True) if mapped else torch.load(path).share_memory_()

    def __len__(self):
        return len(self.vectors)

    def __getitem__(self, index):
        return self.vectors[index] * 2


if __name__ == "__main__":
    group.join()
    with tempfile.NamedTemporaryFile(suffix=".pt") as file:
        path = [file.name]
        if dist.get_rank() == 0:
            torch.save(torch.rand(50_000, 1_024), file.name)
        dist.broadcast_object_list(path)
        embeddings = Embeddings(path[0], "--fixed" in sys.argv)
        for _ in DataLoader(embeddings, 100, sampler=DistributedSampler(embeddings), num_workers=1):
            pass
        embeddings.vectors.sum()
        dist.barrier()
        maps = psutil.Process().memory_maps()
        held = torch.tensor(sum(m.pss for m in maps if m.path == path[0] or "/torch_" in m.path))
        dist.all_reduce(held)
        if dist.get_rank() == 0:
            print(f"symptom: the ranks hold {held >> 20} MiB for a tensor of 195 MiB")
    dist.destroy_process_group()

# case: {"launcher": "torchrun", "finding": "dataset-copied-per-rank", "names": "vectors"}
