"""Native code never frees its buffer. The list of sizes grows too, but is not to blame."""

import ctypes
import sys
import time

from torch.utils.data import DataLoader, Dataset

FIXED = "--fixed" in sys.argv
LIBC = ctypes.CDLL(None)
LIBC.malloc.restype = ctypes.c_void_p


class Frames(Dataset):
    def __init__(self):
        self.sizes = []

    def __len__(self):
        return 1_500

    def __getitem__(self, index):
        buffer = ctypes.c_void_p(LIBC.malloc(200_000))
        ctypes.memset(buffer, 1, 200_000)
        self.sizes.append(200_000 + index)
        if FIXED:
            LIBC.free(buffer)
        return index


if __name__ == "__main__":
    for _ in DataLoader(Frames(), 10, num_workers=1):
        time.sleep(0.01)

# case: {"finding": "memory-grows", "names": "What grows was not found"}
