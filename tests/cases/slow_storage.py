"""The rank fetches every sample itself, from storage that takes a while to answer."""

import sys
import time

from torch.utils.data import DataLoader


class Archive:
    def __len__(self):
        return 900

    def __getitem__(self, index):
        time.sleep(0.004)
        return index


if __name__ == "__main__":
    steps = []
    for _ in DataLoader(Archive(), 12, num_workers=4 if "--fixed" in sys.argv else 0):
        began = time.time()
        time.sleep(0.025)
        steps.append((began, time.time()))
    working = sum(ended - began for began, ended in steps)
    print(f"waited {1 - working / (steps[-1][1] - steps[0][0]):.3f}")

# case: {"finding": "loader-bottleneck", "names": "waited for I/O"}
