"""Records exceptions where they are raised, so that a failure has a cause and not an exit code."""

from __future__ import annotations

import os
import re
import sys
import traceback
from collections.abc import Callable
from typing import Any

from .. import events
from ..core import callbacks, own_job, places
from ..core.hooks import after_call, wrap
from ..core.log import WATCHING, emit, guard
from . import survey
from .register import in_worker

if sys.platform == "linux":
    import resource

# A message may quote the user's data, so of a watched script's only these phrases are kept.
_CAUSES: dict[events.Cause, str] = {
    "main-guard": r"finished its bootstrapping phase",
    "open-files": r"Too many open files|received 0 items of ancdata",
    "shared-memory": r"[Bb]us error|unable to allocate shared memory|unable to \w+ .*file </torch_|"
    r"Couldn't open shared file mapping",
    "disk": r"No space left on device|Disk quota exceeded",
    "cuda-fork": r"Cannot re-initialize CUDA in forked subprocess",
    "peer": r"Connection (closed|reset) by peer|Timed out waiting|Broken pipe|pickle data was truncated",
    "worker-killed": r"is killed by signal: [\w ]+",
    "no-shard": r"fewer shards than workers",
    "worker-gone": r"exited unexpectedly",
    # torchrun lists the ranks that it ended itself before the "Root Cause".
    "rank-killed": r"process \d+ terminated with signal \w+|"
    r"Signal \d+ \(\w+\) received by PID \d+(?![\s\S]*Root Cause)",
}
_SENTENCES = {
    "main-guard": "a process tried to start another while it was still importing the script",
    "worker-killed": "a worker {}",
    "worker-gone": "a worker {}",
}
_NO_METHOD = r"(?:cannot find context for |but got multiprocessing_context=)'(fork|forkserver)'"
_FRAME = re.compile(r'^ +File "(.+)", line (\d+), in ', re.MULTILINE)
_UNPICKLES = ("multiprocessing.spawn", "_main")
_SERVES = ("multiprocessing.resource_sharer", "_serve")
_count = 0
# For each worker that died of a bus error, whether it was using shared memory. torch blames that
# for every bus error, but a mapped file that was cut short gives one too.
bus_errors_in_shared_memory: list[bool] = []


def install() -> None:
    after_call("sys", "excepthook", lambda _, error, __: record(error, "uncaught"))
    wrap("torch.multiprocessing.spawn", "_wrap", _run_rank)
    wrap("multiprocessing.process", "BaseProcess.run", _run_process)
    after_call("multiprocessing.queues", "Queue._on_queue_feeder_error", _lost_batch)


def record(error: BaseException, during: events.During, loader: Any = None) -> None:
    """Report an error, with its likely cause and the user's line. `loader` was being pickled."""
    global _count
    with guard:
        _count += 1
        if _count > 20 or not (isinstance(error, Exception) or during == "exiting"):
            return
        cause, phrase = _recognise(error)
        stack = places.of_error(error)
        serving = any((place.module, place.function) == _SERVES for place in stack)
        if serving and cause in (None, "peer"):
            return  # The thread that hands a worker's tensors over fails if the rank dies meanwhile.
        fetching = any(place.function == "rebuild_storage_fd" for place in stack)
        missing = None
        if fetching and isinstance(error, (EOFError, ConnectionError, FileNotFoundError)):
            cause = "worker-gone"  # A tensor is fetched from the worker that made it.
        elif missing := _not_importable(error, stack):
            cause = "not-importable"
            phrase = f"a new process cannot import {missing}"
        elif during == "starting":
            cause = "worker-gone"  # Nobody is left to read its pickle.
        from_worker = "in DataLoader worker" in str(error)
        in_workers = _lines_in_message(error) if from_worker else []
        lines = in_workers or places.best_lines(stack) or places.callers()
        where = lines[0] if lines else None
        kind = type(error).__name__
        if WATCHING:
            text = f"{kind} at {where}" if where else kind
            text += f": {phrase}" if phrase else ""
        else:
            whole = traceback.format_exception(type(error), error, error.__traceback__)
            text = "".join(whole)[-20_000:]
        event = events.Error(during, where, text, cause, from_worker)
        event.culprit = missing
        _add_limits(event)
        if loader is not None and (refused := survey.unpicklable(loader)):
            event.path, event.culprit, event.defined = refused
        emit(event)
        callbacks.error_recorded(error)


