"""A buffer with a limit fills: `replay_buffer.py KIND LIMIT`. Right: a problem only if it cannot fit."""

import collections
import sys
import time

import numpy as np
from torch.utils.data import DataLoader


class Replay:
    def __init__(self, capacity):
        self.capacity, self.kept = capacity, []

    def append(self, item):
        self.kept.append(item)
        del self.kept[: -self.capacity]


def main(kind, limit):
    buffer = collections.deque(maxlen=limit) if kind == "deque" else Replay(limit)
    for _ in DataLoader(range(1000)):
        buffer.append(np.ones(100_000, np.uint8))
        time.sleep(0.002)


main(sys.argv[1], int(sys.argv[2]))
