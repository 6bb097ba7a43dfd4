"""The rank keeps to one core, and so do the workers that it forks."""

import os
import sys
import time

from torch.utils.data import DataLoader


class Work:
    def __len__(self):
        return 100

    def __getitem__(self, index):
        until = time.thread_time() + 0.03
        while time.thread_time() < until:
            pass
        return index


if __name__ == "__main__":
    if "--fixed" not in sys.argv:
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    for _ in DataLoader(Work(), num_workers=2):
        time.sleep(0.018)

# case: {"finding": "workers-on-one-core", "names": "affinity", "may_add": ["loader-bottleneck"]}
