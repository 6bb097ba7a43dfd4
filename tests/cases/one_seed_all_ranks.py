"""Every rank sets the same seed, so their workers draw the same augmentations for different samples."""

import sys

import group
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, Dataset, DistributedSampler


class Rotated(Dataset):
    def __len__(self):
        return 1_000

    def __getitem__(self, index):
        return index, 360 * torch.rand((), dtype=torch.float64)


if __name__ == "__main__":
    group.join()
    torch.manual_seed(11 + (dist.get_rank() if "--fixed" in sys.argv else 0))
    rotated = Rotated()
    sampler = DistributedSampler(rotated)
    loader = DataLoader(rotated, 20, sampler=sampler, num_workers=1)
    angles, everyone = [], [None, None]
    for epoch in range(2):
        sampler.set_epoch(epoch)
        angles += [angle for _, batch in loader for angle in batch.tolist()]
    dist.all_gather_object(everyone, angles)
    if dist.get_rank() == 0:
        print(
            f"symptom: {len(set(everyone[0]) & set(everyone[1]))} of {len(angles)} angles are on both ranks"
        )
    dist.destroy_process_group()

# case: {"launcher": "torchrun", "finding": "repeated-randomness", "names": "manual_seed", "severity": "note"}
