"""One record's answer never comes, and its read has no timeout."""

import contextlib
import socket
import sys
import time

from torch.utils.data import DataLoader, Dataset

FIXED = "--fixed" in sys.argv


class Remote(Dataset):
    def __len__(self):
        return 600

    def __getitem__(self, index):
        here, there = socket.socketpair()
        with here, there, contextlib.suppress(TimeoutError):
            here.settimeout(0.1 if FIXED else None)
            if index != 333:
                there.send(b"x")
            here.recv(1)
        return index


if __name__ == "__main__":
    for _ in DataLoader(Remote(), 10, num_workers=2, multiprocessing_context="forkserver"):
        time.sleep(0.01)

# case: {"finding": "hang", "names": "reading sample 333", "seconds": 40}
