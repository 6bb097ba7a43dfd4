"""Notices that no rank gets a batch any more, and asks every rank and worker where it is.

It asks long before it speaks up, since Ctrl-C leaves no time to ask.
"""

import contextlib
import json
import statistics
import time
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import psutil

from labkit.host.tree import GONE, descendants
from labkit.probe import events, sentinel, stacks
from labkit.records.run import typed

ASK_S, ASK_STEPS = 1.5, 5  # A silence longer than both is looked into,
PATIENCE_S, PATIENCE_STEPS = 20, 20  # and one longer than both of these is announced.
LOOK_S = 0.6
GIL_S = 5  # A process that has not answered for this long is in native code that keeps the GIL.
WORKS = 0.05  # The share of a core below which a process is waiting.
Counts = dict[tuple[int, int], tuple[int, int, float]]  # By pid and loader: epoch, batches, time.


@dataclass
class _Stay:
    """A process's time at one place."""

    place: Any
    since: float
    cpu_s: float
    looks: int = 0
    running: int = 0

    def unanswered_s(self, now: float) -> float:
        """For how long it has given no answer."""
        return now - self.since if self.place == [] else 0


@dataclass
class Look:
    silence: events.Silence
    stacks: dict[int, events.Stack]

    @property
    def lines(self) -> frozenset[str]:
        return frozenset(
            place for one in self.stacks.values() for place, _, own in one.frames if own
        )


