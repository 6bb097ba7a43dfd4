"""Which lines take a loader's time. A thread looks, now and then, at those that are reading.

It needs the GIL to look, and a thread that computes gives that up after 5 ms or at its next call
into NumPy or torch, whichever comes first. Such calls would get all the blame. So the thread wakes
before each look is due, has the GIL handed over promptly, and sleeps for the rest of the time.
"""

from __future__ import annotations

import functools
import os
import sys
from itertools import takewhile
from types import CodeType

from . import events, places, stacks
from .background import Background
from .log import clock, guard
from .stacks import FETCH, PROBE

PAUSE_S, EARLY_S, PROMPT_S = 0.008, 0.006, 0.00005
IDLE_S = 1.0  # The thread ends when nothing has been read for this long.
MOST_LINES = 200

Tally = dict[tuple[str, str, str], float]  # Seconds by place, function and what that calls.
_is_users = functools.lru_cache(1024)(places.is_users)
_name = functools.lru_cache(1024)(places.name)


class Sampler(Background):
    def __init__(self) -> None:
        super().__init__()
        self.reading: dict[int, Tally] = {}  # By thread, while it is inside a fetch.
        self.used = 0.0
        self.crowd = 1.0  # Workers for each core. Together they look no more often for being many.
        self.looks = 0

    def _run(self) -> None:
        last = clock()
        with guard:
            while self.reading or last < self.used + IDLE_S:
                self.looks += 1
                # Multiples of the golden ratio spread evenly, and leave the script's generators alone.
                uneven = 0.5 + self.looks * 0.618034 % 1
                pause_s = uneven * PAUSE_S * self.crowd * min(10, 1 + self.looks / 300)
                due = clock() + EARLY_S + pause_s
                if self.stay.acquire(timeout=pause_s):
                    break
                if self.reading and not self._look(due, EARLY_S + pause_s):
                    break
                last = clock()
            self.running.release()  # After a fault it stays held, and no thread starts again.

    def _look(self, due: float, stands_for_s: float) -> bool:
        usual = sys.getswitchinterval()
        sys.setswitchinterval(PROMPT_S)
        prompt = sys.getswitchinterval()
        try:
            if self.stay.acquire(timeout=min(EARLY_S, max(0.0002, due - clock()))):
                return False
            for thread, tally in self.reading.copy().items():
                if (key := _blame(stacks.read(thread, "f_code", "f_lineno"))) and len(
                    tally
                ) < MOST_LINES:
                    tally[key] = tally.get(key, 0) + stands_for_s
            return True
        finally:
            if sys.getswitchinterval() == prompt:
                sys.setswitchinterval(usual + 1e-9)  # It is cut to whole microseconds.


sampler = Sampler()


def install() -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=sampler.stop, after_in_child=lambda: Sampler.__init__(sampler))


def _blame(whole: list[tuple[CodeType, int | None]]) -> tuple[str, str, str] | None:
    """The innermost line of the user's inside the fetch, or else the outermost of a library's."""
    inside = list(takewhile(lambda one: not one[0].co_filename.endswith(FETCH), whole))
    own_work = [code.co_name for code, _ in inside if code.co_filename.startswith(PROBE)]
    stack = [
        (code, line or code.co_firstlineno)
        for code, line in inside
        if not code.co_filename.startswith(PROBE)
    ]
    if len(inside) == len(whole) or not stack or "fingerprint" in own_work:
        return None
    own = (spot for spot, (code, _) in enumerate(stack) if _is_users(code.co_filename))
    spot = next(own, len(stack) - 1)
    names = [getattr(code, "co_qualname", code.co_name) for code, _ in stack]
    function = next((name for name in names[spot:] if not name.endswith(">")), names[spot])
    called = [name for name in names[:spot] if not name.endswith(">")]
    # A pipeline of transforms is one line of the user's. The class that is at work says more.
    transforms = [name for name in called if name.endswith((".forward", ".__call__"))]
    calls = transforms[0].rpartition(".")[0] if transforms else "".join(called[-1:])
    code, line = stack[spot]
    return _name(code.co_filename, line), function.rpartition("<locals>.")[2], calls


def most(tally: Tally) -> list[events.Line]:
    """The lines that took most. The rest are summed under an empty place."""
    lines = sorted(((*key, round(s, 4)) for key, s in tally.copy().items()), key=lambda x: -x[3])
    rest = sum(seconds for *_, seconds in lines[12:])
    return lines[:12] + ([("", "", "", round(rest, 4))] if rest else [])
