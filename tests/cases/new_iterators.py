"""A helper makes a new iterator whenever it is asked for a batch."""

import multiprocessing
import sys
import time

from torch.utils.data import DataLoader


def one_batch(loader):
    return next(iter(loader))


if __name__ == "__main__":
    loader = DataLoader(range(400), 10, shuffle=True, num_workers=2)
    batches = iter(loader) if "--fixed" in sys.argv else None
    for _ in range(40):
        batch = next(batches) if batches else one_batch(loader)
        assert len(multiprocessing.active_children()) == (2 if batches else 0)
        time.sleep(0.01)

# case: {"finding": "iterator-per-step", "names": "new_iterators.py:11"}
