"""The event log, and the guard that keeps the probe's own faults away from the script."""

from __future__ import annotations

import contextlib
import errno
import json
import os
import signal
import sys
import time
import traceback
from types import FrameType, TracebackType
from typing import Any

from .. import channels
from ..events import Error, Event, ProbeFault, WorkerDied

RUN = os.environ.get(channels.RUN_FOLDER, "")
SCRATCH = os.environ.get(channels.SCRATCH_FOLDER, "")
# A user's own script is watched: keep none of its text, and never make it wait for long.
WATCHING = os.environ.get(channels.MODE) == "watch"
# Under `tune`, the folder for copies of the user's files.
TUNING = os.environ.get(channels.COPIES_FOLDER, "")

# On Windows, time.time() moves in steps of 16 ms. The finer counter is the same in all processes.
_ZERO = float(os.environ.get(channels.CLOCK_ZERO) or 0)
clock = (lambda: _ZERO + time.perf_counter()) if os.name == "nt" and _ZERO else time.time

_descriptor = -1
_inode = -1
_lost = False


def scratch_file(channel: str, pid: int | None = None, topic: str = "") -> str:
    """Return the path of one of the files in `channels`, for this process unless another is given."""
    return os.path.join(SCRATCH, channel.format(pid=pid or os.getpid(), topic=topic))


def _size() -> int:
    """Open the log if need be, and return its size.

    It is kept open, because a process that has run out of descriptors must still report that. The
    inode is checked, because a script may have closed the descriptor and reused its number.
    """
    global _descriptor, _inode
    try:
        status = os.fstat(_descriptor)
        if status.st_ino == _inode:
            return status.st_size
    except OSError:
        pass
    # Appends from several processes can overwrite each other on Windows.
    name = channels.EVENT_LOG + (f"-{os.getpid()}.jsonl" if os.name == "nt" else ".jsonl")
    _descriptor = os.open(os.path.join(RUN, name), os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
    status = os.fstat(_descriptor)
    _inode = status.st_ino
    return status.st_size


def is_short() -> bool:
    """Return whether the log has room for details that only a run's first epochs need."""
    with contextlib.suppress(OSError):
        return _size() < 2**19
    return False


def emit(event: Event, t: float | None = None) -> bool:
    """Append one event in one write, and return whether there was room for it."""
    line = json.dumps(event.record(os.getpid(), t or clock()), separators=(",", ":")) + "\n"
    is_failure = isinstance(event, (Error, WorkerDied))
    limit = channels.LOG_LIMIT_BYTES if is_failure else channels.LOG_FULL_BYTES
    try:
        if _lost or _size() > limit:
            return False
        os.stat(SCRATCH)  # It is gone once the run has ended, and the saved run must stay as it is.
        if os.write(_descriptor, line.encode()) == len(line):
            return True
        stop_recording(OSError(errno.ENOSPC, "The line was cut short"))
    except OSError as error:
        stop_recording(error)
    return False


def stop_recording(error: OSError) -> None:
    """Stop recording after a failed write, unless the error is the script's own.

    The recorder is told by overwriting a byte, which a full disk allows.
    """
    global _lost
    if error.errno is None:
        raise error  # No system call failed. A signal handler of the script's raised it.
    if error.errno == errno.EMFILE:
        return  # That is the script's fault, and the open log can still report it.
    _lost = True
    with contextlib.suppress(OSError), open(scratch_file(channels.MAILBOX), "r+b") as mailbox:
        mailbox.write(channels.LOST)


def _in_signal_handler(frames: list[tuple[FrameType, int]]) -> bool:
    """Return whether one of these frames is that of a signal handler."""
    handlers = [getattr(signal.getsignal(n), "__code__", None) for n in signal.valid_signals()]
    return any(frame.f_code in handlers for frame, _ in frames)


class _Guard:
    """`with guard:` logs an exception of the probe's own making and lets the script go on."""

    faults = 0

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: Any, error: BaseException | None, trace: TracebackType | None) -> bool:
        if not isinstance(error, Exception):
            return False
        frames = list(traceback.walk_tb(trace))
        if _in_signal_handler(frames):
            return False  # The script's own signal handler raised it while the probe was running.
        frame, line = frames[-1]
        self.note(type(error).__name__, f"{os.path.basename(frame.f_code.co_filename)}:{line}")
        return True

    def caught(self) -> None:
        """Do the same from an `except` clause. Unlike `with`, a `try` costs nothing at each step."""
        if not self.__exit__(*sys.exc_info()):
            raise

    def note(self, kind: str, where: str) -> None:
        self.faults += 1
        if self.faults <= 3:
            emit(ProbeFault(type=kind, where=where))


guard = _Guard()
