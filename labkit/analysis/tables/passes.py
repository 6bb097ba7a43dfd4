"""A process's passes over a loader: which are epochs, and which reading of memory stands for them."""

from bisect import bisect_right
from collections import defaultdict
from dataclasses import dataclass

from labkit.analysis.tables.rows import Role
from labkit.probe import events
from labkit.records.run import Sample


@dataclass
class Who:
    """Here a pid is unique to its node, as in the events. In a table's row it is the plain one."""

    pid: int
    parent: int | None = None
    role: Role = "helper"
    rank: int | None = None
    worker: int | None = None
    loader: int | None = None
    epoch: int | None = None
    started_in: tuple[int, int, int] | None = None
    """A worker's rank by pid, with that process's own numbers for the loader and the pass."""


@dataclass
class Pass:
    """One process's `iter(loader)`, and all that it read from it."""

    pid: int
    loader: int
    iter: events.IterReturned
    persistent: bool
    number: int | None = None
    """Its epoch. A mere look at a batch has none."""
    state: events.EpochState | None = None
    progress: events.Progress | None = None
    """The latest counts: the state's, or later ones if the epoch never ended."""
    shutdown_s: float | None = None

    @property
    def batches(self) -> int:
        return self.progress.batches if self.progress else 0

    @property
    def complete(self) -> bool:
        return bool(self.state and self.state.complete)


def number_epochs(passes: list[Pass], finished: bool) -> None:
    """Count one process's passes over one loader, less its looks. Only some ranks may take those.

    Where a loader gave nothing longer, they are all that there is to show, and they count.
    """
    longer = any(one.complete or one.batches > events.PEEK_BATCHES for one in passes)
    count = 0
    for one in passes:
        short = not one.complete and one.batches <= events.PEEK_BATCHES
        cut_off = one is passes[-1] and not finished
        if cut_off or not (longer and short):
            one.number, count = count, count + 1


def at_work(samples: list[Sample], passes: list[Pass], ready: dict[int, float]) -> Sample | None:
    """Of one node's samples, the latest that has every rank in an epoch with all its workers.

    New workers have not grown yet, so theirs counts only from half the age that earlier ones reached.
    """
    by_rank = defaultdict(list)
    for one in sorted(passes, key=lambda one: one.iter.t):
        by_rank[one.pid].append(one)
    ages = []
    for sample in samples if by_rank else ():
        t, held = sample["t"], "hold" in sample
        spots = [(own, bisect_right(own, t, key=lambda p: p.iter.t)) for own in by_rank.values()]
        now = [own[spot - 1] for own, spot in spots if spot]
        pids = [pid for one in now for pid in (one.pid, *one.iter.workers)]
        if len(now) < len(by_rank) or any(str(pid) not in sample["processes"] for pid in pids):
            continue
        born = [ready.get(pid, t) for one in now for pid in one.iter.workers]
        if held or (all(when < t for when in born) and all(_reads(one, t) for one in now)):
            whole = held and all(one.complete for one in now)
            ages.append((sample, t - max(born, default=0), whole))
    oldest = max((age for _, age, _ in ages), default=0)
    return next((sample for sample, age, whole in ages[::-1] if whole or age >= oldest / 2), None)


def _reads(one: Pass, t: float) -> bool:
    return not (one.state and one.state.ended and one.state.t < t)
