"""How far each loader has got, kept current in a file so that it survives a hang or a kill.

The file is written and not mapped: on a full disk, a mapped file can end the process.
"""

from __future__ import annotations

import os
import struct
import threading

from .log import SCRATCH, lose

ROW = struct.Struct("<qqqqdd")  # Loader, epoch, batches, samples, seconds waited, and the time.
SLOTS = 63


class _Table:
    def __init__(self) -> None:
        self.rows = bytearray(SLOTS * ROW.size)
        self.descriptor = -1
        self.lock = threading.Lock()
        self.failed = False

    def is_open(self) -> bool:
        """A script may close the descriptor and reuse its number. Its position tells it apart."""
        try:
            return os.lseek(self.descriptor, 0, os.SEEK_CUR) == len(self.rows)
        except OSError:
            return False

    def write(self) -> None:
        if not self.is_open():
            path = os.path.join(SCRATCH, f"progress-{os.getpid()}")
            flags = os.O_WRONLY | os.O_CREAT | getattr(os, "O_BINARY", 0)
            self.descriptor = os.open(path, flags, 0o600)
        os.lseek(self.descriptor, 0, os.SEEK_SET)
        os.write(self.descriptor, self.rows)


_tables: dict[int, _Table] = {}


def note(loader: int, epoch: int, batches: int, samples: int, wait_s: float, t: float) -> None:
    pid = os.getpid()
    table = _tables.get(pid) or _tables.setdefault(pid, _Table())
    ROW.pack_into(table.rows, loader % SLOTS * ROW.size, loader, epoch, batches, samples, wait_s, t)
    if not table.failed and table.lock.acquire(blocking=False):
        try:
            table.write()
        except OSError as error:
            table.failed = True
            lose(error)
        finally:
            table.lock.release()
