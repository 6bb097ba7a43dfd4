"""Says when a running experiment must be stopped. A watched script never is."""

import time
from typing import NamedTuple

from labkit.measure import host
from labkit.measure.host import machine
from labkit.measure.launch.recorder import Recorder
from labkit.measure.records.run import total
from labkit.text import in_mib

CHECK_EVERY_S = 0.1
FAILING_S = 2.0  # How long a job that has begun to fail may take to end by itself.


class Trouble(NamedTuple):
    message: str | None
    """None if the job's own traceback says it best."""


class Guard:
    def __init__(self) -> None:
        self.budget = machine.memory_budget()
        self.checked = 0.0
        self.killed: str | None = None  # The message about the first process that was killed.
        self.killed_at = 0.0

    def trouble(self, recorder: Recorder) -> Trouble | None:
        """Return why the job must be stopped now, or None if it may go on."""
        if time.time() < self.checked + CHECK_EVERY_S:
            return None
        self.checked = time.time()
        if reason := recorder.run.meta.get("incomplete"):
            return Trouble(
                f"The run was stopped, as {reason}. Free some space, or choose another folder."
            )
        if limit := self._limit_passed(recorder):
            return Trouble(
                f"The run was stopped as it grew past {limit}. Lower num_workers or samples."
            )
        if recorder.first_error is not None and time.time() > recorder.first_error + FAILING_S:
            return Trouble(None)
        # A rank can wait for ever on a worker that died while it was starting.
        for pid in recorder.family:
            signal = host.system.killed_by(pid)
            if signal and signal != "SIGTERM" and not self.killed:
                self.killed = f"Process {pid} was killed by {signal}."
                self.killed_at = time.time()
        if self.killed and time.time() > self.killed_at + FAILING_S:
            return Trouble(self.killed)
        return None

    def _limit_passed(self, recorder: Recorder) -> str | None:
        """Return the limit on memory that the job has passed, in words, if it has passed one."""
        if recorder.run.memory and total(recorder.run.memory[-1]).at_least > self.budget.mib:
            return f"its limit of {in_mib(self.budget.mib)} ({self.budget.name})"
        free = machine.free_memory()
        return f"what is free of {free.name}" if free.mib < machine.RESERVE_MIB else None
