"""Which lines a rank spends its time at. Those that the other ranks lack say why it is late."""

from __future__ import annotations

import threading
from typing import Any

from ... import events
from ...core import places, stacks
from ...core.background import Background
from ...core.hooks import at_fork
from ...loader.lines import MAX_LINES, Tally, slowest

PAUSE_S = 0.04


class Sampler(Background):
    """Takes snapshots of the main thread, ever more rarely."""

    def __init__(self) -> None:
        super().__init__()
        self.epoch: Any = None  # The latest one that trains.
        self.during: Tally = {}
        self.between: Tally = {}
        self.snapshots = 0

    def follow(self, epoch: Any) -> None:
        if epoch.training:
            self.epoch = epoch

    def take(self) -> tuple[list[events.Line], list[events.Line]]:
        """Return the lines during epochs and those between them, and begin anew."""
        during, self.during = self.during, {}
        between, self.between = self.between, {}
        return slowest(during), slowest(between)

    def _run(self) -> None:
        """Charge each pause to the line that the main thread is at after it."""
        while True:
            self.snapshots += 1
            jitter = 0.5 + self.snapshots * 0.618034 % 1
            pause_s = PAUSE_S * jitter * min(12, 1 + self.snapshots / 50)
            if not self._wait(pause_s):
                return
            tally = self.between if self.epoch is None or self.epoch.ended else self.during
            line = _line()
            if line and (line in tally or len(tally) < MAX_LINES):
                tally[line] = tally.get(line, 0) + pause_s


sampler = Sampler()


def install() -> None:
    at_fork(before=sampler.stop, after_in_child=lambda: Sampler.__init__(sampler))


def _line() -> tuple[str, str, str] | None:
    """Return the user's innermost line in the main thread, its function, and the library's that it calls."""
    stack = stacks.read(threading.main_thread().ident or 0, "f_code", "f_lineno")
    called = ""
    for code, number in stack:
        name = getattr(code, "co_qualname", code.co_name)
        if places.is_users(code.co_filename):
            place = places.name(events.Place(code.co_filename, number or code.co_firstlineno))
            return place, name.rpartition("<locals>.")[2], called
        if (
            not called
            and "-packages" in code.co_filename
            and not code.co_filename.startswith(stacks.PROBE)
        ):
            called = name
    return None
