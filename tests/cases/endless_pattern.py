"""One text makes a regular expression backtrack for years, and that keeps the GIL."""

import re
import sys

from torch.utils.data import DataLoader, Dataset

FIXED = "--fixed" in sys.argv
WORDS = re.compile(r"[a-z ]+$" if FIXED else r"([a-z]+ ?)+$")


class Captions(Dataset):
    def __len__(self):
        return 400

    def __getitem__(self, index):
        return bool(WORDS.match("a" * 80 + "!" * (index == 250)))


if __name__ == "__main__":
    list(DataLoader(Captions(), 10, num_workers=1, multiprocessing_context="fork"))

# case: {"finding": "hang", "names": "keeps the GIL", "seconds": 32}
