"""A rank that the others wait for, and what it does meanwhile."""

import statistics
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from labkit.diagnose.findings import Evidence, Found, Saving, finding, needs
from labkit.measure.tables import waiting
from labkit.measure.tables.syncing import Meeting
from labkit.probe import events
from labkit.text import when
from labkit.views.labels import duration

SHARE = 0.15
SHARE_BETWEEN_EPOCHS = 0.25  # Saving and validating on one rank are usual, and cost something.
MIN_S = 2.0
LARGER = 1.25
_BY_LINE = (
    "Do that less often, hand it to a background thread, or share it out among the ranks. Until it is "
    "done, no rank can finish its step."
)
_BY_LOADER = (
    "Find what makes this rank's reading slower, such as its disk or its shards. Shuffle the files "
    "before they are dealt to the ranks, or give this rank's loader more workers."
)
_BY_SIZE = (
    "Give all ranks batches of about the same size in each step. Sort a few thousand samples by "
    "length, cut them into batches, and deal neighbouring batches to the ranks, or pack samples to a "
    "fixed length."
)


@dataclass
class _Delays:
    """Some of a run's collectives, and the time that they are part of."""

    meetings: list[Meeting]
    seconds: float
    between_epochs: bool

    def lead_s(self, meeting: Meeting, pid: int) -> float:
        """Return how much longer the usual other rank waited than this one. It may be negative."""
        others = [wait_s for other, wait_s in meeting.waits_s.items() if other != pid]
        return meeting.stands_for * (statistics.median(others) - meeting.waits_s[pid])

    def late_s(self, pid: int) -> float:
        """Return by how much a rank came later than the others. Ranks that take turns cancel out."""
        leads = sorted(self.lead_s(meeting, pid) for meeting in self.meetings)
        # One long delay is an accident, or a cost that a longer run does not pay again.
        return sum(leads) if sum(leads[:-1]) > sum(leads) / 4 else 0

    def saving(self, saved_s: float) -> Saving:
        return Saving(speedup=1 / max(0.01, 1 - saved_s / self.seconds))

    def is_long(self, seconds: float) -> bool:
        share = SHARE_BETWEEN_EPOCHS if self.between_epochs else SHARE
        return seconds > max(MIN_S, share * self.seconds)


def _delays(evidence: Evidence) -> list[_Delays]:
    """Return the collectives of the steps, and those between epochs. An epoch's first counts as between."""
    timed = evidence.syncing
    if timed is None:
        return []
    epochs = [epoch for epoch in evidence.trace.main_epochs if epoch.pid == timed.pid]
    starts = sorted(e.state.first_batch for e in epochs if e.state and e.state.first_batch)
    steps: list[Meeting] = []
    between: list[Meeting] = []
    began = starts[0]
    for meeting in timed.meetings:
        called = meeting.calls[timed.pid].called
        is_first = bool(starts) and starts[0] <= called
        starts = [start for start in starts if start > called]
        if meeting.in_epoch and not is_first:
            steps.append(meeting)
        elif steps:
            between.append(meeting)
    last = timed.meetings[-1].calls[timed.pid]
    whole_s = max(timed.seconds, last.called + (last.seconds or 0) - began)
    return [_Delays(steps, timed.seconds, False), _Delays(between, whole_s, True)]


def _core_waits_s(evidence: Evidence) -> dict[int, float] | None:
    """Return how long each rank waited for a core, where the system says."""
    found: defaultdict[int, float] = defaultdict(float)
    for event in evidence.trace.all(events.Collectives):
        if event.queued_s is None:
            return None
        found[event.pid] += event.queued_s
    return found


def _excused_s(evidence: Evidence, pid: int) -> float:
    """Return how much of a rank's lateness may come from waiting for a core."""
    waits_s = _core_waits_s(evidence)
    if waits_s is None:
        return float("inf") if evidence.crowded else 0
    return max(waits_s.values()) if evidence.crowded else waits_s[pid] - min(waits_s.values())


