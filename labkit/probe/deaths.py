"""How a worker died. Its rank reads the batch that it had begun, and the stack of a crash."""

from __future__ import annotations

import contextlib
import faulthandler
import os
import re
import signal
import sys
import threading
from collections.abc import Callable
from typing import Any

from . import events, progress, stacks
from .hooks import after_call, wrap
from .log import emit, guard
from .sentinel import ANSWER, DUMP, file_of, sentinel

_HANDLING = "torch.utils.data._utils.signal_handling"
_SHARING = re.compile(r"torch.(storage\.py|multiprocessing|utils.data._utils.collate)")

_dead: dict[int, events.WorkerDied] = {}


def install() -> None:
    after_call(_HANDLING, "_set_worker_signal_handlers", _worker_begins)
    wrap(_HANDLING, "_error_if_any_worker_fails", _ask_the_system)
    after_call("multiprocessing.process", "BaseProcess.run", _worker_ends)


def _worker_begins() -> None:
    """faulthandler writes the stack of a crash, and then calls the handler that torch has just set."""
    if threading.current_thread() is not threading.main_thread():
        return  # A loader may use threads for workers.
    sentinel.slot = progress.Slot(sys.modules["multiprocessing"].parent_process().pid)
    sentinel.start()
    if sentinel.dump is not None and not faulthandler.is_enabled():  # Else it is the script's.
        faulthandler.enable(sentinel.dump, all_threads=False)


def _worker_ends(_: Any) -> None:
    if sentinel.slot is None:
        return
    sentinel.slot.finish()
    for kind in (DUMP, ANSWER):
        with contextlib.suppress(OSError):
            os.unlink(file_of(kind))


def noted(slot: progress.Slot, fetch: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """A worker's fetch."""
    with guard:
        slot.begin(args[1])
    try:
        return fetch(*args, **kwargs)
    finally:
        slot.end()


def _ask_the_system(original: Callable[[], None]) -> None:
    """torch's handler of SIGCHLD raises wherever the rank happens to be."""
    try:
        original()
    except RuntimeError as error:
        with guard:
            told = re.search(
                r"pid (\d+)\) (?:is killed by signal: (.+?)\.|.*code (\d+))", str(error)
            )
            if told:
                number = next((n for n in signal.Signals if signal.strsignal(n) == told[2]), 0)
                died(int(told[1]), int(told[3] or -number))
        raise


def ask_the_forkserver(workers: list[Any]) -> None:
    """No SIGCHLD tells of its children, and their sockets close a moment before it knows."""
    served = [w for w in workers if getattr(getattr(w, "_popen", 0), "method", 0) == "forkserver"]
    if served:
        sys.modules["multiprocessing.connection"].wait([w.sentinel for w in served], 0.5)
    for worker in served:
        died(worker.pid, worker.exitcode)


def died(pid: int, exit_code: int | None) -> None:
    """In the rank. A negative code is a signal."""
    if pid in _dead or not exit_code:
        return
    event = _dead[pid] = events.WorkerDied(pid, exit_code)
    if -exit_code in list(signal.Signals):
        event.signal = signal.Signals(-exit_code).name
    slot = progress.table()[progress.slot_of(pid)]
    event.batch, event.finished = progress.batch_in(slot, pid), progress.has_finished(slot, pid)
    with contextlib.suppress(OSError), open(file_of(DUMP, pid), errors="replace") as dump:
        event.frames = stacks.of_dump(
            "".join(re.split("Fatal Python|Windows fatal", dump.read())[1:])
        )
    emit(event)


def bus_error_elsewhere() -> bool:
    """torch blames shared memory for every bus error. A mapped file that was cut gives one too."""
    crashes = [event.frames for event in _dead.values() if event.signal == "SIGBUS"]
    return bool(crashes) and all(frames and not _SHARING.search(frames[0][0]) for frames in crashes)
