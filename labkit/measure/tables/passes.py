"""A process's passes over a loader: which are epochs, and which reading of memory stands for them."""

from bisect import bisect_right
from collections import defaultdict
from dataclasses import dataclass

from labkit.measure.records.run import Sample
from labkit.measure.tables.rows import Role
from labkit.probe import events


@dataclass
class Who:
    """A process and its role. Its pid includes its node, as in the events; in a table it does not."""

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
    """Its epoch. A mere peek at a batch has none."""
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
    """Count one process's passes over one loader, less its peeks. Only some ranks may take those.

    Where a loader gave nothing longer, they are all that there is to show, and they count.
    """
    longer = any(pass_.complete or pass_.batches > events.PEEK_BATCHES for pass_ in passes)
    count = 0
    for pass_ in passes:
        short = not pass_.complete and pass_.batches <= events.PEEK_BATCHES
        cut_off = pass_ is passes[-1] and not finished
        if cut_off or not (longer and short):
            pass_.number = count
            count += 1


def at_work(samples: list[Sample], passes: list[Pass], ready: dict[int, float]) -> Sample | None:
    """Return the latest of one node's samples that has every rank in an epoch with all its workers.

    `ready` says when each worker was ready. New workers have not grown yet, so a sample from within
    an epoch counts only if they are at least half as old as those in any other.
    """
    if not passes:
        return None
    by_rank = defaultdict(list)
    for pass_ in sorted(passes, key=lambda pass_: pass_.iter.t):
        by_rank[pass_.pid].append(pass_)
    candidates = []
    for sample in samples:
        t = sample["t"]
        current = list(filter(None, (_pass_at(t, of_rank) for of_rank in by_rank.values())))
        workers = [pid for pass_ in current for pid in pass_.iter.workers]
        all_present = all(str(pid) in sample["processes"] for pid in (*by_rank, *workers))
        if len(current) < len(by_rank) or not all_present:
            continue
        age_s = t - max((ready.get(pid, t) for pid in workers), default=0)
        ended = any(pass_.state and pass_.state.ended and pass_.state.t < t for pass_ in current)
        held = "hold" in sample
        if held or (age_s > 0 and not ended):
            complete = held and all(pass_.complete for pass_ in current)
            candidates.append((sample, age_s, complete))
    oldest_s = max((age_s for _, age_s, _ in candidates), default=0)
    for sample, age_s, complete in reversed(candidates):
        if complete or age_s >= oldest_s / 2:
            return sample
    return None


def _pass_at(t: float, passes: list[Pass]) -> Pass | None:
    """Return the last of a rank's passes, which are in order, that had begun by a certain time."""
    begun = bisect_right(passes, t, key=lambda pass_: pass_.iter.t)
    return passes[begun - 1] if begun else None
