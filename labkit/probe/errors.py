"""Records exceptions where they are raised, so that a failure has a cause and not an exit code."""

from __future__ import annotations

import os
import re
import sys
import traceback
from collections.abc import Callable
from typing import Any

from . import cuda, deaths, events, places, survey
from .hooks import after_call, wrap
from .log import WATCHING, emit, guard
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
    "worker-gone": r"exited unexpectedly",
    "rank-killed": r"process \d+ terminated with signal \w+|Signal \d+ \(\w+\) received by PID \d+",
}
_SENTENCES = {
    "main-guard": "a process tried to start another while it was still importing the script",
    "worker-killed": "a worker {}",
    "worker-gone": "a worker {}",
}
_NO_METHOD = r"(?:cannot find context for |but got multiprocessing_context=)'(fork|forkserver)'"
_FRAME = re.compile(r'^ +File "(.+)", line (\d+), in ', re.MULTILINE)
_UNPICKLES = ("multiprocessing.spawn", "_main")
_count = 0


def install() -> None:
    after_call("sys", "excepthook", lambda _, error, __: record(error, "uncaught"))
    wrap("torch.multiprocessing.spawn", "_wrap", _run_rank)
    wrap("multiprocessing.process", "BaseProcess.run", _run_process)
    after_call("multiprocessing.queues", "Queue._on_queue_feeder_error", _lost_batch)


def record(error: BaseException, during: events.During, loader: Any = None) -> None:
    """`loader` is the one that was being pickled."""
    global _count
    with guard:
        _count += 1
        if _count > 20 or not (isinstance(error, Exception) or during == "exiting"):
            return
        cause, phrase = _recognise(error)
        frames = list(traceback.walk_tb(error.__traceback__))[::-1]
        fetching = any(frame.f_code.co_name == "rebuild_storage_fd" for frame, _ in frames)
        missing = None
        if fetching and isinstance(error, (EOFError, ConnectionError, FileNotFoundError)):
            cause = "worker-gone"  # A tensor is fetched from the worker that made it.
        elif missing := _not_importable(error, frames):
            cause, phrase = "not-importable", f"a new process cannot import {missing}"
        elif during == "starting":
            cause = "worker-gone"  # Nobody is left to read its pickle.
        from_worker = "in DataLoader worker" in str(error)
        # torch raises a worker's error anew in the rank, with the worker's traceback as its text.
        remote = _FRAME.findall(str(error))[::-1] if from_worker else []
        found = places.own([(file, int(line)) for file, line in remote]) or places.among(frames)
        where = next(iter(found), None) or places.caller()
        kind = type(error).__name__
        if WATCHING:
            text = f"{kind} at {where}" + (f": {phrase}" if phrase else "")
        else:
            lines = traceback.format_exception(type(error), error, error.__traceback__)
            text = "".join(lines)[-20_000:]
        event = events.Error(during, where, text, cause, from_worker)
        event.culprit = missing
        _add_limits(event)
        if loader is not None and (refused := survey.unpicklable(loader)):
            event.path, event.culprit, event.defined = refused
        emit(event)
        cuda.note_failure(error, only_at_start=True)


def _recognise(error: BaseException) -> tuple[events.Cause | None, str]:
    matches = {cause: re.search(pattern, str(error)) for cause, pattern in _CAUSES.items()}
    if "DataLoader worker" in str(error) and deaths.bus_error_elsewhere():
        del matches["shared-memory"]
    for cause, match in matches.items():
        if match:
            return cause, _SENTENCES.get(cause, "{}").format(match[0])
    if method := re.search(_NO_METHOD, str(error)):
        return None, f"this system has no {method[1]}. Use the start method 'spawn'"
    timeout = re.search(r"DataLoader timed out after [\d.]+ seconds", str(error))
    return None, timeout[0] if timeout else ""


def _not_importable(error: BaseException, frames: list[tuple[Any, int]]) -> str | None:
    """The name that a new process missed as it unpickled what it was sent."""
    inner = next((f for f, _ in frames if "importlib" not in f.f_code.co_filename), None)
    if inner is None or (inner.f_globals.get("__name__"), inner.f_code.co_name) != _UNPICKLES:
        return None
    name = re.search(r"(?:attribute|No module named) '([\w.]+)'", str(error))
    return name[1] if name else None


def brief(error: BaseException) -> str:
    """Its type, and what is known to be no data of the user's."""
    known = re.search(
        r"timed out after [\d.]+ seconds|[Cc]an't (pickle|get local)|cannot pickle", str(error)
    )
    lines = places.own([(file, int(line)) for file, line in _FRAME.findall(str(error))])
    phrase = _recognise(error)[1] or (known[0] if known else "")
    return (
        type(error).__name__
        + "".join(f" at {line}" for line in lines[-1:])
        + (phrase and f": {phrase}")
    )


def _add_limits(event: events.Error) -> None:
    if sys.platform == "linux":
        event.open_file_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        if os.path.isdir("/dev/shm"):
            mount = os.statvfs("/dev/shm")
            event.shared_memory_mib = mount.f_blocks * mount.f_frsize / 2**20


def _run_process(function: Callable[..., Any], *args: Any) -> Any:
    try:
        return function(*args)
    except Exception as error:
        record(error, "uncaught")
        raise
    except SystemExit as error:
        with guard:
            if (
                "torch.utils.data" in sys.modules and in_worker()
            ):  # Its rank learns only that it died.
                record(error, "exiting")
        raise


def _run_rank(original: Callable[..., Any], function: Any, *args: Any, **kwargs: Any) -> Any:
    return original(lambda *given: _run_process(function, *given), *args, **kwargs)


def _lost_batch(error: Exception, _: Any) -> None:
    record(error, "sending")
