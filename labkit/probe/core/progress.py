"""Writes how far each loader and worker has got into the rank's table. `channels` has the layout."""

from __future__ import annotations

import contextlib
import mmap
import os
import sys
from array import array
from typing import Any

from .. import channels, events
from . import indices
from .log import scratch_file, stop_recording

_tables: dict[int, mmap.mmap | bytearray] = {}  # By pid, so a forked worker finds its rank's.


def table() -> mmap.mmap | bytearray:
    """Return this process's table, which is made on first use."""
    pid = os.getpid()
    if pid not in _tables:
        try:
            _tables[pid] = _make_shared(scratch_file(channels.PROGRESS))
        except OSError as error:
            _tables[pid] = bytearray(channels.PROGRESS_BYTES)
            stop_recording(error)
    return _tables[pid]


def _make_shared(path: str) -> mmap.mmap:
    """Return new memory that another process can open under this path."""
    # A store into a mapped file ends the process if a copy-on-write disk is full. Linux can share
    # memory that has no disk behind it, and gives it only the pages that are used.
    if sys.platform == "linux" and hasattr(os, "memfd_create"):
        descriptor = os.memfd_create("labkit")
        os.ftruncate(descriptor, channels.PROGRESS_BYTES)
        os.symlink(f"/proc/{os.getpid()}/fd/{descriptor}", path)
    else:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        os.write(descriptor, bytes(channels.PROGRESS_BYTES))
    return mmap.mmap(descriptor, 0)


def batch_of(worker_pid: int) -> events.Batch | None:
    """Return the last batch that one of this rank's workers began."""
    return channels.batch_in(table()[channels.slot_of(worker_pid)], worker_pid)


def has_finished(worker_pid: int) -> bool:
    """Return whether the loop of one of this rank's workers has returned."""
    state, pid, *_ = array("q", table()[channels.slot_of(worker_pid)])
    return state == channels.FINISHED and pid == worker_pid


class Slot:
    """A worker's part of its rank's table."""

    def __init__(self, rank_pid: int) -> None:
        self.pid = os.getpid()
        self.start = channels.slot_of(self.pid).start
        self.table = _tables.get(rank_pid)
        if self.table is None:  # The worker was not forked.
            path = scratch_file(channels.PROGRESS, pid=rank_pid)
            with contextlib.suppress(OSError, ValueError), open(path, "r+b") as file:
                if os.fstat(file.fileno()).st_size == channels.PROGRESS_BYTES:
                    self.table = mmap.mmap(file.fileno(), 0)

    def begin(self, index: Any) -> None:
        """Note the batch that the worker begins to read."""
        samples = indices.as_list(index) or []
        try:
            self._put(channels.READING, self.pid, len(samples), *samples[: channels.MAX_INDICES])
        except (TypeError, OverflowError):  # A stream has no indices.
            self._put(channels.READING, self.pid, 0)

    def end(self) -> None:
        """Note that the batch has been read."""
        self._put(channels.WAITING)

    def finish(self) -> None:
        """Note that the worker's loop has returned. Only Python's exit is left."""
        self._put(channels.FINISHED, self.pid, 0)

    def _put(self, *numbers: int) -> None:
        content = array("q", numbers).tobytes()
        if self.table is not None:
            self.table[self.start : self.start + len(content)] = content
