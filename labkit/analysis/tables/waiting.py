"""How long ranks waited for batches, and what reading those batches took."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from labkit.analysis.tables import rows
from labkit.analysis.tables.passes import Pass
from labkit.analysis.tables.trace import Trace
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
        return max(0.0, 1 - (self.cpu_s + (self.queued_s or 0)) / self.seconds)

    @property
    def alone_s(self) -> float:
        """One batch, with a core to itself."""
        return (
            max(self.seconds - (self.queued_s or 0), min(self.cpu_s, self.seconds)) / self.batches
        )

    @property
    def has_rare_slow(self) -> bool:
        """Batches that are slow only for want of a core do not count."""
        spare_s = self.slow_s - (self.queued_s or 0)
        return spare_s > 0.4 * self.seconds and 1 < self.slow_batches < self.batches / 3


def pace(trace: Trace, epochs: Iterable[Pass]) -> Pace | None:
    """That of the rank which waited for the largest share of its time."""
    by_rank = defaultdict(list)
    for one in epochs:
        state, progress = one.state, one.progress
        if trace.who(one.pid).role == "rank" and state and progress and state.first_batch:
            seconds = progress.t - state.held_s - state.first_batch
            if progress.batches > 1 and seconds > 0:
                steps = progress.batches - (not state.ended)
                by_rank[one.pid].append((seconds, progress.wait_s, steps, bool(state.built_graph)))
    paces = []
    for own in by_rank.values():
        times, waits, batches, graphs = zip(*own, strict=True)
        paces.append(Pace(sum(times), sum(waits), sum(batches), any(graphs)))
    return max(paces, key=lambda one: one.wait_share, default=None)


def by_loader(trace: Trace) -> dict[int, list[events.Fetches]]:
    found = defaultdict(list)
    for event in trace.all(events.Fetches):
        if event.loader is not None:
            found[trace.loader_number(event.pid, event.loader)].append(event)
        elif (loader := trace.who(event.pid).loader) is not None:
            found[loader].append(event)
    return dict(found)


def effort(fetches: list[events.Fetches]) -> Effort | None:
    lengths = sorted((s / n, n) for event in fetches for n, s in event.lengths)
    batches, seconds = sum(n for _, n in lengths), sum(each * n for each, n in lengths)
    if seconds <= 0:
        return None
    passed = 0
    usual_s = next(each for each, n in lengths if (passed := passed + n) >= batches / 2)
    slow = [(each, n) for each, n in lengths if each > max(4 * usual_s, lengths[-1][0] / 16)]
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


def lines(trace: Trace) -> Iterator[rows.Line]:
    for loader, fetches in by_loader(trace).items():
        yield from slowest(loader, fetches)


def slowest(loader: int, fetches: list[events.Fetches]) -> Iterator[rows.Line]:
    found: defaultdict[tuple[str, str], defaultdict[str, float]]
    found = defaultdict(lambda: defaultdict(float))
    for where, function, calls, seconds in (line for e in fetches for line in e.lines):
        found[where, function][calls] += seconds
    total = sum(sum(inner.values()) for inner in found.values())
    for (where, function), inner in sorted(found.items(), key=lambda p: -sum(p[1].values())):
        if where and total:
            calls = max(inner, key=lambda name: inner[name])
            share = sum(inner.values()) / total
            yield rows.Line(
                loader=loader, where=where, function=function, calls=calls or None, share=share
            )


def spans(trace: Trace) -> Iterator[rows.Span]:
    found = [
        ("waiting", event.pid, trace.loader_number(event.pid, event.loader), event.spans)
        for event in trace.all(events.Steps)
    ]
    for loader, fetches in by_loader(trace).items():
        found += [("reading", event.pid, loader, event.spans or []) for event in fetches]
    for kind, pid, loader, own in found:
        for began, ended in own:
            yield rows.Span(
                **trace.identity(pid),
                worker=trace.who(pid).worker,
                loader=loader,
                kind="waiting" if kind == "waiting" else "reading",
                time_s=began - trace.meta["began"],
                seconds=ended - began,
            )
