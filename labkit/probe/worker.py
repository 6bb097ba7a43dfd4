"""The side of a DataLoader that reads samples: a worker, or the rank itself if there are none."""

from __future__ import annotations

import io
import os
import stat
import sys
import time
from collections.abc import Callable
from typing import Any

from . import cuda, process
from .hooks import after_call, wrap
from .loader import MODULE, starting
from .log import emit, guard
from .survey import digest, fingerprint, parts
from .walk import Node, is_a, names_used, walk

# How many samples are fingerprinted per pass, and over how many batches state is followed.
STREAM_PRINTS, INDEXED_PRINTS, STATE_FETCHES = 128, 8, 4
_RESEEDS = {"seed", "manual_seed", "set_state", "setstate", "default_rng", "RandomState", "Random"}
_REORDERS = {"shuffle", "permutation", "randperm", "randrange", "pop"}

_passes = 0
_inherited_files: list[Any] = []


def install() -> None:
    wrap(MODULE, "_DatasetKind.create_fetcher", _create_fetcher)
    wrap("torch.utils.data._utils.fetch", "_MapDatasetFetcher.fetch", _fetch)
    wrap("torch.utils.data._utils.fetch", "_IterableDatasetFetcher.fetch", _fetch)
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_forked)
    if os.environ.get("LABKIT_SELF_REPORT"):
        after_call("torch.utils.data._utils.worker", "_worker_loop", _report_own_memory)


class _Reader:
    """Follows the first batches of one pass over the dataset."""

    def __init__(self, fetcher: Any, key: dict[str, int], in_worker: bool) -> None:
        self.key, self.in_worker = key, in_worker
        self.collate, self.batched = fetcher.collate_fn, fetcher.auto_collation
        self.roots = {"dataset": fetcher.dataset, "collate_fn": fetcher.collate_fn}
        self.stream = hasattr(fetcher, "dataset_iter")
        self.wanted = STREAM_PRINTS if self.stream else INDEXED_PRINTS
        self.fetches = 0
        self.prints: list[str | None] = []
        self.states: list[dict[str, Any]] = []
        self.nodes = _look(self.roots) if in_worker else []
        self.note_state()

    def collate_and_print(self, samples: Any) -> Any:
        with guard:
            first = samples[: self.wanted] if self.batched and type(samples) is list else [samples]
            self.prints += map(fingerprint, first[: self.wanted])
            self.wanted -= len(first[: self.wanted])
        return self.collate(samples)

    def note_state(self) -> None:
        """The state of each random generator, and the position of each inherited file."""
        if self.in_worker:
            held = {node.path: _state(node.value) for node in self.nodes}
            self.states.append({**_global_states(), **held})

    def fetched(self, index: Any, began: float, ended: bool) -> None:
        self.fetches += 1
        if self.fetches == 1 and self.in_worker:
            emit("fetched", **self.key, began=began)
        if self.in_worker and (self.fetches == 1 or cuda.seen.unreported):
            cuda.report_contexts()
        if self.fetches <= STATE_FETCHES and self.in_worker and not ended:
            self.note_state()
            if self.fetches in (1, STATE_FETCHES):
                self._report_states()
        doubled = not self.fetches & (self.fetches - 1)
        if self.prints and (doubled or ended or not self.wanted):
            first = not self.stream and self.fetches == 1
            emit("prints", **self.key, prints=self.prints, batch=digest(index) if first else None)
            self.prints = []

    def _report_states(self) -> None:
        names = {name for node in self.nodes for name in names_used(node.value)}
        trails = {path: [state.get(path) for state in self.states] for path in self.states[0]}
        moved = {path: trail for path, trail in trails.items() if len(set(trail)) > 1}
        files = [n.path for n in self.nodes if n.path in moved and _is_file(n.value)]
        if moved:
            emit(
                "states",
                **self.key,
                generators={path: trail for path, trail in moved.items() if path not in files},
                files=files,
                reseeds=bool(names & _RESEEDS),
                reorders=bool(names & _REORDERS),
                locks=any(
                    is_a(n.value, "multiprocessing.synchronize", "SemLock") for n in self.nodes
                ),
            )


