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

from .. import events
from ..core import places, stacks
from ..core.background import Background
from ..core.hooks import at_fork
from ..core.log import clock
from ..core.stacks import FETCH, PROBE

PAUSE_S = 0.008
EARLY_S = 0.006
PROMPT_S = 0.00005
IDLE_S = 1.0  # The thread ends when nothing has been read for this long.
MAX_LINES = 200

Tally = dict[tuple[str, str, str], float]  # Seconds by place, function and what that calls.
_name = functools.lru_cache(1024)(places.name)


class Sampler(Background):
    def __init__(self) -> None:
        super().__init__()
        self.reading: dict[int, Tally] = {}  # By thread, while it is inside a fetch.
        self.last_fetch = 0.0
        self.workers_per_core = 1.0  # Together they take no more snapshots for being many.
        self.snapshots = 0

    def _run(self) -> None:
        """Take snapshots, at uneven intervals, until nothing has been read for a while."""
        while self.reading or clock() < self.last_fetch + IDLE_S:
            self.snapshots += 1
            # Multiples of the golden ratio spread evenly, and leave the script's generators alone.
            jitter = 0.5 + self.snapshots * 0.618034 % 1
            slowdown = min(10, 1 + self.snapshots / 300)
            pause_s = PAUSE_S * jitter * slowdown * self.workers_per_core
            due = clock() + EARLY_S + pause_s
            if not self._wait(pause_s):
                return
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
            for thread, tally in self.reading.copy().items():
                line = _blame(stacks.read(thread, "f_code", "f_lineno"))
                if line and len(tally) < MAX_LINES:
                    tally[line] = tally.get(line, 0) + stands_for_s
            return True
        finally:
            if sys.getswitchinterval() == prompt:
                sys.setswitchinterval(usual + 1e-9)  # It is cut to whole microseconds.


sampler = Sampler()


def install() -> None:
    at_fork(before=sampler.stop, after_in_child=lambda: Sampler.__init__(sampler))


def _blame(whole: list[tuple[CodeType, int | None]]) -> tuple[str, str, str] | None:
    """Return the user's innermost line inside a fetch, or else a library's, and what it is calling."""
    inside = list(takewhile(lambda frame: not frame[0].co_filename.endswith(FETCH), whole))
    own_work = [code.co_name for code, _ in inside if code.co_filename.startswith(PROBE)]
    stack = [
        (code, line or code.co_firstlineno)
        for code, line in inside
        if not code.co_filename.startswith(PROBE)
    ]
    if len(inside) == len(whole) or not stack or {"fingerprint", "labels"} & {*own_work}:
        return None
    in_users_code = (
        position for position, (code, _) in enumerate(stack) if places.is_users(code.co_filename)
    )
    number = next(in_users_code, len(stack) - 1)
    names = [getattr(code, "co_qualname", code.co_name) for code, _ in stack]
    function = next((name for name in names[number:] if not name.endswith(">")), names[number])
    called = [name for name in names[:number] if not name.endswith(">")]
    # A pipeline of transforms is one line of the user's. The class that is at work says more.
    transforms = [name for name in called if name.endswith((".forward", ".__call__"))]
    calls = transforms[0].rpartition(".")[0] if transforms else "".join(called[-1:])
    code, line = stack[number]
    return _name(events.Place(code.co_filename, line)), function.rpartition("<locals>.")[2], calls


def slowest(tally: Tally) -> list[events.Line]:
    """Return the twelve lines that took most time. The rest are summed under an empty place."""
    so_far = tally.copy()  # The sampling thread goes on writing to it.
    lines = [events.Line(*key, round(seconds, 4)) for key, seconds in so_far.items()]
    lines.sort(key=lambda line: -line.seconds)
    rest_s = sum(line.seconds for line in lines[12:])
    return lines[:12] + ([events.Line("", "", "", round(rest_s, 4))] if rest_s else [])