def _recognise(error: BaseException) -> tuple[events.Cause | None, str]:
    """Return an error's cause, and a phrase for it that quotes none of the user's data."""
    matches = {cause: re.search(pattern, str(error)) for cause, pattern in _CAUSES.items()}
    elsewhere = bus_errors_in_shared_memory and not any(bus_errors_in_shared_memory)
    if "DataLoader worker" in str(error) and elsewhere:
        del matches["shared-memory"]
    for cause, match in matches.items():
        if match:
            return cause, _SENTENCES.get(cause, "{}").format(match[0])
    if method := re.search(_NO_METHOD, str(error)):
        return None, f"this system has no {method[1]}. Use the start method 'spawn'"
    timeout = re.search(r"DataLoader timed out after [\d.]+ seconds", str(error))
    return None, timeout[0] if timeout else ""


def _lines_in_message(error: BaseException) -> list[str]:
    """Return the user's lines in a worker's traceback, innermost first.

    torch raises a worker's error anew in the rank, with that traceback as its message.
    """
    stack = [events.Place(file, int(line)) for file, line in _FRAME.findall(str(error))]
    return places.users_lines(stack[::-1])


def _not_importable(error: BaseException, stack: list[events.Place]) -> str | None:
    """Return the name that a new process missed as it unpickled what it was sent."""
    inner = next((place for place in stack if "importlib" not in place.file), None)
    if inner is None or (inner.module, inner.function) != _UNPICKLES:
        return None
    name = re.search(r"(?:attribute|No module named) '([\w.]+)'", str(error))
    return name[1] if name else None


def brief(error: BaseException) -> str:
    """Return an error's type and place, and of its message what is known to be no data of the user's."""
    text = type(error).__name__
    if lines := _lines_in_message(error):
        text += f" at {lines[0]}"
    known = re.search(
        r"timed out after [\d.]+ seconds|[Cc]an't (pickle|get local)|cannot pickle", str(error)
    )
    phrase = _recognise(error)[1] or (known[0] if known else "")
    return f"{text}: {phrase}" if phrase else text


def _add_limits(event: events.Error) -> None:
    if sys.platform == "linux":
        event.open_file_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        if os.path.isdir("/dev/shm"):
            mount = os.statvfs("/dev/shm")
            event.shared_memory_mib = mount.f_blocks * mount.f_frsize / 2**20


def _run_process(function: Callable[..., Any], *args: Any) -> Any:
    """Run a process's function, and report an error or an exit that ends it."""
    try:
        return function(*args)
    except Exception as error:
        record(error, "uncaught")
        raise
    except SystemExit as error:
        with guard:
            if "torch.utils.data" in sys.modules and in_worker():
                record(error, "exiting")  # Its rank learns only that it died.
        refuse_exit(error)
        raise


def refuse_exit(stop: SystemExit) -> None:
    """Raise an error if a dataset ends an experiment's rank, which would look like a finished run."""
    by_dataset = False
    with guard:
        if not WATCHING and "torch.utils.data" in sys.modules and not in_worker():
            lines = places.users_lines(places.of_error(stop))
            by_dataset = not all(map(own_job.is_in_script, lines))
    if by_dataset:
        error = RuntimeError(f"The dataset's code called sys.exit({stop.code!r}).")
        record(error.with_traceback(stop.__traceback__), "uncaught")
        raise error from None


def _run_rank(original: Callable[..., Any], function: Any, *args: Any, **kwargs: Any) -> Any:
    return original(lambda *given: _run_process(function, *given), *args, **kwargs)


def _lost_batch(error: Exception, _: Any) -> None:
    record(error, "sending")
