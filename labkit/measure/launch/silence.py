"""Notices that no rank gets a batch any more, and asks every rank and worker where it is.

A silence begins with each batch. From ASK_S on, the listener takes snapshots of the stacks, ever more
rarely; it asks early, since Ctrl-C leaves no time to ask. From PATIENCE_S on, it records a snapshot
and announces the silence. The next batch ends it, and if it was recorded, so is its end.
"""

import contextlib
import statistics
import time
from collections import deque
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import psutil

from labkit.measure import host
from labkit.measure.host.tree import GONE, descendants, pid_alive
from labkit.measure.launch.progress import ProgressTables
from labkit.measure.launch.requests import Requests
from labkit.measure.records.run import typed
from labkit.probe import channels, events

# A silence is looked into when it is longer than both of these,
ASK_S = 1.5
ASK_STEPS = 5
# and is announced when it is longer than both of these, apart from time spent waiting for a core.
PATIENCE_S = 20
PATIENCE_STEPS = 20
SNAPSHOT_EVERY_S = 0.6
GIL_S = 5  # A process that has not answered for this long is in native code that keeps the GIL.
COLLAPSE_S = 10  # A launcher ends the other ranks this soon after one has died.
WORKING_SHARE = 0.05  # The share of a core below which a process is waiting.
_UNANSWERED = "unanswered"


@dataclass
class _Stay:
    """A process's time at one place."""

    place: Any
    since: float
    cpu_s: float
    snapshots: int = 0
    running: int = 0  # In so many of those snapshots.


@dataclass
class Snapshot:
    silence: events.Silence
    stacks: dict[int, events.Stack]

    @property
    def lines(self) -> frozenset[str]:
        """The user's lines that any process is at."""
        frames = (frame for stack in self.stacks.values() for frame in stack.frames)
        return frozenset(frame.place for frame in frames if frame.is_users)


