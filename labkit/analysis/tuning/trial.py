"""One trial: a loader's settings, and what the ranks' marks and the readings of memory say of them."""

import math
import statistics
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

from labkit.analysis.findings.evidence import grouped
from labkit.analysis.tables import rows, waiting
from labkit.launch.limits import batches_in_flight
from labkit.probe import events
from labkit.records.run import Sample, taken_mib

SHORT_PASS = 48  # With fewer batches there is hardly a steady pace, so whole passes are timed.


class Settings(NamedTuple):
    """Of two, the smaller is the cheaper."""

    num_workers: int
    prefetch_factor: int = 2
    persistent_workers: bool = False
    pin_memory: bool = False

    def plain(self) -> "Settings":
        """Without what has no effect."""
        return self if self.num_workers else Settings(0, pin_memory=self.pin_memory)

    def __str__(self) -> str:
        usual = Settings._field_defaults
        return ", ".join(f"{k}={v}" for k, v in self._asdict().items() if v != usual.get(k))


class Speed(NamedTuple):
    """Samples per second count all ranks, and one start of the workers in each pass."""

    samples_per_s: float
    error: float
    """The standard error, as a share."""
    seconds: float
    laps: int
    step_s: float
    wait_share: float
    rank_cpu_s: float
    """For one batch."""
    batch_samples: float
    first_batch_s: float
    whole_passes: bool

    @property
    def period_s(self) -> float:
        """From one batch of a rank to its next, within a pass."""
        return self.step_s / max(1e-3, 1 - self.wait_share)


@dataclass
class Trial:
    settings: Settings
    confirms: bool = False
    speed: Speed | None = None
    failure: str | None = None
    ranks: int = 1
    start_method: str | None = None
    effort: waiting.Effort | None = None
    lines: list[rows.Line] = field(default_factory=list)
    batch_mib: float = 0
    peak_mib: float | None = None
    queued_mib: float | None = None
    worker_mib: float | None = None
    full_mib: float | None = None
    """The peak with every queue full, as they are whenever the script pauses."""

    @property
    def keeps_up(self) -> bool:
        """Whether its workers had time to spare."""
        if not (self.speed and self.effort and self.settings.num_workers):
            return False
        read_s = self.effort.seconds / self.effort.batches
        return read_s < 0.85 * self.settings.num_workers * self.speed.period_s


def speed(marks: list[events.Mark], since: float, s: Settings, length: int | None) -> Speed | None:
    """`marks` are one trial's, and `length` the batches of a pass, where that is known."""
    ranks = grouped(marks, lambda mark: mark.pid)
    ready = max((min((m.t for m in own if m.steady), default=math.inf) for own in ranks), default=0)
    short = length is not None and length < max(SHORT_PASS, 4 * s.num_workers * s.prefetch_factor)
    found = [
        _of_passes(own, since, s) if short else _steady(own, max(since, ready), s, length)
        for own in ranks
    ]
    speeds = [one for one in found if one]
    if not speeds or len(speeds) < len(found):
        return None
    return max(speeds, key=lambda one: one.wait_share)._replace(
        samples_per_s=sum(one.samples_per_s for one in speeds),
        batch_samples=sum(one.batch_samples for one in speeds),
        seconds=min(one.seconds for one in speeds),
        laps=min(one.laps for one in speeds),
    )


def _steady(
    marks: list[events.Mark], since: float, s: Settings, length: int | None
) -> Speed | None:
    steady = [mark for mark in marks if mark.steady and mark.t >= since]
    laps = [(a, b) for a, b in pairwise(steady) if a.began == b.began]
    if not laps:
        return None
    pace = _summed([(b.samples - a.samples, b.t - a.t) for a, b in laps], laps, marks[0])
    # Workers that stay only have to read the first batch of a later pass.
    restarts = [m.first_batch - m.began for m in marks if m.reused == s.persistent_workers]
    period_s = pace.batch_samples / pace.samples_per_s
    start_s = max(0, min(restarts) - period_s) if restarts and s.num_workers else 0
    share = length * period_s / (length * period_s + start_s) if length else 1
    return pace._replace(samples_per_s=pace.samples_per_s * share)


def _of_passes(marks: list[events.Mark], since: float, s: Settings) -> Speed | None:
    ends = [mark for mark in marks if mark.length and mark.whole and mark.began >= since]
    if s.persistent_workers and len(ends) < 3 or any(mark.reused for mark in ends):
        ends = [mark for mark in ends if mark.reused]  # A loader that is built anew has none.
    firsts = {mark.began: mark for mark in reversed(marks)}
    if not ends:
        return None
    laps = [(firsts[end.began], end) for end in ends]
    pace = _summed([(end.samples, end.t - end.began) for end in ends], laps, marks[0])
    return pace._replace(whole_passes=True)


def _summed(
    counts: list[tuple[int, float]], laps: list[tuple[events.Mark, events.Mark]], first: events.Mark
) -> Speed:
    samples, seconds = sum(n for n, _ in counts), sum(t for _, t in counts)
    batches = sum(b.batches - a.batches for a, b in laps)
    waited = sum(b.wait_s - a.wait_s for a, b in laps)
    # A pass's last lap has one step more than it has batches, and its wait for the workers' exit.
    steps = batches + sum(bool(b.length) for _, b in laps)
    stepping = sum(b.t - b.exit_s - a.t for a, b in laps) - waited
    return Speed(
        samples_per_s=samples / seconds,
        error=_error(counts),
        seconds=seconds,
        laps=len(laps),
        step_s=max(1e-6, stepping / steps),
        wait_share=min(1, waited / max(1e-6, waited + stepping)),
        rank_cpu_s=sum(b.cpu_s - a.cpu_s for a, b in laps) / steps,
        batch_samples=sum(b.samples - a.samples for a, b in laps) / batches,
        first_batch_s=first.first_batch - first.began,
        whole_passes=False,
    )


def _error(counts: list[tuple[int, float]]) -> float:
    """From up to five equal parts, since neighbouring laps are not independent."""
    count = min(5, len(counts))
    parts = [
        counts[n * len(counts) // count : (n + 1) * len(counts) // count] for n in range(count)
    ]
    rates = [sum(n for n, _ in part) / sum(t for _, t in part) for part in parts]
    return statistics.stdev(rates) / statistics.mean(rates) / count**0.5 if count > 1 else 0


def add_memory(trial: Trial, samples: Iterable[Sample], workers: set[int]) -> None:
    totals, sizes = [], []
    for sample in samples:
        own = [f for pid, f in sample["processes"].items() if int(pid) in workers]
        if own or not trial.settings.num_workers:
            totals.append((taken_mib(sample), sample.get("queued", 0)))
            sizes += [f[2] or f[0] for f in own]
    if totals:
        trial.peak_mib, trial.queued_mib = max(totals)
        trial.worker_mib = statistics.median(sizes) if sizes else None
        rest = statistics.median_high(total - queued for total, queued in totals)
        trial.full_mib = max(trial.peak_mib, rest + queues_mib(trial, trial.settings))


def queues_mib(trial: Trial, s: Settings) -> float:
    return trial.ranks * trial.batch_mib * batches_in_flight(s.num_workers, s.prefetch_factor)
