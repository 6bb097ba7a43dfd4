"""One damaged record makes native code read a bad address, and the worker dies without a trace."""

import ctypes
import resource
import sys
import time

from torch.utils.data import DataLoader, Dataset


class Thumbnails(Dataset):
    def __init__(self):
        self.blob = ctypes.create_string_buffer(64 * 600)
        self.offsets = [64 * i for i in range(600)]
        self.offsets[417] = 1 << 60

    def __len__(self):
        return len(self.offsets)

    def __getitem__(self, index):
        time.sleep(0.005)  # Reading the header.
        offset = self.offsets[index]
        if "--fixed" in sys.argv and offset >= len(self.blob):
            return 0
        pixels = ctypes.string_at(ctypes.addressof(self.blob) + offset, 64)
        return sum(pixels)


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    steps = sum(
        1 for _ in DataLoader(Thumbnails(), 10, num_workers=2, multiprocessing_context="fork")
    )
    print(f"symptom: none, finished {steps} batches")

# case: {"finding": "worker-killed", "names": "worker_segfault.py:25"}
