"""A library aborts on one record, in a worker of a forkserver. The script catches the error."""

import os
import resource
import sys

from torch.utils.data import DataLoader, Dataset

FIXED = "--fixed" in sys.argv


def decode(index):
    if index == 77 and not FIXED:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        os.abort()
    return index


class Clips(Dataset):
    def __len__(self):
        return 200

    def __getitem__(self, index):
        return decode(index)


if __name__ == "__main__":
    try:
        list(DataLoader(Clips(), 8, num_workers=1, multiprocessing_context="forkserver"))
    except (RuntimeError, EOFError, OSError):
        print("The epoch was cut short.")

# case: {"finding": "worker-killed", "names": "samples 72 to 79"}
