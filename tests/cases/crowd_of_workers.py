"""Far more workers than cores. With --fixed they are as many, and wait for storage instead."""

import os
import sys
import time

from torch.utils.data import DataLoader


class Sums:
    def __len__(self):
        return 40 * WORKERS

    def __getitem__(self, index):
        if "--fixed" in sys.argv:
            time.sleep(0.02)
            return index
        return sum(range(60_000))


WORKERS = 32 + 2 * len(os.sched_getaffinity(0))
if __name__ == "__main__":
    for _ in range(3):
        for _ in DataLoader(Sums(), 10, num_workers=WORKERS):
            time.sleep(0.008)

# case: {"finding": "too-many-workers", "names": "Set num_workers=", "may_add": ["loader-bottleneck"]}
