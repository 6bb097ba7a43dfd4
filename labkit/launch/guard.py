"""Says when a running experiment must be stopped. A watched script never is."""

import time

from labkit import host
from labkit.host import machine
from labkit.launch import limits
from labkit.launch.recorder import Recorder
from labkit.records.run import Sample, taken_mib

FAILING_S = 2.0  # How long a job that has begun to fail may take to end by itself.


def least_mib(sample: Sample) -> float:
    """What a job is sure to take. A sum of RSS would count shared pages again and again."""
    figures = sample["processes"].values()
    if all(pss is not None for _, pss, _, _ in figures):
        return taken_mib(sample)
    return max(sum(uss or 0 for _, _, uss, _ in figures), *(rss for rss, _, _, _ in figures))


class Guard:
    def __init__(self) -> None:
        self.allowed, self.source = limits.budget()
        self.killed: tuple[float, str] | None = None
        self.looked = 0.0

    def trouble(self, recorder: Recorder) -> tuple[str | None] | None:
        """Why the job must be stopped now. `(None,)` leaves the telling to its own traceback."""
        if time.time() < self.looked + 0.1:
            return None
        self.looked = time.time()
        if reason := recorder.run.meta.get("incomplete"):
            return (
                f"The run was stopped, as {reason}. Free some space, or choose another folder.",
            )
        free, limit = machine.free_memory()
        taken = least_mib(recorder.run.memory[-1]) if recorder.run.memory else 0
        if taken > self.allowed or free < limits.RESERVE_MIB:
            over = f"its limit of {self.allowed:,.0f} MiB ({self.source})"
            over = over if taken > self.allowed else f"what is free of {limit}"
            return (f"The run was stopped as it grew past {over}. Lower num_workers or samples.",)
        # A rank can wait for ever on a worker that died while it was starting.
        for pid in recorder.family if not self.killed else ():
            if (name := host.system.killed_by(pid)) and name != "SIGTERM":
                self.killed = time.time(), f"Process {pid} was killed by {name}."
        if recorder.first_error is not None and time.time() > recorder.first_error + FAILING_S:
            return (None,)
        if self.killed and time.time() > self.killed[0] + FAILING_S:
            return (self.killed[1],)
        return None
