"""The hold, in which a rank waits while the caller reads every process's memory.

A rank that has not got that far may meanwhile wait for the held one in a collective. That wait is
labkit's doing, so the held rank leaves a note of when it was held.
"""

from __future__ import annotations

import contextlib
import os
import time

from .. import channels, events
from .log import WATCHING, clock, emit, scratch_file, stop_recording


def wait(event: events.Hold) -> None:
    """Wait until the caller has read every process's memory, or has taken too long."""
    ticket = scratch_file(channels.HOLD)
    try:
        os.mkdir(ticket)  # A folder, because making one takes no descriptor.
    except FileExistsError:
        return  # Another thread is waiting for a reading.
    except OSError as error:
        return stop_recording(error)
    began = clock()
    deadline = began + (3 if WATCHING else 300)
    if emit(event):
        _ring()
        while os.path.exists(ticket) and clock() < deadline:
            time.sleep(0.001)
    with contextlib.suppress(OSError):
        os.rmdir(ticket)
    with contextlib.suppress(OSError):
        os.mkdir(scratch_file(channels.LATEST_HOLD))
    with contextlib.suppress(OSError):
        os.utime(scratch_file(channels.LATEST_HOLD), (began, clock()))


def overlap_s(began: float, ended: float) -> float:
    """Return for how much of a period a rank on this machine was in its latest hold."""
    try:
        latest = os.stat(scratch_file(channels.LATEST_HOLD))
    except OSError:  # No rank has been held yet.
        return 0.0
    return max(0.0, min(ended, latest.st_mtime) - max(began, latest.st_atime))


def _ring() -> None:
    """Wake the caller. If that fails, it wakes by itself a little later."""
    with contextlib.suppress(AttributeError, OSError):
        # Opened for reading too, so that a caller that has gone causes no SIGPIPE.
        bell = os.open(scratch_file(channels.BELL), os.O_RDWR | os.O_NONBLOCK)
        with open(bell, "wb", buffering=0) as pipe:
            pipe.write(b".")