class Listener:
    """Its clock stands still while labkit does not run, as when a laptop sleeps."""

    def __init__(self, scratch: Path, keep: Callable[[Look], None]) -> None:
        self.scratch, self.keep = scratch, keep
        self.starting: set[int] = set()  # Workers that have been started, and are not yet ready.
        self.announce: Callable[[], None] = lambda: None
        self._counts: Counts = {}
        self._steps: deque[float] = deque(maxlen=50)
        self._ended: dict[frozenset[str], float] = {}
        self._question = 0
        self._ticked = self._hushed = 0.0
        self._afresh()

    def _afresh(self) -> None:
        self.quiet_s = self._looked = 0.0
        self._stays: dict[int, _Stay] = {}
        self._look: Look | None = None
        self._calm: Look | None = None  # The latest in which nothing had moved.
        self._kept = self._announced = False

    def tick(self, root: psutil.Process, counts: Callable[[], Counts]) -> None:
        now = time.time()
        if now < self._ticked + 0.2:
            return
        self.quiet_s, self._ticked = self.quiet_s + min(2, now - (self._ticked or now)), now
        if self._moved(counts()):
            self.progress()
        due = max(ASK_S, ASK_STEPS * (self._step_s or 0), self._looked + LOOK_S)
        if self.quiet_s > max(due, min(1.1 * self._looked, self._looked + 30)):
            self._ask(root)

    def progress(self) -> None:
        """A batch has come, or the job has got on in another way."""
        if look := self._look:
            self._ended[look.lines] = max(self.quiet_s, self._ended.get(look.lines, 0))
            if self._kept:
                self.keep(Look(replace(look.silence, quiet_s=self.quiet_s, ended=True), {}))
            if self._announced:
                self.announce()
        self._afresh()

    def stopping(self) -> None:
        """Keep the last look. What a job does as it winds down is no hang."""
        if self._look and time.time() > self._hushed:
            self._keep(Look(replace(self._look.silence, quiet_s=self.quiet_s), self._look.stacks))
        self._hushed = time.time() + 60

    def finish(self) -> None:
        """A job that fails comes apart, so the look from before that is the one to keep."""
        if self._calm and time.time() > self._hushed:
            self._keep(self._calm)

    @property
    def _step_s(self) -> float | None:
        return statistics.median(self._steps) if self._steps else None

    def _moved(self, counts: Counts) -> bool:
        before, self._counts = self._counts, self._counts | counts
        for key, (epoch, batches, t) in counts.items():
            then_epoch, then_batches, then = before.get(key, (-1, 0, 0.0))
            if epoch == then_epoch and batches > then_batches:
                self._steps.append((t - then) / (batches - then_batches))
        return self._counts != before

    def _keep(self, look: Look) -> None:
        self._kept = True
        self.keep(look)

    def _ask(self, root: psutil.Process) -> None:
        """Take the answers to the last question, and put the next."""
        if self._looked:
            self._take_answers(descendants(root))
        self._looked = self.quiet_s
        self._question += 1
        with (self.scratch / sentinel.QUESTION).open("ab") as question:
            question.truncate(self._question)

    def _take_answers(self, family: Iterable[psutil.Process]) -> None:
        patience_s = max(PATIENCE_S, PATIENCE_STEPS * (self._step_s or 0))
        look = Look(events.Silence(self.quiet_s, self._step_s, patience_s), {})
        before, self._stays = self._stays, {}
        for process in family:
            with contextlib.suppress(*GONE):
                stack = self._answer(process, before.get(process.pid))
                same_s, works = self._stay(process, stack, before.get(process.pid))
                if stack is not None:
                    look.stacks[process.pid] = replace(stack, same_s=same_s, works=works)
                else:
                    look.silence.others_work |= works
                    look.silence.starting += process.pid in self.starting
        if not look.stacks:
            return
        look.silence.earlier_s = self._ended.get(look.lines, 0)
        self._look = look
        if all(stay.looks for stay in self._stays.values()) and before.keys() == self._stays.keys():
            self._calm = look
        starts = look.silence.starting or any(map(_starts_workers, look.stacks.values()))
        usual = self.quiet_s < 2 * look.silence.earlier_s or (starts and look.silence.others_work)
        overdue = self.quiet_s > patience_s and not usual and time.time() > self._hushed
        if overdue and not self._announced:
            self._announced = True
            self._keep(look)
            self.announce()

    def _answer(self, process: psutil.Process, stay: _Stay | None) -> events.Stack | None:
        """None for a process that is no rank or worker."""
        answer = self.scratch / f"{sentinel.ANSWER}{process.pid}"
        dump = self.scratch / f"{sentinel.DUMP}{process.pid}"
        if not dump.exists() or process.status() == psutil.STATUS_ZOMBIE:
            return None
        with contextlib.suppress(OSError, ValueError):
            question, fields = json.loads(answer.read_bytes())
            if question >= self._question - 1:  # On a busy machine it may be a look behind.
                return typed({**fields, "pid": process.pid, "t": 0}, events.Stack, answer)
        if process.status() == psutil.STATUS_STOPPED:
            return events.Stack([], state="stopped")
        if stay and stay.unanswered_s(self.quiet_s) > GIL_S:
            return events.Stack([], state="keeps the GIL")
        return events.Stack([])

    def _stay(
        self, process: psutil.Process, stack: events.Stack | None, stay: _Stay | None
    ) -> tuple[float, bool]:
        """For how long a process has been where it is, and whether it works there."""
        cpu_s, place = sum(process.cpu_times()[:2]), stack and _place(stack)
        if stay is None or stay.place != place:
            self._stays[process.pid] = _Stay(place, self.quiet_s, cpu_s)
            return 0, True
        self._stays[process.pid] = stay
        stay.looks += 1
        stay.running += process.status() == psutil.STATUS_RUNNING
        same_s = self.quiet_s - stay.since
        return same_s, cpu_s - stay.cpu_s > WORKS * same_s or stay.running > stay.looks / 2


def _place(stack: events.Stack) -> Any:
    """One sample is one place, whatever lines it takes. A process without an answer is at []."""
    if stack.state:
        return []
    if any(stacks.FETCH in place for place, _, _ in stack.frames):
        return "reading", stack.sample
    return [place for place, _, own in stack.frames if own] + ["answered"] * bool(stack.frames)


def _starts_workers(stack: events.Stack) -> bool:
    return any(function == "_launch" for _, function, _ in stack.frames)
