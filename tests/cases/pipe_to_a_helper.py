"""Workers ask a helper through one duplex pipe. Writing to one log socket is no fault."""

import multiprocessing
import socket
import sys
import threading
import time

from torch.utils.data import DataLoader, Dataset

FIXED = "--fixed" in sys.argv


def serve(end):
    while True:
        end.send(end.recv())


class Asking(Dataset):
    def __init__(self, end, log):
        self.helper, self.log = end, log

    def __len__(self):
        return 40

    def __getitem__(self, index):
        self.log.send(b".")
        if FIXED:
            return index
        time.sleep(0.05 * (index == 4))  # Out of step, so that this run gets through.
        self.helper.send(index)
        return self.helper.recv()


if __name__ == "__main__":
    (mine, theirs), (log, _) = multiprocessing.Pipe(), socket.socketpair()
    threading.Thread(target=serve, args=(theirs,), daemon=True).start()
    loader = DataLoader(
        Asking(mine, log), 4, num_workers=2, multiprocessing_context="fork", timeout=5
    )
    list(loader)

# case: {"finding": "shared-connection", "names": "dataset.helper", "may_add": ["hang"]}
