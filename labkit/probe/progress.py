"""How far each loader has got, kept where the recorder can read it after a hang or a kill."""

from __future__ import annotations

import mmap
import os
import struct
import sys

from .log import SCRATCH, lose

ROW = struct.Struct("<qqqqdd")  # Loader, epoch, batches, samples, seconds waited, and the time.
SLOTS = 64
SIZE = SLOTS * ROW.size

_tables: dict[int, mmap.mmap | bytearray] = {}


def table() -> mmap.mmap | bytearray:
    """This process's rows."""
    pid = os.getpid()
    if pid not in _tables:
        _tables[pid] = bytearray(SIZE)
        try:
            _tables[pid] = _shared(os.path.join(SCRATCH, f"progress-{pid}"))
        except OSError as error:
            lose(error)
    return _tables[pid]


def _shared(path: str) -> mmap.mmap:
    # A store into a mapped file ends the process if a copy-on-write disk is full. Linux can share
    # memory that has no disk behind it.
    if sys.platform == "linux" and hasattr(os, "memfd_create"):
        descriptor = os.memfd_create("labkit")
        os.symlink(f"/proc/{os.getpid()}/fd/{descriptor}", path)
    else:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    os.write(descriptor, bytes(SIZE))
    return mmap.mmap(descriptor, 0)
