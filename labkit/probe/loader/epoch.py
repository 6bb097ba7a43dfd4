"""One pass of one rank over one DataLoader: its clock, its counts and its closing measurement.

An epoch begins at `iter(loader)`. It is `fetching` while the script is inside `next`. It has `ended`
once the loader runs out, its workers are stopped or its iterator is dropped, whichever comes first.
Before its workers go it is `measured`: the rank waits while the caller reads every process's memory.
"""

from __future__ import annotations

import bisect
import functools
import itertools
import os
import sys
import threading
from array import array
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from .. import channels, events
from ..core import callbacks, hold, log, own_job, progress
from ..core.garbage import uncounted
from ..core.hooks import wrap
from ..core.log import TUNING, WATCHING, clock, emit, guard
from ..core.process import stage
from ..core.walk import is_tensor
from . import pinning, survey
from .fetches import MAX_STEPS, Meter
from .samples import SampleLog

EPOCHS_WITH_IDS = 10
MAX_LAST_HOLDS = 16

_held_s = 0.0
_last_holds = 0
_began = clock()
_backward_passes: int | None = None  # Counted only once a loader is read through a thread.


class _Looks:
    """When this process next looks closely at a batch. That gets rarer as the process gets older."""

    def __init__(self) -> None:
        self.batches = 0  # Of all its loaders.
        self.first = self.due = 0.0

    def looked(self, now: float) -> None:
        self.first = self.first or now
        self.due = now + min(1, max(0.03, (now - self.first) / 4))

    def look_by(self, due: float) -> None:
        """Bring the next look forward, since there is something to look for."""
        self.due = min(self.due, due)


looks = _Looks()


class Followed:
    """A loader, over all its epochs."""

    def __init__(self, about: events.Loader, ids: Sequence[int] | None) -> None:
        self.about = about
        self.ids = ids  # For each index, the id to log in its place.
        self.epochs = 0
        self.long_epochs = 0  # Those that were more than a peek at a batch or two.
        self.measured = False
        self.has_lengths = about.stream
        self.meter = None if about.num_workers else Meter(about.loader)


