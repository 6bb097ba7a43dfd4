"""One pass of one rank over one DataLoader: its clock, its counts and its closing measurement."""

from __future__ import annotations

import mmap
import os
import struct
import sys
import time
from typing import Any

from . import cuda, events, own_job
from .log import SCRATCH, WATCHING, emit, guard
from .process import stage
from .samples import SampleLog

EPOCHS_WITH_IDS = 10
# Loader, epoch, batches, samples, seconds waited and the time, kept current in a mapped file so
# that they survive a rank that hangs or is killed.
PROGRESS = struct.Struct("<qqqqdd")
SLOTS = 64

_progress: dict[int, mmap.mmap] = {}
_held_s = 0.0
_began = time.time()


class Followed:
    """A loader, over all its epochs."""

    def __init__(self, about: events.Loader) -> None:
        self.about = about
        self.epochs = 0
        self.measured = False


class Epoch:
    def __init__(self, followed: Followed) -> None:
        self.pid = os.getpid()
        self.followed, self.about = followed, followed.about
        self.number = followed.epochs
        self.key = self.about.loader, self.number
        followed.epochs += 1
        self.workers: list[int] = []
        self.log = SampleLog(keep_ids=self.number < EPOCHS_WITH_IDS)
        self.batches = self.samples = self.indexed = self.next_report = 0
        self.wait_s = self.held_s = 0.0
        self.last_worker = -1
        self.training = self.measured = self.ended = False
        self.fetching = self.stopping = False  # Inside `next`; its workers were told to stop.
        self.first_batch: float | None = None
        self.progress = _progress_file()
        self.began = self.asked = time.time()

    def index_drawn(self, index: Any) -> None:
        """The sampler has handed out a batch of indices. Workers take these in turn."""
        if self.about.stream or self.about.own_ids:
            return
        if type(index) not in (list, tuple):
            index = index.tolist() if getattr(index, "ndim", 0) == 1 else [index]
        workers = self.about.num_workers
        self.log.add(index, self.indexed % workers if workers else -1)
        self.indexed += 1
        self.samples += len(index)

    def batch_given(self, batch: Any, now: float) -> None:
        self.batches += 1
        if self.about.own_ids:
            self.log.add(own_job.sample_ids(batch), self.last_worker)
            self.samples += len(own_job.sample_ids(batch))
        elif self.about.stream:
            self.samples += _rows(batch) or self.about.batch_size or 1
        if self.first_batch is None:
            self.first_batch = now
        else:
            self.wait_s += now - self.asked
        loader, number = self.key
        counts = (loader, number, self.batches, self.samples, self.wait_s, now)
        PROGRESS.pack_into(self.progress, loader % SLOTS * PROGRESS.size, *counts)
        if self.batches >= self.next_report:
            self.training = self.training or sys.modules["torch"].is_grad_enabled()
            self.next_report = self.batches * 8 if number == 0 else sys.maxsize
            self._report(now)

    def end(self, exhausted: bool = False) -> None:
        with guard:
            if self.ended or self.pid != os.getpid():
                return
            self.ended = True
            complete = exhausted or self.batches == self.about.expected_batches
            self._report(self.asked if exhausted else time.time(), complete=complete, ended=True)
            if complete:
                self.measure()

    def measure(self) -> None:
        """Wait while the recorder reads every process, before any worker is told to stop."""
        global _held_s
        if self.measured or self.pid != os.getpid():
            return
        self.measured = True
        began = time.time()
        # A watched script pauses once, and once per loader with a large dataset. Beyond that it
        # spends at most a quarter of a percent of its time here.
        needed = self.about.large_objects and not self.followed.measured
        if (
            WATCHING
            and _held_s > (began - _began) / 400
            and not (needed and self.about.loader < 16)
        ):
            return
        self.followed.measured = True
        stage("training")
        cuda.report_contexts()
        ticket = os.path.join(SCRATCH, f"hold-{self.pid}")
        os.mkdir(ticket)  # A folder, because making one takes no descriptor.
        if emit(events.Hold(*self.key, workers=self.workers)):
            while os.path.exists(ticket) and time.time() < began + (3 if WATCHING else 300):
                time.sleep(0.003)
        if os.path.exists(ticket):
            os.rmdir(ticket)
        held_s = time.time() - began
        _held_s += held_s
        if not self.ended:
            self.held_s += held_s
            self.asked += held_s

    def _report(self, now: float, *, complete: bool = False, ended: bool = False) -> None:
        ids = self.log.packed()
        state = events.EpochState(
            *self.key,
            first_batch=self.first_batch,
            batches=self.batches,
            samples=self.samples,
            wait_s=self.wait_s,
            held_s=self.held_s,
            training=self.training,
            complete=complete,
            ended=ended,
            order=self.log.order,
            stride=None if ids is None else self.log.stride,
            ids=ids,
        )
        emit(state, now)


def _rows(batch: Any) -> int | None:
    """The length of a batch's first tensor, or of the first list of plain values in it."""
    while type(batch) in (dict, list, tuple) and batch:
        first = next(iter(batch.values())) if type(batch) is dict else batch[0]
        if type(batch) is not dict and type(first) in (str, bytes, int, float):
            return len(batch)
        batch = first
    return len(batch) if isinstance(batch, sys.modules["torch"].Tensor) and batch.ndim else None


def _progress_file() -> mmap.mmap:
    pid = os.getpid()
    if pid not in _progress:
        with open(os.path.join(SCRATCH, f"progress-{pid}"), "w+b") as file:
            file.write(bytes(SLOTS * PROGRESS.size))
            file.flush()
            _progress[pid] = mmap.mmap(file.fileno(), 0)
    return _progress[pid]
