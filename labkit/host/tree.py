"""Questions about processes that may vanish at any moment."""

import contextlib
import signal

import psutil


def alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def pid_alive(pid: int) -> bool:
    try:
        return alive(psutil.Process(pid))
    except psutil.Error:
        return False


def descendants(root: psutil.Process) -> list[psutil.Process]:
    try:
        return root.children(recursive=True)
    except psutil.Error:
        return []


def kind_of(process: psutil.Process) -> str:
    """What its command line says a process is: "forkserver", "helper" or "" for neither."""
    with contextlib.suppress(psutil.Error):
        command = " ".join(process.cmdline())
        if "multiprocessing.resource_tracker" in command or "torch_shm_manager" in command:
            return "helper"
        if "multiprocessing.forkserver" in command:
            return "forkserver"
    return ""


def passed_signals() -> list[signal.Signals]:
    """The signals that are meant for a watched script, less those that the caller ignores."""
    names = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2")
    known = [getattr(signal, name) for name in names if hasattr(signal, name)]
    return [number for number in known if signal.getsignal(number) != signal.SIG_IGN]
