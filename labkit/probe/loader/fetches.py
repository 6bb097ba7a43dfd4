"""What reading batches costs the process that does it: time, CPU, and waiting for a core."""

from __future__ import annotations

import contextlib
import math
import os
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

from .. import events
from ..core import background, log
from ..core.garbage import uncounted
from ..core.log import clock, emit, guard
from . import lines
from .lines import sampler

MAX_STEPS = 100  # The picture of steps and fetches has this many, from the start of an epoch.
MIN_S = 0.02  # Less reading than this is not worth an event.
QUICK_S = 0.0001
QUICK_RUN = 200  # After this many quick fetches in a row, the rank times only one in 16.

_pythons: set[int | None] = set()  # Kept, since one that is ending is no longer listed as Python's.


class Meter:
    """One worker's fetches, or those of a rank's `loader` if it has no workers."""

    def __init__(self, loader: int | None = None, workers: int = 1) -> None:
        self.loader = loader
        self.spans_left = MAX_STEPS // workers + 3 if log.is_short() else 0
        self.began = self.reported = clock()
        self.cpu_before = time.process_time()
        self.queued_before = queued_s()
        self.threads_before = _pool_threads() if loader is None else {}
        self.helpers_queued = _helpers_queued_s()
        self.quick = self.skip = 0
        self._afresh()

    def _afresh(self) -> None:
        self.lengths: dict[int, list[float]] = {}
        self.seconds = self.cpu_s = 0.0
        self.spans: list[tuple[float, float]] = []
        self.tally = lines.Tallies({}, {})

    def timed(self, fetch: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Call `fetch`, with its time measured and its lines sampled."""
        thread = threading.get_ident()
        if thread in sampler.reading:  # A dataset reads from a loader of its own.
            return fetch(*args, **kwargs)
        sampler.last_fetch = clock()
        if not sampler.is_running():
            with guard:
                sampler.start()
        cpu = time.thread_time()
        began = clock()
        sampler.reading[thread] = self.tally
        try:
            return fetch(*args, **kwargs)
        finally:
            sampler.reading.pop(thread, None)
            try:
                self._add(began, clock(), time.thread_time() - cpu)
            except Exception:
                guard.caught()

    def _add(self, began: float, now: float, cpu_s: float) -> None:
        """Count one fetch, and report if that is due."""
        seconds = now - began
        sampler.last_fetch = now
        stands_for = 16 if self.quick > QUICK_RUN and seconds < QUICK_S else 1
        self.quick = self.quick + 1 if seconds < QUICK_S and self.loader is not None else 0
        self.skip = 15 if self.quick > QUICK_RUN else 0
        length = self.lengths.setdefault(math.frexp(max(seconds, 1e-6))[1], [0, 0.0])
        length[0] += stands_for
        length[1] += stands_for * seconds
        self.seconds += stands_for * seconds
        self.cpu_s += stands_for * cpu_s
        if self.spans_left:
            self.spans_left -= 1
            self.spans.append((round(began, 6), round(now, 6)))
        # A worker may be killed at any moment, so it reports early, and then ever more rarely.
        age = now - self.began
        if now > self.reported + max(0.2, age / 2):
            self.report()

    @uncounted
    def report(self) -> None:
        """Report what has been read since the last report."""
        if not self.lengths or (self.seconds < MIN_S and not self.spans):
            return
        now = clock()
        cpu = time.process_time()
        queued = queued_s()
        threads = _pool_threads() if self.loader is None else {}
        event = events.Fetches(
            loader=self.loader,
            lengths=[(int(n), round(s, 6)) for _, (n, s) in sorted(self.lengths.items())],
            cpu_s=self.cpu_s if self.loader is not None else cpu - self.cpu_before,
            lines=lines.slowest(self.tally.lines),
            stages=lines.slowest(self.tally.stages),
            spans=self.spans or None,
        )
        if queued is not None and self.queued_before is not None:
            event.queued_s = max(0.0, queued - self.queued_before)
            if self.loader is not None:  # A rank has steps too, and its reads get the doubt.
                event.queued_s = min(event.queued_s, max(0.0, self.seconds - self.cpu_s))
            helpers_queued = _helpers_queued_s()
            event.helpers_queued_s = max(0.0, helpers_queued - self.helpers_queued)
            self.helpers_queued = helpers_queued
        if self.loader is None and sys.platform == "linux":
            event.cores = sorted(os.sched_getaffinity(0))[:8]
            used = [s - self.threads_before.get(name, 0) for name, s in threads.items()]
            event.threads = 1 + sum(s > max(0.03, self.cpu_s / 5) for s in used)
        emit(event)
        self.reported = now
        self.cpu_before = cpu
        self.queued_before = queued
        self.threads_before = threads
        self._afresh()


def _schedule(task: str) -> tuple[float, float] | None:
    """Return the seconds that a thread has had a core, and has waited for one. Only Linux says."""
    with contextlib.suppress(OSError, ValueError), open(f"/proc/{task}/schedstat", "rb") as file:
        ran, queued, _ = file.read().split()
        return int(ran) / 1e9, int(queued) / 1e9
    return None


def queued_s() -> float | None:
    """Return how long this thread has waited for a core since it began."""
    times = _schedule("thread-self")
    return times[1] if times else None


def _helpers_queued_s() -> float:
    """Return the same for the script's other Python threads, to which a read may hand its work."""
    others = [
        thread for thread in threading.enumerate() if thread is not threading.current_thread()
    ]
    schedules = [_schedule(f"self/task/{thread.native_id}") for thread in others]
    return sum(queued for _, queued in filter(None, schedules))


def _pool_threads() -> dict[str, float]:
    """Return the CPU seconds of threads that Python did not start, such as OpenBLAS's and OpenCV's."""
    _pythons.update(thread.native_id for thread in threading.enumerate())
    _pythons.update([threading.get_native_id()], background.native_ids)
    with contextlib.suppress(OSError):
        others = set(os.listdir("/proc/self/task")) - set(map(str, _pythons))
        return {name: times[0] for name in others if (times := _schedule(f"self/task/{name}"))}
    return {}
