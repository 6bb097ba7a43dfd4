"""Follows the memory of a process from batch to batch, and reports it once it has grown.

The figure is resident anonymous memory. A mapped file is no part of it, and a page that a forked
worker copies was counted before, so neither shows as growth. Linux only.
"""

from __future__ import annotations

import contextlib
import mmap
import sys
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from ... import events
from ...core import callbacks
from ...core.garbage import uncounted
from ...core.hooks import at_fork
from ...core.log import clock, emit
from ...loader import survey
from ...loader.epoch import looks
from . import scan

GROWN_MIB = 24
SUSPECT_MIB = 4
MAX_HELD = 300
EVALUATION_BATCHES = {4**power + extra for power in range(1, 8) for extra in (0, 1)}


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

    @uncounted
    def read(self, now: float, roots: Callable[[], dict[str, Any]], trains: bool = True) -> None:
        """Take a reading, and scan for the cause if memory has grown. Readings thin out with age."""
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
        self.unsent.append(events.Reading(round(now, 3), self.batches, round(mib, 1), trains))
        self.recent = [*self.recent[-1:], mib]
        level = min(self.recent)
        self.floor = min(self.floor or level, level)
        step = GROWN_MIB if self.counts is None else max(8, (self.counted_mib - self.floor) / 4)
        if level > max(self.floor, self.counted_mib) + step:
            self.counted_mib = level
            self.counts, grown = scan.what_has_grown(roots(), self.counts or {}, fills)
            self.report(grown + self._kept_batches(grown, level - self.floor))
        elif len(self.unsent) >= 4:
            self.report()

    def is_suspect(self) -> bool:
        """Return whether memory has risen at all. Until then, a rank's readings may be far apart."""
        return bool(self.recent) and self.recent[-1] > self.floor + SUSPECT_MIB

    def report(self, grown: list[events.Grown] | None = None) -> None:
        if self.counts is not None and (self.unsent or grown is not None):
            emit(events.Growth(self.unsent, grown or None, None if grown is None else _freed_mib()))
            self.unsent = []

    def mark(self, batch: Any, from_worker: bool) -> None:
        """Remember a rank's batch weakly. It stands for those since the last one that was marked."""
        stands_for = self.batches - self.batches_before
        self.batches_before = self.batches
        self.marked = self.count
        self.held = [batch for batch in self.held if batch.tensor() is not None][-MAX_HELD:]
        if (tensor := survey.largest_tensor(batch)) is not None:
            mib = stands_for * survey.buffer(tensor)[1] / 2**20
            self.held.append(_Marked(weakref.ref(tensor), mib, from_worker))

    def _held_mib(self, only_shared: bool) -> float:
        """Return the MiB of batches still alive, less the newest, which may be in use."""
        alive = [batch for batch in self.held if batch.tensor() is not None][:-1]
        return sum(batch.mib for batch in alive if batch.shared or not only_shared)

    def _kept_batches(self, grown: list[events.Grown], grown_mib: float) -> list[events.Grown]:
        held_mib = self._held_mib(only_shared=False)
        if held_mib < grown_mib / 2 or any(holder["mib"] > held_mib / 2 for holder in grown):
            return []
        self.holder = self.holder or scan.holder_of(self.held[len(self.held) // 2].tensor)
        return [events.Grown(path=self.holder, kind="batches", items=0, mib=held_mib, bound=None)]


growth = Growth()


def install() -> None:
    at_fork(after_in_child=lambda: Growth.__init__(growth))
    callbacks.batch_asked.subscribe(_read_rank)  # After `next`, it would lose the GIL to a queue.
    callbacks.batch_given.subscribe(_mark_batch)
    callbacks.fetch_begins.subscribe(_read_worker)
    callbacks.epoch_ended.subscribe(growth.report)
    callbacks.worker_ends.subscribe(growth.report)


def _read_rank(epoch: Any) -> None:
    # Late in a run, readings are too far apart to see one of Trainer's evaluations.
    evaluates = epoch.about.under_trainer and not epoch.training
    is_extra = evaluates and epoch.batches in EVALUATION_BATCHES and sys.platform == "linux"
    if ((now := clock()) > growth.due or is_extra) and epoch.batches:
        growth.batches = looks.batches
        growth.read(now, scan.variables, sys.modules["torch"].is_grad_enabled())


def _mark_batch(epoch: Any, batch: Any) -> None:
    growth.batches = looks.batches
    if growth.marked < growth.count:
        growth.mark(batch, from_worker=bool(epoch.workers))
    if growth.is_suspect():
        looks.look_by(growth.due)


def _read_worker(fetcher: Any) -> None:
    growth.batches += 1
    if (now := clock()) > growth.due:
        growth.read(now, lambda: {"dataset": fetcher.dataset, "collate_fn": fetcher.collate_fn})


def _sizes_mib() -> tuple[float, float] | None:
    """Return resident anonymous memory, and all that the process has reserved for its own writing."""
    with contextlib.suppress(OSError), open("/proc/self/statm", "rb", buffering=0) as file:
        _, resident, shared, _, _, data, _ = map(int, file.read().split())
        return (resident - shared) * mmap.PAGESIZE / 2**20, data * mmap.PAGESIZE / 2**20
    return None


def _freed_mib() -> float | None:
    """Return the MiB that glibc's heap keeps free, the ninth number of its `mallinfo2`."""
    ctypes = sys.modules["ctypes"]
    if (ask := getattr(ctypes.CDLL(None), "mallinfo2", None)) is None:
        return None
    ask.restype = type("Info", (ctypes.Structure,), {"_fields_": [("sizes", ctypes.c_size_t * 10)]})
    return ask().sizes[8] / 2**20
