"""The side of a DataLoader that reads samples: a worker, or the rank itself if there are none."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable
from typing import Any

from . import cuda, deaths, events, handles, inherited, process, staleness
from .fetches import Meter, queued_s
from .growth import growth
from .hooks import after_call, wrap
from .lines import sampler
from .loader import starting
from .log import clock, emit, guard
from .register import MODULE, in_worker
from .sentinel import sentinel
from .survey import fingerprint, parts
from .walk import WORKER_BUDGET, Node, is_a, names_used, walk

# How many samples are fingerprinted per pass, and over how many batches state is followed.
STREAM_SAMPLES, INDEXED_SAMPLES, STATE_FETCHES = 128, 8, 4
_RESEEDS = {"seed", "manual_seed", "set_state", "setstate", "default_rng", "RandomState", "Random"}
_REORDERS = {"shuffle", "permutation", "randperm", "randrange", "pop"}

_passes = 0
_meter: Meter | None = None  # A worker's.
_reader: _Reader | None = None  # That of a worker's current pass.
_inherited_files: list[Any] = []


def install() -> None:
    wrap(MODULE, "_DatasetKind.create_fetcher", _create_fetcher)
    wrap("torch.utils.data._utils.fetch", "_MapDatasetFetcher.fetch", _fetch)
    wrap("torch.utils.data._utils.fetch", "_IterableDatasetFetcher.fetch", _fetch)
    after_call("multiprocessing.process", "BaseProcess.run", _worker_ends)
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_forked)


class _Reader:
    """Follows the first batches of one pass over the dataset."""

    def __init__(self, fetcher: Any, key: tuple[int, int] | None = None) -> None:
        """`key` is the loader and epoch of a rank that reads for itself. A worker has none."""
        self.key, self.nth = key, _passes - 1
        self.in_worker = key is None
        self.collate, self.batched = fetcher.collate_fn, fetcher.auto_collation
        self.roots = {"dataset": fetcher.dataset, "collate_fn": fetcher.collate_fn}
        self.stream = hasattr(fetcher, "dataset_iter")
        self.wanted = STREAM_SAMPLES if self.stream else INDEXED_SAMPLES
        self.fetches = 0
        self.fingerprints: list[str | None] = []
        self.states: list[dict[str, Any]] = []
        self.reported: dict[str, list[Any]] = {}
        self.nodes = _look(self.roots) if self.in_worker or self._is_a_ranks_first() else []
        if self.in_worker:
            self.note_state()

    def _is_a_ranks_first(self) -> bool:
        """One rank alone can repeat no other's random draws."""
        group = sys.modules["torch"].distributed
        first = self.key is not None and self.key[1] == 0
        return first and group.is_available() and group.is_initialized()

    def fetching(self) -> None:
        """A rank's steps draw random numbers too, so only its first fetch is followed."""
        if not self.fetches and self._is_a_ranks_first():
            self.note_state()

    def fingerprint_and_collate(self, samples: Any) -> Any:
        with guard:
            first = samples[: self.wanted] if self.batched and type(samples) is list else [samples]
            self.fingerprints += map(fingerprint, first[: self.wanted])
            self.wanted -= len(first[: self.wanted])
        return self.collate(samples)

    def note_state(self) -> None:
        """The state of each random generator, and the position of each inherited file."""
        held = {node.path: handles.state(node.value) for node in self.nodes}
        self.states.append({**handles.global_states(), **held})

    def fetched(self, index: Any, began: float, ended: bool) -> None:
        self.fetches += 1
        if self.fetches == 1 and self.in_worker:
            emit(events.FirstFetch(self.nth, began))
        if self.in_worker and (self.fetches == 1 or cuda.seen.unreported):
            cuda.report_contexts()
        if self.states and self.fetches <= (STATE_FETCHES if self.in_worker else 1):
            self.note_state()
            if self.fetches in (1, STATE_FETCHES):
                self._report_states(self._moved(self.states))
        doubled = not self.fetches & (self.fetches - 1)
        if self.fingerprints and (doubled or ended or not self.wanted):
            first = not self.stream and self.fetches == 1
            event = events.FirstSamples(self.fingerprints, fingerprint(index) if first else None)
            if self.key is None:
                event.nth = self.nth
            else:
                event.loader, event.epoch = self.key
            emit(event)
            self.fingerprints = []

    def look_again(self) -> None:
        """At the end of a worker's pass, report what it first used after its first batches."""
        self.note_state()
        late = self._moved([self.states[0], self.states[-1]])
        if late.keys() - self.reported.keys():
            self._report_states({**late, **self.reported})

    @staticmethod
    def _moved(states: list[dict[str, Any]]) -> dict[str, list[Any]]:
        trails = {path: [state.get(path) for state in states] for path in states[0]}
        return {path: trail for path, trail in trails.items() if len(set(trail) - {None}) > 1}

    def _report_states(self, moved: dict[str, list[Any]]) -> None:
        self.reported = moved
        names = {name for node in self.nodes for name in names_used(node.value)}
        files = [n.path for n in self.nodes if n.path in moved and handles.is_file(n.value)]
        if moved:
            states = events.States(
                nth=self.nth,
                generators={path: trail for path, trail in moved.items() if path not in files},
                files=files,
                reseeds=bool(names & _RESEEDS),
                reorders=bool(names & _REORDERS),
                locks=inherited.has_a_shared_lock(self.nodes),
            )
            states.loader, states.epoch = self.key or (None, None)
            emit(states)


