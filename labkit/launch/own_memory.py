"""Asks each process of a job for its USS, where the system does not show it from outside."""

import contextlib
import time
from collections.abc import Iterable
from pathlib import Path

from labkit import host
from labkit.probe.own_memory import ANSWER, QUESTION


def ask(scratch: Path, pids: Iterable[int], seconds: float) -> dict[int, float]:
    """The MiB of those that answer in time."""
    with (scratch / QUESTION).open("ab") as file:
        file.write(b"?")
        question = file.tell()
    waiting = {pid for pid in pids if (scratch / f"{ANSWER}{pid}").exists()}
    found: dict[int, float] = {}
    deadline = time.time() + seconds
    while waiting - found.keys() and time.time() < deadline:
        time.sleep(0.01)
        for pid in waiting - found.keys():
            with contextlib.suppress(ValueError):  # It is being written.
                uss, answered = map(int, (scratch / f"{ANSWER}{pid}").read_text().split())
                if answered == question:
                    found[pid] = round(uss / host.MIB, 2)
    return found
