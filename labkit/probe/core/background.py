"""A thread of the probe's, which the script does not see and which is gone at a fork."""

from __future__ import annotations

import _thread
import signal
from collections.abc import Callable

from .log import guard

# The ids of all such threads, so that their CPU time is not blamed on a library.
native_ids: set[int] = set()


class Background:
    """A subclass defines `_run`, which pauses with `_wait` and returns when that gives False.

    Two locks hold the state. `_running` is held from `start` until `_run` has returned; after a
    fault it stays held, so that no thread starts again. `_keep_going` is held until `stop`.
    """

    def __init__(self) -> None:
        self._running = _thread.allocate_lock()
        self._keep_going = _thread.allocate_lock()

    def start(self) -> None:
        """Start the thread, unless it is running."""
        if self._running.acquire(False):
            self._keep_going.acquire(False)
            start_thread(self._begin)

    def is_running(self) -> bool:
        return self._running.locked()

    def stop(self) -> None:
        """End the thread, as before a fork, which is safest without threads."""
        if self._running.locked() and self._keep_going.locked():
            self._keep_going.release()
            if self._running.acquire(timeout=0.1):
                self._running.release()

    def _wait(self, seconds: float) -> bool:
        """Sleep, and return whether the thread should go on."""
        return not self._keep_going.acquire(timeout=seconds)

    def _begin(self) -> None:
        native_ids.add(_thread.get_native_id())
        with guard:
            self._run()
            self._running.release()

    def _run(self) -> None:
        """Do the thread's work."""


def start_thread(work: Callable[[], None]) -> None:
    """Start a thread that `threading` does not list, and that never takes a signal of the script's."""
    if not hasattr(signal, "pthread_sigmask"):
        _thread.start_new_thread(work, ())
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [])
    try:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        _thread.start_new_thread(work, ())
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