def _look(roots: dict[str, Any]) -> list[Node]:
    """A worker's generators, files, locks and functions. Long containers are left untouched."""
    return [
        node
        for node in walk(roots, budget=WORKER_BUDGET, peek=0)
        if handles.is_generator(node.value)
        or any(node.value is file for file in _inherited_files)
        or names_used(node.value)
        or is_a(node.value, "multiprocessing.synchronize", "SemLock")
    ]


def _forked() -> None:
    global _passes, _meter, _reader
    with guard:
        _passes, _meter, _reader = 0, None, None
        if starting.loader is not None:
            roots = parts(starting.loader)
            nodes = list(walk(roots, budget=WORKER_BUDGET, peek=0))
            _inherited_files[:] = [node.value for node in nodes if handles.is_file(node.value)]
            inherited.forked(roots, nodes)
        starting.epoch = starting.loader = None


def _create_fetcher(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    global _passes, _meter, _reader
    with guard:
        if _passes and in_worker():  # Before a stream's `__iter__`, which may change it.
            _pass_ends()
            staleness.answer(args[1], args[3], _passes)
    fetcher = original(*args, **kwargs)
    with guard:
        reader = None
        if in_worker():
            process.ready.nth, process.ready.queued_s = _passes, queued_s()
            _passes += 1
            fetcher._labkit_meter = _meter = _meter or _worker_meter()
            if emit(process.ready):
                reader = _reader = _Reader(fetcher)
        elif epoch := starting.epoch:
            fetcher._labkit_meter = epoch.followed.meter
            if epoch.followed.long_epochs < 2 and epoch.number < 8:
                reader = _Reader(fetcher, epoch.key)
        if reader is not None:
            fetcher._labkit_reader, fetcher.collate_fn = reader, reader.fingerprint_and_collate
    return fetcher


def _worker_meter() -> Meter:
    workers = sys.modules["torch.utils.data"].get_worker_info().num_workers
    sampler.crowd = max(1.0, workers / (os.cpu_count() or 1))
    return Meter(workers=workers)


def _worker_ends(_: Any) -> None:
    if _meter is not None:
        _meter.report()
        growth.report()
        _pass_ends()


def _pass_ends() -> None:
    global _reader
    if _reader is not None:
        _reader.look_again()
        _reader = None
    inherited.report_moved_descriptors()


def _fetch(original: Callable[..., Any], fetcher: Any, *args: Any, **kwargs: Any) -> Any:
    reader, meter = (
        getattr(fetcher, "_labkit_reader", None),
        getattr(fetcher, "_labkit_meter", None),
    )
    if meter is not None and meter.skip:
        meter.skip -= 1
    elif meter is not None:
        original = functools.partial(meter.timed, original)
    if meter is _meter and sentinel.slot:
        original = functools.partial(deaths.noted, sentinel.slot, original)
        with guard:
            growth.batches += 1
            if (now := clock()) > growth.due:
                dataset = sys.modules["torch.utils.data"].get_worker_info().dataset
                growth.read(now, lambda: {"dataset": dataset, "collate_fn": fetcher.collate_fn})
    if reader is None:
        batch = original(fetcher, *args, **kwargs)
        if cuda.seen.unreported and _passes:  # A worker came to CUDA late in its epoch.
            cuda.report_contexts()
        return batch
    with guard:
        reader.fetching()
    began, ended = clock(), True
    try:
        batch = original(fetcher, *args, **kwargs)
        ended = False
        return batch
    finally:
        with guard:
            reader.fetched(args[0], began, ended)
        if reader.fetches >= (STREAM_SAMPLES if reader.wanted else STATE_FETCHES):
            fetcher._labkit_reader, fetcher.collate_fn = None, reader.collate
