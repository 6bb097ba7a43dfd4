"""Follows the first batches of a pass: their samples, and the generators and files that they move."""

from __future__ import annotations

from typing import Any

from .. import events
from ..core.garbage import uncounted
from ..core.log import emit, guard
from ..core.process import in_a_group
from ..core.walk import IN_WORKER, Node, names_in, names_used, walk
from . import handles, streams
from .survey import fingerprint

# How many samples are fingerprinted per pass, and over how many batches state is followed.
STREAM_SAMPLES = 128
LABELLED_SAMPLES = 48
INDEXED_SAMPLES = 8
STATE_FETCHES = 4
_RESEEDS = {"seed", "manual_seed", "set_state", "setstate", "default_rng", "RandomState", "Random"}
_REORDERS = {"shuffle", "permutation", "randperm", "randrange", "pop"}

inherited_files: list[Any] = []  # The dataset's files that were open when this worker was forked.


class FirstBatches:
    """Follows the first batches of one pass over the dataset."""

    def __init__(self, fetcher: Any, nth: int, key: tuple[int, int] | None = None) -> None:
        """Follow a fetcher. `key` is the loader and epoch of a rank that reads for itself."""
        self.key = key
        self.nth = nth
        self.in_worker = key is None
        self.collate = fetcher.collate_fn
        self.batched = fetcher.auto_collation
        self.roots = {"dataset": fetcher.dataset, "collate_fn": fetcher.collate_fn}
        self.stream = hasattr(fetcher, "dataset_iter")
        self.wanted = STREAM_SAMPLES if self.stream else INDEXED_SAMPLES
        self.labels_wanted = LABELLED_SAMPLES
        self.fetches = 0
        self.fingerprints: list[str | None] = []
        self.labels: list[str | None] = []
        self.states: list[dict[str, Any]] = []
        self.reported: dict[str, list[Any]] = {}
        self.nodes = (
            _stateful_parts(self.roots) if self.in_worker or self._is_a_ranks_first() else []
        )
        if self.in_worker:
            self.note_state()

    def _is_a_ranks_first(self) -> bool:
        """Return whether this is the first epoch of a rank in a group. Alone, it repeats no other's draws."""
        return self.key is not None and self.key[1] == 0 and in_a_group()

    @uncounted
    def fetching(self) -> None:
        """Note the state before a rank's first fetch.

        Its steps draw numbers too, so later ones say nothing.
        """
        if not self.fetches and self._is_a_ranks_first():
            self.note_state()

    def fingerprint_and_collate(self, samples: Any) -> Any:
        with guard:
            first = samples[: self.wanted] if self.batched and type(samples) is list else [samples]
            self.fingerprints += map(fingerprint, first[: self.wanted])
            if self.stream:
                self.labels += map(streams.labels, first[: min(self.wanted, self.labels_wanted)])
                self.labels_wanted = max(0, self.labels_wanted - len(first))
            self.wanted -= len(first[: self.wanted])
        return self.collate(samples)

    def note_state(self) -> None:
        """Note the state of each random generator, and the position of each inherited file."""
        held = {node.path: handles.state(node.value) for node in self.nodes}
        self.states.append({**handles.global_states(), **held})

    @uncounted
    def fetched(self, fetcher: Any, index: Any, began: float, ended: bool) -> None:
        """Count a fetch, and report the states and fingerprints that are due."""
        self.fetches += 1
        if self.fetches == 1 and self.in_worker:
            emit(events.FirstFetch(self.nth, began))
        if self.states and self.fetches <= (STATE_FETCHES if self.in_worker else 1):
            self.note_state()
            if self.fetches in (1, STATE_FETCHES):
                self._report_states(self._moved(self.states))
        doubled = self.fetches in (1, 2, 4, 8, 16, 32, 64, 128)
        if self.fingerprints and (doubled or ended or not self.wanted):
            first = not self.stream and self.fetches == 1
            event = events.FirstSamples(self.fingerprints, fingerprint(index) if first else None)
            if self.key is None:
                event.nth = self.nth
            else:
                event.loader, event.epoch = self.key
            event.labels = self.labels or None
            if self.stream and self.fetches == 1:
                event.unsplit = streams.unsplit(fetcher)
                event.knows_its_worker = streams.knows_its_worker
            emit(event)
            self.fingerprints = []
            self.labels = []

    def has_seen_enough(self) -> bool:
        return self.fetches >= (STREAM_SAMPLES if self.wanted else STATE_FETCHES)

    @uncounted
    def pass_ends(self) -> None:
        """Report, at the end of a worker's pass, what it first used after its first batches."""
        self.note_state()
        late = self._moved([self.states[0], self.states[-1]])
        if late.keys() - self.reported.keys():
            self._report_states({**late, **self.reported})

    @staticmethod
    def _moved(states: list[dict[str, Any]]) -> dict[str, list[Any]]:
        trails = {path: [state.get(path) for state in states] for path in states[0]}
        return {path: trail for path, trail in trails.items() if len(set(trail) - {None}) > 1}

    def _report_states(self, moved: dict[str, list[Any]]) -> None:
        """Report the generators and files that have moved, and what the dataset's code does with such."""
        self.reported = moved
        names = names_in(self.nodes)
        files = [n.path for n in self.nodes if n.path in moved and handles.is_file(n.value)]
        if moved:
            states = events.States(
                nth=self.nth,
                generators={path: trail for path, trail in moved.items() if path not in files},
                files=files,
                reseeds=bool(names & _RESEEDS),
                reorders=bool(names & _REORDERS),
                locks=handles.has_a_shared_lock(self.nodes),
            )
            states.loader, states.epoch = self.key or (None, None)
            emit(states)


def _stateful_parts(roots: dict[str, Any]) -> list[Node]:
    """Return a worker's generators, files, locks and functions. Long containers are left untouched."""
    return [
        node
        for node in walk(roots, IN_WORKER)
        if handles.is_generator(node.value)
        or any(node.value is file for file in inherited_files)
        or names_used(node.value)
        or handles.has_a_shared_lock([node])
    ]
