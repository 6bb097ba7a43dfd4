"""How far each loader and worker has got, kept where it can be read after a hang or a kill.

A rank owns one piece of shared memory. It has a row for each loader, and a slot for each worker.
"""

from __future__ import annotations

import contextlib
import mmap
import os
import struct
import sys
from array import array
from typing import Any

from . import events, indices
from .log import SCRATCH, lose

ROW = struct.Struct("<qqqqdd")  # Loader, epoch, batches, samples, seconds waited, and the time.
SLOTS = 64
ROWS_SIZE = SLOTS * ROW.size
# A worker's slot has 64-bit numbers: its state, its pid, its batch's size, and the indices.
WAITING, READING, FINISHED = range(3)
WORKER_SLOTS, WORKER_SIZE, MOST_INDICES = 509, 2048, 253
SIZE = ROWS_SIZE + WORKER_SLOTS * WORKER_SIZE

_tables: dict[int, mmap.mmap | bytearray] = {}


def table() -> mmap.mmap | bytearray:
    """This process's."""
    pid = os.getpid()
    if pid not in _tables:
        try:
            _tables[pid] = _shared(_path(pid))
        except OSError as error:
            _tables[pid] = bytearray(SIZE)
            lose(error)
    return _tables[pid]


def _path(pid: int) -> str:
    return os.path.join(SCRATCH, f"progress-{pid}")


def _shared(path: str) -> mmap.mmap:
    # A store into a mapped file ends the process if a copy-on-write disk is full. Linux can share
    # memory that has no disk behind it, and gives it only the pages that are used.
    if sys.platform == "linux" and hasattr(os, "memfd_create"):
        descriptor = os.memfd_create("labkit")
        os.ftruncate(descriptor, SIZE)
        os.symlink(f"/proc/{os.getpid()}/fd/{descriptor}", path)
    else:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        os.write(descriptor, bytes(SIZE))
    return mmap.mmap(descriptor, 0)


def slot_of(worker: int) -> slice:
    start = ROWS_SIZE + worker % WORKER_SLOTS * WORKER_SIZE
    return slice(start, start + WORKER_SIZE)


class Slot:
    """A worker's, in its rank's table."""

    def __init__(self, rank: int) -> None:
        self.pid, self.start = os.getpid(), slot_of(os.getpid()).start
        self.table = _tables.get(rank)
        if self.table is None:  # It was not forked.
            with contextlib.suppress(OSError, ValueError), open(_path(rank), "r+b") as file:
                if os.fstat(file.fileno()).st_size == SIZE:
                    self.table = mmap.mmap(file.fileno(), 0)

    def begin(self, index: Any) -> None:
        samples = indices.as_list(index) or []
        try:
            self._put(READING, self.pid, len(samples), *samples[:MOST_INDICES])
        except (TypeError, OverflowError):  # A stream has no indices.
            self._put(READING, self.pid, 0)

    def end(self) -> None:
        self._put(WAITING)

    def finish(self) -> None:
        """The worker's loop has returned. Only Python's exit is left."""
        self._put(FINISHED, self.pid, 0)

    def _put(self, *numbers: int) -> None:
        content = array("q", numbers).tobytes()
        if self.table is not None:
            self.table[self.start : self.start + len(content)] = content


def batch_in(slot: bytes | bytearray, worker: int) -> events.Batch | None:
    """None if it has begun no batch, or another worker has come to the same slot."""
    state, pid, size, *samples = array("q", slot)
    batch = events.Batch(reading=state == READING, size=size, samples=samples[:size])
    return batch if pid == worker else None


def has_finished(slot: bytes | bytearray, worker: int) -> bool:
    return array("q", slot)[:2].tolist() == [FINISHED, worker]
