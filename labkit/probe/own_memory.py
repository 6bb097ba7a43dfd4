"""macOS shows a process's private memory to that process alone, so there each one answers for itself."""

from __future__ import annotations

import contextlib
import os
from typing import Any

from .background import Background
from .hooks import after_call
from .log import SCRATCH, guard

# Files in the scratch folder. The question's size is its number, and an answer's name ends in a pid.
QUESTION, ANSWER = "measure", "uss-"
PAUSE_S = 0.05


class Reporter(Background):
    psutil: Any

    def _run(self) -> None:
        answered, answer = 0, os.path.join(SCRATCH, f"{ANSWER}{os.getpid()}")
        with guard:
            with contextlib.suppress(OSError):
                open(answer, "a").close()  # The recorder waits only for those who can answer.
            while not self.stay.acquire(timeout=PAUSE_S):
                with contextlib.suppress(OSError):
                    question = os.stat(os.path.join(SCRATCH, QUESTION)).st_size
                    if question != answered:
                        answered, me = question, self.psutil.Process()
                        uss = (getattr(me, "memory_footprint", None) or me.memory_full_info)().uss
                        with open(answer, "w") as file:
                            file.write(f"{uss} {question}")
            self.running.release()


def install() -> None:
    if not os.environ.get("LABKIT_SELF_REPORT"):
        return
    try:
        import psutil
    except ImportError:  # A watched script's Python may lack it. Its USS is then missing.
        return
    reporter = Reporter()
    reporter.psutil = psutil

    def forked() -> None:
        Reporter.__init__(reporter)
        reporter.start()

    os.register_at_fork(before=reporter.stop, after_in_child=forked)
    after_call("multiprocessing.process", "BaseProcess.start", lambda _: reporter.start())
    reporter.start()
