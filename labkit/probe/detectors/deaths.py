"""How a worker died. Its rank reads the batch that it had begun, and the stack of a crash."""

from __future__ import annotations

import contextlib
import faulthandler
import re
import signal
import sys
from collections.abc import Callable
from typing import Any

from .. import channels, events
from ..core import callbacks, progress, stacks
from ..core.hooks import wrap
from ..core.log import emit, guard, scratch_file
from ..core.responder import responder
from ..loader import errors

_SHARING = re.compile(r"torch.(storage\.py|multiprocessing|utils.data._utils.collate)")
_dead: set[int] = set()


def install() -> None:
    wrap("torch.utils.data._utils.signal_handling", "_error_if_any_worker_fails", _ask_the_system)
    callbacks.worker_begins.subscribe(_dump_crashes)
    callbacks.batch_failed.subscribe(_ask_the_forkserver)
    callbacks.worker_exited.subscribe(_report)


def _dump_crashes() -> None:
    """Have faulthandler write the stack of a crash. It then calls the handler that torch has set."""
    # If it is enabled already, it is the script's.
    if responder.crash_dump is not None and not faulthandler.is_enabled():
        faulthandler.enable(responder.crash_dump, all_threads=False)


def _ask_the_system(original: Callable[[], None]) -> None:
    """Report the death that torch's handler of SIGCHLD raises an error for."""
    try:
        original()
    except RuntimeError as error:
        with guard:
            told = re.search(
                r"pid (\d+)\) (?:is killed by signal: (.+?)\.|.*code (\d+))", str(error)
            )
            if told:
                number = next((n for n in signal.Signals if signal.strsignal(n) == told[2]), 0)
                _report(int(told[1]), int(told[3] or -number))
        raise


def _ask_the_forkserver(iterator: Any, error: Exception) -> None:
    """Report the deaths of a forkserver's workers, of which no SIGCHLD tells the rank."""
    if not isinstance(error, (EOFError, OSError)) or "DataLoader worker" in str(error):
        return
    workers = getattr(iterator, "_workers", [])
    served = [w for w in workers if getattr(getattr(w, "_popen", 0), "method", 0) == "forkserver"]
    if served:  # Their sockets close a moment before the server knows.
        sys.modules["multiprocessing.connection"].wait([w.sentinel for w in served], 0.5)
    for worker in served:
        _report(worker.pid, worker.exitcode)


def _report(pid: int, exit_code: int | None) -> None:
    """Report a worker that did not exit with 0, once. A negative code is a signal."""
    if pid in _dead or not exit_code:
        return
    _dead.add(pid)
    event = events.WorkerDied(
        pid, exit_code, batch=progress.batch_of(pid), finished=progress.has_finished(pid)
    )
    if -exit_code in list(signal.Signals):
        event.signal = signal.Signals(-exit_code).name
    path = scratch_file(channels.CRASH_DUMP, pid)
    with contextlib.suppress(OSError), open(path, errors="replace") as dump:
        _, *crashes = re.split("Fatal Python|Windows fatal", dump.read())
        event.frames = stacks.of_dump("".join(crashes))
    if event.signal == "SIGBUS":
        may_be_sharing = not event.frames or bool(_SHARING.search(event.frames[0].place))
        errors.bus_errors_in_shared_memory.append(may_be_sharing)
    emit(event)
