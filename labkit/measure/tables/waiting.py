"""How long ranks waited for batches, and what reading those batches took."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from labkit.measure.tables.passes import Pass
from labkit.measure.tables.trace import Trace
from labkit.probe import events


class Pace(NamedTuple):
    """One rank's time from each epoch's first batch to its end."""

    seconds: float
    wait_s: float
    batches: int
    has_graph: bool

    @property
    def wait_share(self) -> float:
        return min(1.0, self.wait_s / self.seconds)

    @property
    def step_s(self) -> float:
        """What the script does with one batch."""
        return max(1e-6, self.seconds - self.wait_s) / self.batches

    @property
    def only_reads(self) -> bool:
        """Freeing a large batch alone can take a few milliseconds."""
        return not self.has_graph and self.step_s < (0.005 if self.wait_share > 0.98 else 0.001)


class Effort(NamedTuple):
    """What reading took, over all the processes that did it."""

    batches: int
    seconds: float
    cpu_s: float
    queued_s: float | None
    usual_s: float
    """The median batch's."""
    slow_batches: int
    """Those that took several times as long."""
    slow_s: float

    @property
    def blocked_share(self) -> float:
        """Neither computing nor waiting for a core: that is storage, the network or a lock."""
        return max(0.0, 1 - self.cpu_s / self.seconds - self.queued_share)

    @property
    def queued_share(self) -> float:
        """The share of reading that was spent waiting for a core."""
        return min(1, (self.queued_s or 0) / self.seconds)

    @property
    def alone_s(self) -> float:
        """One batch, with a core to itself."""
        unqueued_s = self.seconds - (self.queued_s or 0)
        return max(unqueued_s, min(self.cpu_s, self.seconds)) / self.batches

    @property
    def has_rare_slow(self) -> bool:
        """Batches that are slow only for want of a core do not count."""
        spare_s = self.slow_s - (self.queued_s or 0)
        return spare_s > 0.4 * self.seconds and 1 < self.slow_batches < self.batches / 3


def pace(trace: Trace, epochs: Iterable[Pass]) -> Pace | None:
    """Return the pace of the rank that waited for the largest share of its time."""
    by_rank: dict[int, Pace] = {}
    for epoch in epochs:
        state = epoch.state
        progress = epoch.progress
        if trace.who(epoch.pid).role != "rank" or not (state and progress and state.first_batch):
            continue
        seconds = progress.t - state.held_s - state.first_batch
        if progress.batches > 1 and seconds > 0:
            steps = progress.batches if state.ended else progress.batches - 1
            so_far = by_rank.get(epoch.pid, Pace(0, 0, 0, False))
            by_rank[epoch.pid] = Pace(
                seconds=so_far.seconds + seconds,
                wait_s=so_far.wait_s + progress.wait_s,
                batches=so_far.batches + steps,
                has_graph=so_far.has_graph or bool(state.built_graph),
            )
    return max(by_rank.values(), key=lambda rank: rank.wait_share, default=None)


def by_loader(trace: Trace) -> dict[int, list[events.Fetches]]:
    """Return the reports on reading batches, by loader."""
    found = defaultdict(list)
    for event in trace.all(events.Fetches):
        if event.loader is not None:
            found[trace.loader_number(event.pid, event.loader)].append(event)
        elif (loader := trace.who(event.pid).loader) is not None:
            found[loader].append(event)
    return dict(found)


def effort(fetches: list[events.Fetches]) -> Effort | None:
    """Return what reading took in all these reports together, or None if nothing was read."""
    lengths = sorted((s / n, n) for event in fetches for n, s in event.lengths)
    batches = sum(n for _, n in lengths)
    seconds = sum(each * n for each, n in lengths)
    if seconds <= 0:
        return None
    usual_s = _median(lengths)
    slow_from_s = max(4 * usual_s, lengths[-1][0] / 16)
    slow = [(each, n) for each, n in lengths if each > slow_from_s]
    queued = [event.queued_s for event in fetches if event.queued_s is not None]
    return Effort(
        batches=batches,
        seconds=seconds,
        cpu_s=sum(event.cpu_s for event in fetches),
        queued_s=sum(queued) if queued else None,
        usual_s=usual_s,
        slow_batches=sum(n for _, n in slow),
        slow_s=sum(each * n for each, n in slow),
    )


def _median(lengths: list[tuple[float, int]]) -> float:
    """Return the median time, from sorted pairs of a time and the batches that took it."""
    left = sum(count for _, count in lengths) / 2
    for seconds, count in lengths:
        left -= count
        if left <= 0:
            return seconds
    return 0