def _timed_steps(evidence: Evidence) -> str | None:
    """Return why a run without this finding has not shown that its ranks keep pace."""
    if evidence.run.lacks("collectives"):
        return "this run was made before labkit looked for it"
    if evidence.syncing is None:
        return "no collective of all ranks was timed during an epoch"
    steps = _delays(evidence)[0]
    latest_s = max(map(steps.late_s, evidence.syncing.meetings[0].calls))
    if steps.is_long(latest_s):
        return "other work kept the machine busy, which may explain why a rank is late"
    if len(steps.meetings) < 3 or latest_s > SHARE * steps.seconds:
        return "the run was too short to time its steps"
    return None


@finding(
    "slow-rank",
    lesson="09_producer_and_throughput",
    needs=[needs.all_of_several_ranks, _timed_steps],
    fix=_BY_LINE,
)
def slow_rank(evidence: Evidence) -> Iterator[Found]:
    """Find the rank that comes late to the collectives, or ranks that are late by turns for one reason."""
    for delays in _delays(evidence):
        if not delays.meetings:
            continue
        pid = max(delays.meetings[0].calls, key=delays.late_s)
        late_s = delays.late_s(pid)
        found = None
        if delays.is_long(late_s - _excused_s(evidence, pid)):
            found = _one_rank(evidence, delays, pid, late_s)
        if found is None and not delays.between_epochs:
            found = _by_turns(evidence, delays)
        if found is not None:
            yield found


def _cost(evidence: Evidence, delays: _Delays, lost_s: float, saved_s: float) -> str:
    """Return the end of a sentence on the time that was lost, and one on the speed without that."""
    share = min(0.99, lost_s / delays.seconds)
    gain = delays.saving(saved_s).speedup
    speed = evidence.summary.measures.samples_per_s
    at = f", at {gain * speed:,.0f} samples a second" if speed and not delays.between_epochs else ""
    return (
        f"{share:.0%} of the time ({lost_s:,.1f} of {delays.seconds:,.1f} s). Without that, the job "
        f"would be up to {gain:.1f} times as fast{at}."
    )


def _main_loaders_place(evidence: Evidence) -> str | None:
    return evidence.where(evidence.trace.main_epochs[0].loader)


def _one_rank(evidence: Evidence, delays: _Delays, pid: int, late_s: float) -> Found | None:
    """Return the finding for a rank that is late, with what it does that the others do not."""
    where = _main_loaders_place(evidence)
    lines = _extra_lines(evidence, pid, delays.between_epochs)
    named = "; ".join(
        f"{line.seconds:,.1f} s more than they do at {_line_text(line)}" for line in lines
    )
    cause = when(lines, f"Meanwhile it spends {named}.")
    saved_s = late_s
    in_steps = not delays.between_epochs
    if in_steps and _more_data_wait_s(delays, pid) > late_s / 2:
        if (slower := _slower_reading(evidence, pid)) is None:
            return None
        cause = slower
        fix = _BY_LOADER
    elif in_steps and (times := _times_larger(delays, pid)) > LARGER:
        cause = f"Its batches are {times:.1f} times as large as theirs. {cause}"
        fix = _BY_SIZE
        saved_s -= late_s / len(delays.meetings[0].calls)  # The others take over its extra work.
    elif lines:
        where = lines[0].place
        fix = _BY_LINE
    else:
        fix = "Compare the ranks' work with py-spy or torch.profiler."
    text = (
        f"The other ranks waited for rank {evidence.trace.who(pid).rank}"
        f"{when(delays.between_epochs, ' between epochs')}, {_cost(evidence, delays, late_s, saved_s)}"
    )
    return Found(
        f"{text} {cause}".strip(), where, fix=fix, weight=saved_s, saves=delays.saving(saved_s)
    )


def _line_text(line: events.Line) -> str:
    return f"{line.place} ({line.function}{when(line.calls, f', calling {line.calls}')})"