class Epoch:
    def __init__(self, followed: Followed) -> None:
        self.pid = os.getpid()
        self.followed = followed
        self.about = followed.about
        self.number = followed.epochs
        self.key = self.about.loader, self.number
        followed.epochs += 1
        self.workers: list[int] = []
        self.log = SampleLog(keep_ids=followed.long_epochs < EPOCHS_WITH_IDS and self.number < 100)
        self.indexed = not self.about.stream
        self.drawn: deque[Sequence[Any] | None] = deque()  # Indices that are on their way.
        self.unlogged: list[Sequence[Any]] = []
        self.batches = self.samples = self.logged = self.turn = self.next_report = 0
        self.wait_s = self.held_s = 0.0
        self.last_worker = -1
        self.training = self.measured = self.ended = self.resumed = False
        self.fetching = self.stopping = False  # Inside `next`; its workers were told to stop.
        self.beginning = True  # Inside `iter`.
        self.met_other_ranks = False  # The step under way has made a collective.
        self.next_look = 0  # The batch that is looked at next, whatever the time.
        self.first_batch: float | None = None
        self.backward_before: int | None = None
        self.batch_bytes = 0
        self.steps = array("d")  # When each of the first batches was asked for, and was given.
        self.steps_wanted = MAX_STEPS if followed.long_epochs < 2 and log.is_short() else 0
        self.pinned_before = pinning.seconds
        self.nodes_before = graph_nodes()
        row = self.about.loader % channels.LOADER_ROWS * channels.LOADER_ROW.size
        self._put_progress = functools.partial(
            channels.LOADER_ROW.pack_into, progress.table(), row, *self.key
        )
        self.began = self.asked = self.given = clock()

    def excuse_the_step(self) -> None:
        """Take another rank's hold off the time of the step that has just ended."""
        with guard:
            self.met_other_ranks = False
            self.held_s += hold.overlap_s(self.given, clock())

    def batch_lost(self) -> None:
        """Forget the indices of a batch that the script never gets."""
        if self.drawn:
            self.drawn.popleft()
            self.unlogged.append(())

    def batch_given(self, batch: Any, now: float) -> None:
        """Count a batch. This runs at every step, so ids are only put aside, and logged in bulk."""
        self.batches += 1
        looks.batches += 1
        if self.drawn:
            index = self.drawn.popleft()
            if index is None:
                index = [None] * (rows_in(batch) or 1)
            self.unlogged.append(index)
            self.samples += len(index)
            if self.samples > self.logged + 8000 or len(self.unlogged) > 250:
                self._log()
        elif ids := own_job.sample_ids(batch):
            self.log.add([ids], [self.last_worker])
            self.samples += len(ids)
        elif self.about.stream:
            self.samples += rows_in(batch) or self.about.batch_size or 1
        self.given = now
        if self.first_batch is None:
            # If a stream's worker gets nothing, memory may have been read already.
            self.first_batch = now - self.held_s
        else:
            self.wait_s += now - self.asked
        self._put_progress(self.batches, self.samples, self.wait_s, now)
        if self.batches <= self.steps_wanted:
            self.steps.extend((self.asked, now))
        if callbacks.every_batch.subscribers:
            callbacks.every_batch(self, batch)

    @uncounted
    def look_at(self, batch: Any) -> None:
        """Do what need not be done at every step: call the detectors, and report if that is due."""
        now = self.given
        looks.looked(now)
        if self.batches == self.steps_wanted:
            self._report_steps()
        callbacks.batch_given(self, batch)
        if self.batches == events.PEEK_BATCHES + 1:
            self.followed.long_epochs += 1
        if self.batches >= self.next_report:
            self.training = self.training or self._trains()
            self.batch_bytes = max(self.batch_bytes, survey.tensor_bytes(batch))
            # A loader's first long epoch reports after 1, 8, 64... batches, and the others once.
            counted_itself = 1 if self.batches > events.PEEK_BATCHES else 0
            is_first_long = self.followed.long_epochs <= counted_itself
            self.next_report = self.batches * 8 if is_first_long else sys.maxsize
            self._report(now)
        self.next_look = self.next_report
        if self.batches < self.steps_wanted:
            self.next_look = min(self.next_look, self.steps_wanted)
        if self.batches <= events.PEEK_BATCHES or self.about.under_trainer:
            self.next_look = 0  # Trainer's evaluations are read at certain batches.

    @uncounted
    def end(self, exhausted: bool = False, *, measure: bool = True) -> None:
        """End the epoch and report it, once. `exhausted` means that the loader ran out."""
        with guard:
            if self.ended or self.pid != os.getpid():
                return
            self.ended = True
            if self.backward_before is not None:
                self.training = self.training or _backward_passes != self.backward_before
            now = self.asked if exhausted else clock()
            if not exhausted and self.first_batch and self.batches > 1:
                # An iterator can lie about long after its last batch. That got one step, no more.
                step_s = (self.given - self.first_batch) / (self.batches - 1)
                now = min(now, self.given + step_s)
            complete = exhausted or self.batches == self.about.expected_batches
            self._report(now, complete=complete and not self.resumed, ended=True)
            callbacks.epoch_ended()
            if self.followed.meter:
                self.followed.meter.report()
            if measure and (complete or (self.batches > 1 and not WATCHING)):
                self.measure()

    @uncounted
    def measure(self, last: bool = False) -> None:
        """Wait while the recorder reads every process, before any worker is told to stop.

        `last` is for workers that have served several epochs, or that the script leaves running.
        """
        global _held_s, _last_holds
        if (self.measured and not last) or self.pid != os.getpid():
            return
        began = clock()
        # A watched script pauses once, once per loader with a large dataset, and as long-lived
        # workers end. Beyond that it spends at most a tenth of a percent of its time here.
        needed = self.about.large_objects and not self.followed.measured and self.about.loader < 16
        if last:
            _last_holds += 1
            needed = needed or _last_holds <= MAX_LAST_HOLDS
        self.measured = True
        if WATCHING and _held_s > (began - _began) / 1000 and not (needed or TUNING):
            return
        self.followed.measured = True
        stage("training")
        callbacks.memory_is_read()
        hold.wait(events.Hold(*self.key, workers=self.workers, last=last))
        held_s = clock() - began
        _held_s += held_s
        if not self.ended:
            self.held_s += held_s
            self.asked += held_s

    def _log(self) -> None:
        """Log the ids that were put aside. Workers take batches in turn, unless those may overtake."""
        batches = self.unlogged
        self.unlogged = []
        workers = self.about.num_workers if self.about.in_order else 0
        ids = self.followed.ids
        if ids is not None:
            batches = [[ids[position] for position in index] for index in batches]
        first_turn = self.turn
        self.turn += len(batches)
        # A sampler of unknown length may never end. One dataset's worth of ids is enough.
        limit = sys.maxsize if self.about.expected_batches else self.about.length or sys.maxsize
        starts = list(itertools.accumulate(map(len, batches), initial=self.logged))
        self.logged = starts.pop()
        turns = range(first_turn, self.turn)
        readers = (turn % workers for turn in turns) if workers else itertools.repeat(-1)
        self.log.add(batches[: bisect.bisect_left(starts, limit)], readers)

    def _trains(self) -> bool:
        """Return whether gradients are on. They are in any new thread, so there it takes a backward pass."""
        global _backward_passes
        if not sys.modules["torch"].is_grad_enabled():
            return False
        if threading.current_thread() is threading.main_thread():
            return True
        if _backward_passes is None:
            _backward_passes = 0
            wrap("torch.autograd", "_engine_run_backward", _count_backward)
        if self.backward_before is None:
            self.backward_before = _backward_passes
        return _backward_passes > self.backward_before

    def _built_graph(self) -> bool | None:
        """Return whether autograd made nodes. Validation often turns it off only inside its step."""
        now = graph_nodes()
        return None if self.nodes_before is None or now is None else now > self.nodes_before

    def _report(self, now: float, *, complete: bool = False, ended: bool = False) -> None:
        """Report the epoch's counts and ids so far."""
        self._log()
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
            built_graph=self._built_graph() if ended and self.batches > 1 else None,
            batch_bytes=self.batch_bytes,
            pin_s=pinning.seconds - self.pinned_before if self.about.pin_memory else None,
        )
        emit(state, now)
        self._report_steps()

    def _report_steps(self) -> None:
        if self.steps and self.batches > events.PEEK_BATCHES:
            times = [round(t, 6) for t in self.steps]
            spans = list(zip(times[::2], times[1::2]))  # noqa: B905
            emit(events.Steps(*self.key, spans))
            del self.steps[:]


def graph_nodes() -> int | None:
    """Return how many nodes autograd has made in the main thread. No other thread can ask."""
    count = getattr(sys.modules["torch"].autograd, "_get_sequence_nr", None)
    return count() if count and threading.current_thread() is threading.main_thread() else None


def _count_backward(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    global _backward_passes
    _backward_passes = (_backward_passes or 0) + 1
    return original(*args, **kwargs)


def rows_in(batch: Any) -> int | None:
    """Return the length of a batch's first tensor, or of the first list of plain values in it."""
    while type(batch) in (dict, list, tuple) and batch:
        first = next(iter(batch.values())) if type(batch) is dict else batch[0]
        if type(batch) is not dict and type(first) in (str, bytes, int, float):
            return len(batch)
        batch = first
    batch = own_job.tensor_in(batch)
    return len(batch) if is_tensor(batch) and batch.ndim else None
