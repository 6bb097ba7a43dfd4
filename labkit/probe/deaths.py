"""How a worker died. It keeps its present batch in a file, and its rank reads that afterwards."""

from __future__ import annotations

import contextlib
import faulthandler
import os
import re
import signal
import sys
import threading
from array import array
from collections.abc import Callable
from typing import Any

from . import events, stacks
from .hooks import after_call, wrap
from .log import SCRATCH, emit, guard
from .sentinel import ANSWER, DUMP, own_file, sentinel

BATCH = "batch-"  # 64-bit numbers: whether it is reading, the batch's size, then its indices.
MOST_INDICES = 256
_HANDLING = "torch.utils.data._utils.signal_handling"
_SHARING = re.compile(r"torch.(storage\.py|multiprocessing|utils.data._utils.collate)")

_batch: tuple[int, int] | None = None  # The descriptor and inode of a worker's file.
_dead: dict[int, events.WorkerDied] = {}


def install() -> None:
    after_call(_HANDLING, "_set_worker_signal_handlers", _worker_begins)
    wrap(_HANDLING, "_error_if_any_worker_fails", _ask_the_system)
    after_call("multiprocessing.process", "BaseProcess.run", _worker_ends)


def _worker_begins() -> None:
    """faulthandler writes the stack of a crash, and then calls the handler that torch has just set."""
    global _batch
    if threading.current_thread() is not threading.main_thread():
        return  # A loader may use threads for workers.
    sentinel.in_worker = True
    sentinel.start()
    with contextlib.suppress(OSError):
        descriptor = os.open(own_file(BATCH), os.O_RDWR | os.O_CREAT | getattr(os, "O_BINARY", 0))
        _batch = descriptor, os.fstat(descriptor).st_ino
    if sentinel.dump is not None and not faulthandler.is_enabled():  # Else it is the script's.
        faulthandler.enable(sentinel.dump, all_threads=False)


def _worker_ends(_: Any) -> None:
    for kind in (BATCH, DUMP, ANSWER) if sentinel.in_worker else ():
        with contextlib.suppress(OSError):
            os.unlink(own_file(kind))


def noted(fetch: Callable[..., Any], fetcher: Any, *args: Any, **kwargs: Any) -> Any:
    """A worker's fetch."""
    with guard:
        indices = args[0] if type(args[0]) in (list, tuple) else args[:1]
        try:
            _write(array("q", [1, len(indices), *indices[:MOST_INDICES]]))
        except (TypeError, OverflowError):  # A stream has no indices.
            _write(array("q", [1, 0]))
    try:
        return fetch(fetcher, *args, **kwargs)
    finally:
        with guard:
            _write(bytes(8))


def _write(content: Any) -> None:
    """The script may have closed the descriptor, and have reused its number."""
    try:
        if _batch is not None and os.fstat(_batch[0]).st_ino == _batch[1]:
            os.lseek(_batch[0], 0, os.SEEK_SET)
            os.write(_batch[0], content)
    except OSError as error:
        if error.errno is None:  # The script's own signal handler raised it.
            raise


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
    event.batch = batch_in(_file(BATCH, pid))
    with contextlib.suppress(OSError), open(_file(DUMP, pid), errors="replace") as dump:
        event.frames = stacks.of_dump(
            "".join(re.split("Fatal Python|Windows fatal", dump.read())[1:])
        )
    emit(event)


def batch_in(file: str | os.PathLike[str]) -> events.Batch | None:
    with contextlib.suppress(OSError, ValueError), open(file, "rb") as opened:
        reading, size, *indices = array("q", opened.read())
        return events.Batch(reading=bool(reading), size=size, samples=indices[:size])
    return None


def _file(kind: str, pid: int) -> str:
    return os.path.join(SCRATCH, f"{kind}{pid}")


def bus_error_elsewhere() -> bool:
    """torch blames shared memory for every bus error. A mapped file that was cut gives one too."""
    crashes = [event.frames for event in _dead.values() if event.signal == "SIGBUS"]
    return bool(crashes) and all(frames and not _SHARING.match(frames[0][0]) for frames in crashes)