class Listener:
    """Its clock stands still while labkit does not run, as when a laptop sleeps."""

    def __init__(self, scratch: Path, keep: Callable[[Snapshot], None]) -> None:
        self.scratch = scratch
        self.keep = keep
        self.starting: set[int] = set()  # Workers that have been started, and are not yet ready.
        self.announce: Callable[[], None] = lambda: None
        self._requests = Requests(scratch, channels.STACK)
        self._progress: dict[tuple[int, int], dict[str, Any]] = {}  # By pid and loader.
        self._steps_s: deque[float] = deque(maxlen=50)
        self._longest_ended_s: dict[frozenset[str], float] = {}  # Earlier silences, by their lines.
        self._ticked = self._ignore_until = self._died_at = 0.0
        self._before_a_death: Snapshot | None = None
        self._begin_silence()

    def _begin_silence(self) -> None:
        self.quiet_s = self._asked_at_s = 0.0
        self._stays: dict[int, _Stay] = {}
        self._first_core_wait_s: dict[int, float] = {}  # By pid, at its first snapshot.
        self._core_wait_s = 0.0  # The longest of any process, in this silence.
        self._latest: Snapshot | None = None
        self._latest_unmoved: Snapshot | None = None
        self._kept = self._announced = False

    def tick(self, root: psutil.Process, tables: ProgressTables) -> None:
        """See whether any loader has moved, and take a snapshot if one is due."""
        now = time.time()
        if now < self._ticked + 0.2:
            return
        self.quiet_s += min(2, now - (self._ticked or now))
        self._ticked = now
        if self._moved(tables.records()):
            self.progress()
        pause_s = min(30, max(SNAPSHOT_EVERY_S, self._asked_at_s / 10))
        if self.quiet_s > max(ASK_S, ASK_STEPS * (self._step_s or 0), self._asked_at_s + pause_s):
            if self._asked_at_s:
                self._take_snapshot(descendants(root))
            self._asked_at_s = self.quiet_s
            self._requests.ask()

    def progress(self) -> None:
        """End the silence, since a batch has come or the job has got on in another way."""
        unmoved = self._latest_unmoved
        if unmoved and any(
            pid in unmoved.stacks and not pid_alive(pid) for pid, _ in self._progress
        ):
            # A rank's death frees those that waited for it, and they may still take a step.
            self._before_a_death = unmoved
            self._died_at = time.time()
        if snapshot := self._latest:
            longest_s = self._longest_ended_s.get(snapshot.lines, 0)
            self._longest_ended_s[snapshot.lines] = max(self.quiet_s, longest_s)
            if self._kept:
                self.keep(Snapshot(replace(snapshot.silence, quiet_s=self.quiet_s, ended=True), {}))
            if self._announced:
                self.announce()
        self._begin_silence()

    def stopping(self) -> None:
        """Record the latest snapshot, and ignore the next minute: winding down is no hang."""
        if self._latest and time.time() > self._ignore_until:
            silence = replace(self._latest.silence, quiet_s=self.quiet_s)
            self._keep(Snapshot(silence, self._latest.stacks))
        self._ignore_until = time.time() + 60

    def finish(self) -> None:
        """Record the last snapshot from before a failing job began to come apart."""
        just_died = time.time() < self._died_at + COLLAPSE_S
        snapshot = self._before_a_death if just_died else self._latest_unmoved
        if snapshot and time.time() > self._ignore_until:
            self._keep(snapshot)

    @property
    def _step_s(self) -> float | None:
        return statistics.median(self._steps_s) if self._steps_s else None

    def _moved(self, records: list[dict[str, Any]]) -> bool:
        """Return whether any loader's progress has changed, and note how long its steps took."""
        moved = False
        for now in records:
            before = self._progress.get((now["pid"], now["loader"]))
            self._progress[now["pid"], now["loader"]] = now
            moved = moved or now != before
            if before and now["epoch"] == before["epoch"] and now["batches"] > before["batches"]:
                self._steps_s.append(
                    (now["t"] - before["t"]) / (now["batches"] - before["batches"])
                )
        return moved

    def _keep(self, snapshot: Snapshot) -> None:
        self._kept = True
        self.keep(snapshot)

    def _take_snapshot(self, family: Collection[psutil.Process]) -> None:
        """Read the replies to the last request, and announce the silence if that is due."""
        for process in family:
            total_s = host.system.waited_for_a_core_s(process.pid)
            first_s = self._first_core_wait_s.setdefault(process.pid, total_s)
            self._core_wait_s = max(self._core_wait_s, total_s - first_s)
        patience_s = max(PATIENCE_S, PATIENCE_STEPS * (self._step_s or 0)) + self._core_wait_s
        silence = events.Silence(self.quiet_s, self._step_s, patience_s)
        stacks = {}
        before = self._stays
        self._stays = {}
        for process in family:
            with contextlib.suppress(*GONE):
                stack = self._stack_of(process, before.get(process.pid))
                same_s, works = self._stay(process, stack, before.get(process.pid))
                if stack is not None:
                    passes = self._passes_of(process.pid)
                    stacks[process.pid] = replace(stack, same_s=same_s, works=works, passes=passes)
                    continue
                silence.others_work = silence.others_work or works
                if process.pid in self.starting:
                    silence.starting += 1
        if not stacks:
            return
        self._latest = Snapshot(silence, stacks)
        silence.earlier_s = self._longest_ended_s.get(self._latest.lines, 0)
        if before.keys() == self._stays.keys() and all(s.snapshots for s in self._stays.values()):
            self._latest_unmoved = self._latest
        starts_workers = silence.starting or any(map(_starts_workers, stacks.values()))
        usual = self.quiet_s < 2 * silence.earlier_s or (starts_workers and silence.others_work)
        overdue = self.quiet_s > patience_s and not usual and time.time() > self._ignore_until
        if overdue and not self._announced:
            self._announced = True
            self._keep(self._latest)
            self.announce()

    def _passes_of(self, pid: int) -> list[tuple[int, int, int]]:
        own = (record for record in self._progress.values() if record["pid"] == pid)
        return [(record["loader"], record["epoch"], record["batches"]) for record in own]

    def _stack_of(self, process: psutil.Process, stay: _Stay | None) -> events.Stack | None:
        """Return a process's stack, which is empty if it gave none, or None if it is no rank or worker."""
        dump = self.scratch / channels.CRASH_DUMP.format(pid=process.pid)
        if not dump.exists() or process.status() == psutil.STATUS_ZOMBIE:
            return None
        if fields := self._requests.reply(process.pid, may_lag=1):  # The machine may be busy.
            return typed({**fields, "pid": process.pid, "t": 0}, events.Stack, "A stack")
        if process.status() == psutil.STATUS_STOPPED:
            return events.Stack([], state="stopped")
        if stay and stay.place == _UNANSWERED and self.quiet_s - stay.since > GIL_S:
            return events.Stack([], state="keeps the GIL")
        return events.Stack([])

    def _stay(
        self, process: psutil.Process, stack: events.Stack | None, stay: _Stay | None
    ) -> tuple[float, bool]:
        """Return for how long a process has been where it is, and whether it computes there."""
        times = process.cpu_times()
        cpu_s = times.user + times.system
        place = stack and _place(stack)
        if stay is None or stay.place != place:
            self._stays[process.pid] = _Stay(place, self.quiet_s, cpu_s)
            return 0, True
        self._stays[process.pid] = stay
        stay.snapshots += 1
        if process.status() == psutil.STATUS_RUNNING:
            stay.running += 1
        same_s = self.quiet_s - stay.since
        used_a_core = cpu_s - stay.cpu_s > WORKING_SHARE * same_s
        return same_s, used_a_core or stay.running > stay.snapshots / 2


def _place(stack: events.Stack) -> Any:
    """Return a value that stays equal while a process stays at one sample, or at the same lines."""
    if not stack.frames:
        return _UNANSWERED
    if any(frame.is_fetch for frame in stack.frames):
        return "reading", stack.sample
    return [frame.place for frame in stack.frames if frame.is_users]


def _starts_workers(stack: events.Stack) -> bool:
    return any(frame.function == "_launch" for frame in stack.frames)
