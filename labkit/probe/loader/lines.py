"""Which lines take a loader's time. A thread takes snapshots of the threads that are reading.

It needs the GIL for that, and a thread that computes gives that up after 5 ms or at its next call
into NumPy or torch, whichever comes first. Such calls would get all the blame. So the thread wakes
before each snapshot is due, has the GIL handed over promptly, and sleeps for the rest of the time.
"""

from __future__ import annotations

import functools
import sys
from itertools import takewhile
from types import CodeType
from typing import NamedTuple

from .. import events
from ..core import places, stacks
from ..core.background import Background
from ..core.hooks import at_fork
from ..core.log import clock
from ..core.stacks import FETCH, PROBE
from . import stages

PAUSE_S = 0.008
EARLY_S = 0.006
PROMPT_S = 0.00005
IDLE_S = 1.0  # The thread ends when nothing has been read for this long.
MAX_LINES = 200

SUSPICIOUS = 0.5  # A process that reads for less of its time is hardly what training waits for.

Tally = dict[tuple[str, str, str], float]  # Seconds by place, function and what that calls.
_name = functools.lru_cache(1024)(places.name)


class Tallies(NamedTuple):
    lines: Tally
    stages: Tally


class Sampler(Background):
    def __init__(self) -> None:
        super().__init__()
        self.reading: dict[int, Tallies] = {}  # By thread, while it is inside a fetch.
        self.last_fetch = 0.0
        self.workers_per_core = 1.0  # Together they take no more snapshots for being many.
        self.snapshots = 0
        self.reading_share = 1.0  # Of the recent moments at which the thread woke.

    def _pause_s(self) -> float:
        """Return the next pause: uneven, and longer as the picture settles or if little is being read."""
        self.snapshots += 1
        # Multiples of the golden ratio spread evenly, and leave the script's generators alone.
        jitter = 0.5 + self.snapshots * 0.618034 % 1
        slowdown = min(16, 1 + self.snapshots / 60)
        if self.reading_share < SUSPICIOUS:
            slowdown = min(32, 4 * slowdown)
        return PAUSE_S * jitter * slowdown * self.workers_per_core

    def _run(self) -> None:
        """Take snapshots until nothing has been read for a while."""
        while self.reading or clock() < self.last_fetch + IDLE_S:
            pause_s = self._pause_s()
            due = clock() + EARLY_S + pause_s
            if not self._wait(pause_s):
                return
            self.reading_share += (bool(self.reading) - self.reading_share) / 16
            if self.reading and not self._take_snapshot(due, EARLY_S + pause_s):
                return

    def _take_snapshot(self, due: float, stands_for_s: float) -> bool:
        """Wait until `due`, and charge the time to each reader's line. Return whether to go on."""
        usual = sys.getswitchinterval()
        sys.setswitchinterval(PROMPT_S)
        prompt = sys.getswitchinterval()
        try:
            if not self._wait(min(EARLY_S, max(0.0002, due - clock()))):
                return False
            for thread, tallies in self.reading.copy().items():
                blamed = _blame(stacks.read(thread, "f_code", "f_lineno"))
                for tally, key in zip(tallies, blamed):  # noqa: B905
                    if key in tally or len(tally) < MAX_LINES:
                        tally[key] = tally.get(key, 0) + stands_for_s
            return True
        finally:
            if sys.getswitchinterval() == prompt:
                sys.setswitchinterval(usual + 1e-9)  # It is cut to whole microseconds.


sampler = Sampler()


def install() -> None:
    at_fork(before=sampler.stop, after_in_child=lambda: Sampler.__init__(sampler))


def _blame(whole: list[tuple[CodeType, int | None]]) -> list[tuple[str, str, str]]:
    """Return the line and the stage that a stack is at, or nothing if it is not inside a fetch."""
    inside = list(takewhile(lambda frame: not frame[0].co_filename.endswith(FETCH), whole))
    own_work = {code.co_name for code, _ in inside if code.co_filename.startswith(PROBE)}
    stack = [
        (code, line or code.co_firstlineno)
        for code, line in inside
        if not code.co_filename.startswith(PROBE)
    ]
    if len(inside) == len(whole) or not stack or own_work & {"fingerprint", "labels"}:
        return []
    stage = stages.of(stack, whole[len(inside)])
    stage_code = stack[stage.position][0]
    defined = _name(events.Place(stage_code.co_filename, stage_code.co_firstlineno))
    return [_line(stack, stage), (defined, stage.name, _caller(stack, stage))]


def _caller(stack: list[tuple[CodeType, int]], stage: stages.Stage) -> str:
    """Return the user's line that calls a library's stage, or else `LIBRARY`. A user's stage gets none."""
    if places.is_users(stack[stage.position][0].co_filename):
        return ""
    if stage.is_transform or stage.position + 1 == len(stack):
        return events.LIBRARY
    code, line = stack[stage.position + 1]
    if not places.is_users(code.co_filename) or stages.is_generator(stack[stage.position][0]):
        return events.LIBRARY
    return _name(events.Place(code.co_filename, line))


def _line(stack: list[tuple[CodeType, int]], stage: stages.Stage) -> tuple[str, str, str]:
    """Return the user's innermost line, or else the stage's, with its function and what it calls.

    A user's line that only draws from a library's chain of generators says less than the stage does.
    """
    in_users_code = (n for n, (code, _) in enumerate(stack) if places.is_users(code.co_filename))
    number = next(in_users_code, stage.position)
    if any(stages.is_generator(code) for code, _ in stack[stage.position : number]):
        number = stage.position
    names = [stages.qualified_name(code) for code, _ in stack]
    function = next((name for name in names[number:] if not name.endswith(">")), names[number])
    called = [name for name in names[:number] if not name.endswith(">")]
    # A pipeline of transforms is one line of the user's. The class that is at work says more.
    calls = stage.name if stage.is_transform and stage.position < number else "".join(called[-1:])
    code, line = stack[number]
    return _name(events.Place(code.co_filename, line)), function.rpartition("<locals>.")[2], calls


def slowest(tally: Tally) -> list[events.Line]:
    """Return the twelve lines that took most time. The rest are summed under an empty place."""
    so_far = tally.copy()  # The sampling thread goes on writing to it.
    lines = [events.Line(*key, round(seconds, 4)) for key, seconds in so_far.items()]
    lines.sort(key=lambda line: -line.seconds)
    rest_s = sum(line.seconds for line in lines[12:])
    return lines[:12] + ([events.Line("", "", "", round(rest_s, 4))] if rest_s else [])
