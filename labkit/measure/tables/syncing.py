"""How long each rank waited for the others.

A collective ends for all ranks together, so the rank that came last spends the least time in it. What
any other rank spends beyond that is its wait. A call that returns at once has no such time. There a
rank waits from its own call until the last rank's, if it did not get to its next call before that.
"""

from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from labkit.measure.records.run import NODE
from labkit.measure.tables.trace import Trace
from labkit.probe import events

Period = tuple[float, float]


class Meeting(NamedTuple):
    """One collective. Each dict has an entry for every rank, by pid."""

    stands_for: int
    calls: dict[int, events.Collective]
    waits_s: dict[int, float]
    in_epoch: bool
    """It came between an epoch's first batch and its end."""


@dataclass
class Syncing:
    meetings: list[Meeting]
    seconds: float
    """The training time that those in epochs stand for."""
    pid: int
    """The rank by whose epochs that is counted."""

    def wait_s(self, pid: int) -> float:
        """Return how long a rank waited for the others during epochs."""
        return sum(m.stands_for * m.waits_s[pid] for m in self.meetings if m.in_epoch)

    def share(self, pid: int | None = None) -> float:
        """Return that as a share of the training time, by default for the rank that waited most."""
        pids = self.meetings[0].calls if pid is None else [pid]
        return min(1.0, max(map(self.wait_s, pids)) / self.seconds)


def syncing(trace: Trace) -> Syncing | None:
    """Return the collectives that were timed on every rank, or None if there are none in an epoch."""
    calls: defaultdict[int, dict[int, events.Collective]] = defaultdict(dict)
    stands_for = {}
    for event in trace.all(events.Collectives):
        for number, call in enumerate(event.calls, event.first):
            calls[number][event.pid] = call
            stands_for[number] = event.stands_for
    ranks = max((group.world_size for group in trace.all(events.JoinedGroup)), default=0)
    pid, epochs = _epochs(trace)
    meetings = []
    seconds = 0.0
    for number, same in sorted(calls.items()):
        if len(same) != ranks or pid not in same:
            continue
        if len({call.name for call in same.values()}) > 1:
            break  # From here on, equal numbers are no longer the same collective.
        following = calls.get(number + 1, {})
        began = same[pid].called
        later = following.get(pid)
        until = later.called - later.held_s if later else began + (same[pid].seconds or 0)
        seconds += stands_for[number] * _overlap_s((began, until), epochs)
        in_epoch = any(first <= began <= end for first, end in epochs)
        meetings.append(Meeting(stands_for[number], same, _waits_s(same, following), in_epoch))
    if trace.finished and set(stands_for.values()) == {1} and len(meetings) == len(calls):
        held_s = sum(e.state.held_s for e in trace.main_epochs if e.pid == pid and e.state)
        seconds = sum(end - first for first, end in epochs) - held_s
    if seconds <= 0 or not any(meeting.in_epoch for meeting in meetings):
        return None
    return Syncing(meetings, seconds, pid)


def _epochs(trace: Trace) -> tuple[int, list[Period]]:
    """Return one rank's pid, and its epochs of the main loader from the first batch to the end."""
    found = defaultdict(list)
    for epoch in trace.main_epochs:
        is_rank = trace.who(epoch.pid).role == "rank"
        if is_rank and epoch.state and epoch.state.first_batch and epoch.progress:
            found[epoch.pid].append((epoch.state.first_batch, epoch.progress.t))
    return next(iter(found.items()), (0, []))


def _overlap_s(period: Period, epochs: list[Period]) -> float:
    return sum(max(0.0, min(period[1], end) - max(period[0], first)) for first, end in epochs)


def _waits_s(
    calls: dict[int, events.Collective], following: dict[int, events.Collective]
) -> dict[int, float]:
    """Return each rank's wait in one collective. `following` has each rank's next call."""
    times = {pid: call.seconds for pid, call in calls.items() if call.seconds is not None}
    if len(times) == len(calls):
        shortest_s = min(times.values())
        return {pid: seconds - shortest_s for pid, seconds in times.items()}
    waits_s = dict.fromkeys(calls, 0.0)
    if len({pid // NODE for pid in calls}) == 1:  # The clocks of two nodes differ.
        last = max(call.called for call in calls.values())
        for pid, later in following.items():
            if later.called >= last:
                until = min(last, later.called - later.data_s) - later.held_s
                waits_s[pid] = max(0.0, until - calls[pid].called)
    return waits_s
