"""Follows the memory of a process from batch to batch, and reports it once it has grown.

The figure is resident anonymous memory. A mapped file is no part of it, and a page that a forked
worker copies was counted before, so neither shows as growth. Linux only.
"""

from __future__ import annotations

import contextlib
import mmap
import os
import sys
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from . import census, events, survey
from .log import emit

GROWN_MIB = 24
MOST_HELD = 300


class _Marked(NamedTuple):
    tensor: weakref.ref[Any]
    mib: float
    shared: bool  # A worker's batch lies in shared memory, which is not anonymous.


class Growth:
    """A worker's, or a rank's over all its loaders."""

    def __init__(self) -> None:
        self.due = 0.0 if sys.platform == "linux" else float("inf")
        self.began = self.floor = self.counted_mib = 0.0
        self.batches = self.count = self.marked = 0
        self.unsent: list[events.Reading] = []
        self.recent: list[float] = []
        self.counts: dict[str, int] | None = None
        self.held: list[_Marked] = []
        self.batches_before = 0
        self.holder: str | None = None
        self.reserved: tuple[float, float] | None = None  # Both sizes at the first reading.

    def read(self, now: float, roots: Callable[[], dict[str, Any]], trains: bool = True) -> None:
        """Readings thin out as the process ages. Until it has grown they are only kept."""
        self.began = self.began or now
        self.due = now + max(0.03, (now - self.began) / 12)
        self.count += 1
        if self.count <= 2 or not (sizes := _sizes_mib()):  # The first batches set things up.
            return
        mib, reserved = sizes
        self.reserved = self.reserved or (mib, reserved)
        # Where memory is only touched for the first time, the address space does not grow with it.
        fills = reserved - self.reserved[1] < (mib - self.reserved[0] - GROWN_MIB) / 4
        mib += self._held_mib(only_shared=True)
        self.unsent.append((round(now, 3), self.batches, round(mib, 1), trains))
        self.recent = [*self.recent[-1:], mib]
        level = min(self.recent)
        self.floor = min(self.floor or level, level)
        step = GROWN_MIB if self.counts is None else max(8, (self.counted_mib - self.floor) / 4)
        if level > max(self.floor, self.counted_mib) + step:
            self.counted_mib = level
            self.counts, grown = census.take(roots(), self.counts or {}, fills)
            self.report(grown + self._kept_batches(grown, level - self.floor))
        elif len(self.unsent) >= 4:
            self.report()

    def report(self, grown: list[events.Grown] | None = None) -> None:
        if self.counts is not None and (self.unsent or grown is not None):
            emit(events.Growth(self.unsent, grown or None, None if grown is None else _freed_mib()))
            self.unsent = []

    def mark(self, batch: Any, from_worker: bool) -> None:
        """Remember a rank's batch weakly. It stands for those since the last one that was marked."""
        stands_for, self.batches_before = self.batches - self.batches_before, self.batches
        self.marked = self.count
        self.held = [one for one in self.held if one.tensor() is not None][-MOST_HELD:]
        if (tensor := survey.largest_tensor(batch)) is not None:
            mib = stands_for * survey.buffer(tensor)[1] / 2**20
            self.held.append(_Marked(weakref.ref(tensor), mib, from_worker))

    def _held_mib(self, only_shared: bool) -> float:
        """The latest may simply be in use."""
        alive = [one for one in self.held if one.tensor() is not None][:-1]
        return sum(one.mib for one in alive if one.shared or not only_shared)

    def _kept_batches(self, grown: list[events.Grown], grown_mib: float) -> list[events.Grown]:
        held_mib = self._held_mib(only_shared=False)
        if held_mib < grown_mib / 2 or any(one["mib"] > held_mib / 2 for one in grown):
            return []
        self.holder = self.holder or census.holder_of(self.held[len(self.held) // 2].tensor)
        return [events.Grown(path=self.holder, kind="batches", items=0, mib=held_mib, bound=None)]


growth = Growth()


def install() -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=lambda: Growth.__init__(growth))


def _sizes_mib() -> tuple[float, float] | None:
    """Resident anonymous memory, and all that the process has reserved for its own writing."""
    with contextlib.suppress(OSError), open("/proc/self/statm", "rb", buffering=0) as file:
        _, resident, shared, _, _, data, _ = map(int, file.read().split())
        return (resident - shared) * mmap.PAGESIZE / 2**20, data * mmap.PAGESIZE / 2**20
    return None


def _freed_mib() -> float | None:
    """The ninth number of glibc's `mallinfo2`. torch has imported ctypes."""
    ctypes = sys.modules["ctypes"]
    if (ask := getattr(ctypes.CDLL(None), "mallinfo2", None)) is None:
        return None
    ask.restype = type("Info", (ctypes.Structure,), {"_fields_": [("sizes", ctypes.c_size_t * 10)]})
    return ask().sizes[8] / 2**20
