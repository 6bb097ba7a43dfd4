"""Says when a running experiment must be stopped. A watched script never is."""

import time

from labkit import host
from labkit.host import machine
from labkit.launch import limits
from labkit.launch.recorder import Recorder

FAILING_S = 2.0  # How long a job that has begun to fail may take to end by itself.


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
        if recorder.total_mib > self.allowed or free < limits.RESERVE_MIB:
            over = f"its limit of {self.allowed:,.0f} MiB ({self.source})"
            over = over if recorder.total_mib > self.allowed else f"what is free of {limit}"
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
