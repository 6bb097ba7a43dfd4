"""Batches that wait in the queue are in shared memory that no process has mapped, so PSS misses them."""

import contextlib
import os
import time
from pathlib import Path

import psutil
import torch
from torch.utils.data import DataLoader, Dataset


class Frames(Dataset):
    def __len__(self):
        return 100_000

    def __getitem__(self, index):
        return torch.full((3, 224, 224), float(index))


def job_mib():
    mapped, segments = 0, {}
    for process in (psutil.Process(), *psutil.Process().children()):
        mapped += sum(part.pss for part in process.memory_maps() if "/torch_" not in part.path)
        for link in Path(f"/proc/{process.pid}/fd").iterdir():
            with contextlib.suppress(OSError):
                if "/torch_" in os.readlink(link):
                    segments[link.stat().st_ino] = link.stat().st_blocks * 512
    return (mapped + sum(segments.values())) / 2**20


if __name__ == "__main__":
    torch.set_num_threads(1)
    for step, frames in enumerate(DataLoader(Frames(), 128, num_workers=4, prefetch_factor=3)):
        frames.sum()
        time.sleep(1)
        if step == 8:
            print(f"truth: peak_mib {job_mib():.0f}", flush=True)
