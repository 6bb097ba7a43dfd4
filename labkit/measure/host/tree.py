"""Finds and ends the processes of a job, any of which may vanish at any moment."""

import contextlib
import signal
import time
from collections.abc import Callable, Iterable

import psutil

from labkit.measure.host import shared_memory

GONE = (psutil.Error, OSError)  # On Windows, a process that is ending can give a plain OSError.


def alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except GONE:
        return False


def pid_alive(pid: int) -> bool:
    try:
        return alive(psutil.Process(pid))
    except GONE:
        return False


def descendants(root: psutil.Process) -> list[psutil.Process]:
    try:
        return root.children(recursive=True)
    except GONE:
        return []


def kind_of(process: psutil.Process) -> str:
    """Return what its command line says a process is: "forkserver", "helper" or "" for neither."""
    with contextlib.suppress(*GONE):
        command = " ".join(process.cmdline())
        if "multiprocessing.resource_tracker" in command or "torch_shm_manager" in command:
            return "helper"
        if "multiprocessing.forkserver" in command:
            return "forkserver"
    return ""


def serves_others(process: psutil.Process) -> bool:
    """Return whether it is a helper or a forkserver, which ends once those that it serves have."""
    kind = kind_of(process)
    with contextlib.suppress(*GONE):
        if kind == "forkserver":  # Its children have the same command line.
            return kind_of(psutil.Process(process.ppid())) != "forkserver"
    return kind == "helper"


def asks_to_stop(number: int) -> bool:
    return any(number == getattr(signal, name, None) for name in ("SIGINT", "SIGTERM", "SIGHUP"))


def passed_signals() -> list[signal.Signals]:
    """Return the signals that are meant for a watched script, less those that the caller ignores."""
    names = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2")
    known = [getattr(signal, name) for name in names if hasattr(signal, name)]
    return [number for number in known if signal.getsignal(number) != signal.SIG_IGN]


def kill_all(find: Callable[[], Iterable[psutil.Process]]) -> None:
    """Kill what `find` lists until it lists nothing alive, and remove the shared memory of those.

    Helpers get six seconds more: once the others are gone, they remove the run's semaphores and
    shared memory and exit by themselves.
    """
    began = time.time()
    segments: set[shared_memory.Segment] = set()
    while (left := list(filter(alive, find()))) and time.time() < began + 8:
        late = time.time() > began + 6
        doomed = {process.pid: process for process in left if late or kind_of(process) != "helper"}
        for process in doomed.values():
            with contextlib.suppress(*GONE):
                process.suspend()  # So that it makes no segment between this check and its end.
        segments |= shared_memory.made_by(doomed.__contains__)
        for process in doomed.values():
            with contextlib.suppress(*GONE):
                process.kill()  # psutil refuses if the pid now belongs to another process.
        time.sleep(0.005)
    shared_memory.remove(segments)
