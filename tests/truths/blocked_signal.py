"""A script that blocks SIGTERM while it steps. Right: it sees the signal as pending, and lives."""

import os
import signal
import time

os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"

from torch.utils.data import DataLoader

signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
for step, _ in enumerate(DataLoader(range(400), batch_size=8)):
    if step == 20:
        before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(0.01)
print(before, signal.sigpending())