def _look(roots: dict[str, Any]) -> list[Node]:
    """A worker's generators, files, locks and functions. Long containers are left untouched."""
    return [
        node
        for node in walk(roots, budget=600, peek=0)
        if _is_generator(node.value)
        or any(node.value is file for file in _inherited_files)
        or names_used(node.value)
        or is_a(node.value, "multiprocessing.synchronize", "SemLock")
    ]


def _forked() -> None:
    global _passes
    with guard:
        _passes = 0
        if starting.loader is not None:
            nodes = walk(parts(starting.loader), budget=600, peek=0)
            _inherited_files[:] = [node.value for node in nodes if _is_file(node.value)]
        starting.epoch = starting.loader = None


def _create_fetcher(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    global _passes
    fetcher = original(*args, **kwargs)
    with guard:
        reader = None
        if sys.modules["torch.utils.data"].get_worker_info() is not None:
            _passes += 1
            if emit("ready", nth=_passes - 1, **process.stamps):
                reader = _Reader(fetcher, {"nth": _passes - 1}, in_worker=True)
        elif starting.epoch is not None and starting.epoch.key["epoch"] < 2:
            reader = _Reader(fetcher, starting.epoch.key, in_worker=False)
        if reader is not None:
            fetcher._labkit_reader, fetcher.collate_fn = reader, reader.collate_and_print
    return fetcher


def _fetch(original: Callable[[Any, Any], Any], fetcher: Any, index: Any) -> Any:
    reader = getattr(fetcher, "_labkit_reader", None)
    if reader is None:
        batch = original(fetcher, index)
        if cuda.seen.unreported and _passes:  # A worker came to CUDA late in its epoch.
            cuda.report_contexts()
        return batch
    began, ended = time.time(), True
    try:
        batch = original(fetcher, index)
        ended = False
        return batch
    finally:
        with guard:
            reader.fetched(index, began, ended)
        if reader.fetches >= (STREAM_PRINTS if reader.wanted else STATE_FETCHES):
            fetcher._labkit_reader, fetcher.collate_fn = None, reader.collate


def _is_file(value: Any) -> bool:
    if not issubclass(
        type(value), (io.FileIO, io.BufferedReader, io.BufferedRandom, io.TextIOWrapper)
    ):
        return False
    try:
        return value.readable() and stat.S_ISREG(os.fstat(value.fileno()).st_mode)
    except (OSError, ValueError):
        return False


def _is_generator(value: Any) -> bool:
    return (
        (is_a(value, "random", "Random") and not is_a(value, "random", "SystemRandom"))
        or is_a(value, "numpy.random", "Generator", "RandomState")
        or (is_a(value, "torch", "Generator") and value.device.type == "cpu")
    )


def _state(value: Any) -> str | None:
    if _is_file(value):
        return str(os.lseek(value.fileno(), 0, os.SEEK_CUR))
    if not _is_generator(value):
        return None
    if is_a(value, "random", "Random"):
        return digest(hash(value.getstate()[1]))
    if is_a(value, "torch", "Generator"):
        return digest(hash(tuple(value.get_state().tolist())))
    state = value.bit_generator.state if hasattr(value, "bit_generator") else value.get_state(False)
    return digest([v.tobytes() if hasattr(v, "tobytes") else v for v in state["state"].values()])


def _global_states() -> dict[str, str | None]:
    numpy = sys.modules.get("numpy.random.mtrand")
    return {
        "the global generator of random": _state(sys.modules["random"]._inst),
        "the global generator of torch": _state(sys.modules["torch"].default_generator),
        "the global generator of numpy.random": _state(numpy._rand) if numpy else None,
    }


def _report_own_memory(*_: Any, **__: Any) -> None:
    """macOS shows a process's private memory to that process alone."""
    import psutil

    emit("own_memory", uss_mib=psutil.Process().memory_full_info().uss / 2**20)