def _more_data_wait_s(delays: _Delays, pid: int) -> float:
    """Return how much longer a rank waited for its batches than the usual other rank."""
    more_s = 0.0
    for meeting in delays.meetings:
        others = [call.data_s for other, call in meeting.calls.items() if other != pid]
        more_s += meeting.stands_for * (meeting.calls[pid].data_s - statistics.median(others))
    return more_s


def _slower_reading(evidence: Evidence, pid: int) -> str | None:
    """Return a sentence on how much slower a rank's loader is, or None if it is not.

    Of two loaders that are equally slow, one may do all the waiting, while the other reads ahead.
    """
    trace = evidence.trace
    rank = trace.who(pid).rank
    fetches = evidence.fetches.get(trace.main_epochs[0].loader, [])
    own = waiting.effort([event for event in fetches if trace.who(event.pid).rank == rank])
    theirs = waiting.effort([event for event in fetches if trace.who(event.pid).rank != rank])
    if own is None or (theirs is not None and own.alone_s < LARGER * theirs.alone_s):
        return None
    others = f", and the others' {duration(theirs.alone_s)}" if theirs else ""
    return f"Meanwhile it waits for its loader, whose batches take {duration(own.alone_s)} to read{others}."


def _times_larger(delays: _Delays, pid: int) -> float:
    sizes: defaultdict[int, int] = defaultdict(int)
    for meeting in delays.meetings:
        for other, call in meeting.calls.items():
            sizes[other] += call.elements
    usual = statistics.median(size for other, size in sizes.items() if other != pid)
    return sizes[pid] / usual if usual else 1


def _extra_lines(evidence: Evidence, pid: int, between_epochs: bool) -> list[events.Line]:
    """Return the lines at which a rank spends most time beyond the other ranks, with that time."""
    reports = evidence.trace.all(events.Collectives)
    others = len({event.pid for event in reports}) - 1
    extra_s: defaultdict[tuple[str, str, str], float] = defaultdict(float)
    for event in reports:
        for place, function, calls, seconds in (
            event.lines_between if between_epochs else event.lines
        ):
            extra_s[place, function, calls] += seconds if event.pid == pid else -seconds / others
    by_place: dict[str, events.Line] = {}
    for key in sorted(extra_s, key=lambda key: -extra_s[key]):
        if key[0] and extra_s[key] > 0:
            so_far = by_place.get(key[0], events.Line(*key, 0))
            by_place[key[0]] = so_far._replace(seconds=so_far.seconds + extra_s[key])
    lines = sorted(by_place.values(), key=lambda line: -line.seconds)
    return [line for line in lines[:2] if line.seconds > lines[0].seconds / 4]


def _by_turns(evidence: Evidence, delays: _Delays) -> Found | None:
    """Return a finding if each step waits for whichever rank has the largest batch.

    Chance makes a rank with the smaller batch late as often, so those steps count against it.
    """
    lost_s = 0.0
    for meeting in delays.meetings:
        sizes = {pid: call.elements for pid, call in meeting.calls.items()}
        largest = max(sizes, key=lambda pid: sizes[pid])
        if sizes[largest] > LARGER * statistics.median_low(sizes.values()):
            data_s = meeting.calls[largest].data_s - min(c.data_s for c in meeting.calls.values())
            lead_s = delays.lead_s(meeting, largest) - meeting.stands_for * data_s
            # With equal batches, the usual rank would take over a part of the largest one's work.
            lost_s += lead_s * (len(sizes) - 1) / len(sizes)
    excused_s = max(_excused_s(evidence, pid) for pid in delays.meetings[0].calls)
    if not delays.is_long(lost_s - excused_s):
        return None
    text = (
        "In each step the ranks wait for whichever has the largest batch. That costs "
        f"{_cost(evidence, delays, lost_s, lost_s)}"
    )
    return Found(
        text,
        _main_loaders_place(evidence),
        fix=_BY_SIZE,
        weight=lost_s,
        saves=delays.saving(lost_s),
    )
