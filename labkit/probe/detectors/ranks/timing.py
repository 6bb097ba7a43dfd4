"""Times a rank's collectives, without making it wait for the other ranks or for its GPU.

Under NCCL a call only puts the collective on the GPU's stream, and returns. So where the tensors are
on a GPU, two CUDA events go on that stream too, one before the collective and one after. They are
read at a later call, once the GPU has passed both.

The first calls are all timed, and after that ever fewer stretches of them. Every rank chooses by the
count of its calls alone, so all choose the same ones.
"""

from __future__ import annotations

import atexit
import sys
from collections import deque
from typing import Any

from ... import events
from ...core import callbacks, hold
from ...core.hooks import at_fork
from ...core.log import clock, emit, guard
from ...core.walk import attributes, is_a, is_tensor
from ...loader.fetches import queued_s
from .lines import sampler

STRETCH = 128


def stands_for(number: int) -> int:
    """Return for how many calls the one with this number stands. It is 0 for one that is not timed."""
    stretch = number // STRETCH
    every = 2 ** max(0, stretch.bit_length() - 4)  # 16 stretches, and then 8 in each doubling.
    return 0 if stretch % every else every


class _Call:
    """A call that is being timed. On a GPU, `marks` has the CUDA events around it."""

    def __init__(self, number: int, name: str, data_s: float, elements: int, held_s: float) -> None:
        self.number = number
        self.name = name
        self.data_s = data_s
        self.elements = elements
        self.held_s = held_s
        self.stream: Any = None
        self.marks: list[Any] = []
        self.seconds: float | None = None
        self.called = clock()

    def mark(self) -> None:
        self.marks.append(sys.modules["torch"].cuda.Event(enable_timing=True))
        self.marks[-1].record(self.stream)

    def finished(self) -> events.Collective | None:
        """Return the call as it is stored, or None if the GPU has not got that far."""
        if len(self.marks) == 2:
            if not self.marks[1].query():
                return None
            self.seconds = self.marks[0].elapsed_time(self.marks[1]) / 1000
        seconds = None if self.seconds is None else round(self.seconds, 4)
        data_s = round(self.data_s, 4)
        held_s = round(self.held_s, 4)
        called = round(self.called, 4)
        return events.Collective(self.name, called, seconds, data_s, self.elements, held_s)


class Timer:
    def __init__(self) -> None:
        self.count = 0
        self.unreported: deque[_Call] = deque()
        self.data_s = 0.0
        self.elements = 0
        self.step_is_over = True
        self.epoch: Any = None  # That of the latest batch.
        self.began = self.due = self.last_called = 0.0
        self.queued_before: float | None = None

    def batch_given(self, epoch: Any, batch: Any) -> None:
        """Note the wait for a batch and its size, which may be why the rank comes late."""
        sampler.follow(epoch)
        self.epoch = epoch
        if not self.count:
            return
        if epoch.batches > 1:
            self.data_s += epoch.given - epoch.asked
        if self.step_is_over:
            self.step_is_over = False
            self.elements = 0
        if stands_for(self.count):
            self.elements += _elements(batch)

    def begin(self, name: str, device: Any) -> _Call | None:
        """Count a call, and begin to time it if it is one of those that are timed."""
        number = self.count
        data_s = self.data_s
        self.count += 1
        self.data_s = 0.0
        self.step_is_over = True
        if self.epoch is not None:
            self.epoch.met_other_ranks = True
        if not number:
            self.began = clock()
            self.queued_before = queued_s()
            atexit.register(self.report)
        sampler.start()
        on_gpu = device is not None and device.type == "cuda"
        if not stands_for(number) or (on_gpu and _captures_a_graph()):
            return None
        held_s = hold.overlap_s(self.last_called, clock())
        call = _Call(number, name, data_s, self.elements, held_s)
        self.last_called = call.called
        if on_gpu:
            call.stream = sys.modules["torch"].cuda.current_stream(device)
            call.mark()
        return call

    def end(self, call: _Call, returned_at_once: bool = False) -> None:
        """Finish timing a call, and report if that is due."""
        now = clock()
        if not returned_at_once:
            call.seconds = now - call.called - hold.overlap_s(call.called, now)
            if call.stream is not None:
                call.mark()
        self.unreported.append(call)
        if now > self.due or (call.number + 1) % STRETCH == 0:
            self.due = now + max(1, (now - self.began) / 20)
            self.report()

    def report(self) -> None:
        """Report the calls that have finished. Those of one event follow each other without a gap."""
        with guard:
            if self.unreported and _captures_a_graph():
                return
            while self.unreported:
                first = self.unreported[0].number
                calls = self._take_finished(first)
                if not calls:
                    return
                during, between = sampler.take()
                emit(
                    events.Collectives(
                        first, stands_for(first), calls, self._queued(), during, between
                    )
                )

    def _take_finished(self, first: int) -> list[events.Collective]:
        """Remove and return the finished calls from number `first` on, as far as its stretch goes."""
        calls: list[events.Collective] = []
        for number in range(first, (first // STRETCH + 1) * STRETCH):
            is_next = self.unreported and self.unreported[0].number == number
            if not (is_next and (call := self.unreported[0].finished())):
                break
            calls.append(call)
            self.unreported.popleft()
        return calls

    def _queued(self) -> float | None:
        """Return how long the rank has waited for a core since this was last asked."""
        before = self.queued_before
        self.queued_before = now = queued_s()
        return None if before is None or now is None else round(max(0.0, now - before), 4)


timer = Timer()


def install() -> None:
    callbacks.epoch_ended.subscribe(timer.report)
    at_fork(after_in_child=lambda: Timer.__init__(timer))


def _captures_a_graph() -> bool:
    """Return whether a CUDA graph is being captured. Reading an event would spoil that."""
    cuda = sys.modules["torch"].cuda
    return cuda.is_initialized() and cuda.is_current_stream_capturing()


def _elements(batch: Any) -> int:
    """Return the size of the largest tensor among a batch's first parts. Padding makes it vary."""
    if is_a(batch, "collections", "UserDict"):  # What a tokenizer returns.
        batch = attributes(batch).get("data")
    if type(batch) is dict:
        batch = list(batch.values())
    largest = 0
    for part in batch[:8] if type(batch) in (list, tuple) else [batch]:
        if is_tensor(part):
            largest = max(largest, part.numel())
    return largest
