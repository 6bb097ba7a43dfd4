"""The dataset remembers every sample it decodes, so each worker grows towards the whole dataset."""

import sys
import time

import numpy as np
import psutil
from torch.utils.data import DataLoader, Dataset


class Volumes(Dataset):
    def __init__(self, remember):
        self.remember = remember
        self.decoded = {}

    def __len__(self):
        return 1_600

    def __getitem__(self, index):
        volume = self.decoded.get(index)
        if volume is None:
            volume = np.full((40, 40, 40), index, np.float32)
            if self.remember:
                self.decoded[index] = volume
        return volume[20].copy()


if __name__ == "__main__":
    volumes = Volumes("--fixed" not in sys.argv)
    loader = DataLoader(volumes, 16, shuffle=True, num_workers=2, persistent_workers=True)
    sizes = []
    for epoch in range(3):
        for slices in loader:
            time.sleep(0.02)  # The accelerator's step.
        sizes.append(sum(p.memory_full_info().uss for p in psutil.Process().children()) >> 20)
    print(f"symptom: the workers' private memory after each epoch is {sizes} MiB")

# case: {"finding": "memory-grows", "names": "decoded"}
