"""One stage of a pipeline searches a list, in plain Python, beside NumPy calls that are quick."""

import sys
import time

import numpy as np
from torch.utils.data import DataLoader

WORDS = [f"word{number}" for number in range(200_000)]
NUMBERS = {word: number for number, word in enumerate(WORDS)}


def look_up(word):
    if "--fixed" in sys.argv:
        return NUMBERS[word]
    return next(number for number, known in enumerate(WORDS) if known == word)


class Texts:
    def __len__(self):
        return 800

    def __getitem__(self, index):
        noise = np.sin(np.arange(2_000) * index)
        return look_up(WORDS[-1 - index]) + noise.sum()


if __name__ == "__main__":
    for _ in DataLoader(Texts(), 16, num_workers=1):
        time.sleep(0.015)

# case: {"finding": "loader-bottleneck", "names": "slow_transform.py:16"}
