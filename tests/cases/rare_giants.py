"""Now and then a recording is far longer than the rest."""

import sys
import time

from torch.utils.data import DataLoader


class Recordings:
    def __len__(self):
        return 600

    def __getitem__(self, index):
        time.sleep(0.6 if index % 90 == 50 and "--fixed" not in sys.argv else 0.0005)
        return index


if __name__ == "__main__":
    for _ in DataLoader(Recordings(), 4, num_workers=2):
        time.sleep(0.015)

# case: {"finding": "loader-bottleneck", "names": "Rare slow samples"}
