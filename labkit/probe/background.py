"""A thread of the probe's, which the script does not see and which is gone at a fork."""

from __future__ import annotations

import _thread
import signal
from collections.abc import Callable

# The ids of all such threads, so that their CPU time is not blamed on a library.
native_ids: set[int] = set()


class Background:
    """`_run` waits on `stay`, and returns when it gets it. It releases `running` as it ends."""

    def __init__(self) -> None:
        self.running, self.stay = _thread.allocate_lock(), _thread.allocate_lock()

    def start(self) -> None:
        """`threading` would show the thread to the script."""
        if self.running.acquire(False):
            self.stay.acquire(False)
            start_thread(self._begin)

    def stop(self) -> None:
        """Before a fork, which is safest without threads."""
        if self.running.locked() and self.stay.locked():
            self.stay.release()
            if self.running.acquire(timeout=0.1):
                self.running.release()

    def _begin(self) -> None:
        native_ids.add(_thread.get_native_id())
        self._run()

    def _run(self) -> None:
        """The thread's work."""


def start_thread(work: Callable[[], None]) -> None:
    """Start a thread with every signal blocked, so that it never takes one of the script's."""
    if not hasattr(signal, "pthread_sigmask"):
        _thread.start_new_thread(work, ())
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [])
    try:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        _thread.start_new_thread(work, ())
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
