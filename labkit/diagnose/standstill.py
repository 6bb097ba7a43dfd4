"""A job that gets no batches: what each rank and worker is doing, and their stacks as text."""

import re
from collections import defaultdict
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Literal

from labkit.measure.records.run import NODE
from labkit.measure.tables.passes import Who
from labkit.measure.tables.trace import Trace
from labkit.probe import events
from labkit.text import listed, numbered

Doing = Literal["reading", "waiting for a batch", "in a collective", "idle", "other"]
_LOADER = re.compile(r"torch.utils.data.dataloader\.py")
_COLLECTIVE = re.compile(r"torch.distributed.(distributed_c10d|utils|algorithms.join)\.py")
_DDP = re.compile(r"torch.nn.parallel.distributed\.py")
_DDP_STEPS = {"_pre_forward": "DDP's forward pass", "__init__": "the set-up of DDP"}
_CALLS = {"backward": "the backward pass", "forward": "DDP's forward pass"}
_NO_STACK = {
    "stopped": "It has been stopped by a signal.",
    "keeps the GIL": "It cannot answer while native code keeps the GIL. py-spy can read its stack.",
    None: "It did not answer.",
}


@dataclass
class Stuck:
    who: Who
    stack: events.Stack
    steps: int
    """The batches that its rank has had, of the loader that it trains on."""
    ddp: bool
    unmatched: events.Calls | None = None
    """Its latest collective that another rank has not called. Under NCCL the wait for it comes later."""

    @property
    def frames(self) -> list[events.Frame]:
        """The main thread's, or those of another thread if that one is in the loader."""
        threads = [self.stack.frames, *(self.stack.threads or ())]
        loading = (t for t in threads if any(_LOADER.search(place) for place, _, _ in t))
        return next(loading, self.stack.frames)

    @property
    def line(self) -> str | None:
        if self.unmatched and self.unmatched["where"] and not self._collective_on_the_stack:
            return self.unmatched["where"]
        return own_line(self.frames)

    @property
    def collective(self) -> str | None:
        """The call that waits for other ranks, by the name that the user knows it under."""
        if self.unmatched and not self._collective_on_the_stack:
            return _CALLS.get(self.unmatched["name"], self.unmatched["name"])
        return self._collective_on_the_stack

    @property
    def _collective_on_the_stack(self) -> str | None:
        inner: list[tuple[str, str]] = []
        for place, function, is_users in self.frames:
            if is_users or (function == "_call_impl" and not inner):  # DDP has called the model.
                break
            if _COLLECTIVE.search(place) or _DDP.search(place):
                inner.append((place, function))
            if function == "_engine_run_backward" and self.ddp and not inner:
                return "the backward pass"
        named = [_DDP_STEPS[f] for place, f in inner if _DDP.search(place) and f in _DDP_STEPS]
        calls = [function for place, function in inner if _COLLECTIVE.search(place)]
        return next(iter(named + calls[::-1]), None)

    @property
    def doing(self) -> Doing:
        """What the process is doing, judged from its stack."""
        if any(frame.is_fetch for frame in self.frames):
            return "reading"
        if not self.frames and self.stack.batch and self.stack.batch["reading"]:
            return "reading"
        if self.who.role == "worker":
            in_users_code = any(frame.is_users for frame in self.frames)
            return "idle" if self.frames and not in_users_code else "other"
        if any(_LOADER.search(place) and f == "_get_data" for place, f, _ in self.frames):
            return "waiting for a batch"
        return "in a collective" if self.collective else "other"


@dataclass
class Standstill:
    silences: list[events.Silence]
    """One for each node."""
    processes: list[Stuck]

    @property
    def silence(self) -> events.Silence:
        return min(self.silences, key=lambda silence: silence.quiet_s)

    @property
    def ranks(self) -> list[Stuck]:
        return [process for process in self.processes if process.who.role != "worker"]

    def workers_of(self, rank: Stuck) -> list[Stuck]:
        return [
            p for p in self.processes if p.who.started_in and p.who.started_in[0] == rank.who.pid
        ]


def own_line(frames: list[events.Frame]) -> str | None:
    """Return the user's innermost line, or else the innermost of all."""
    candidates = [frame for frame in frames if frame.is_users] or frames
    return candidates[0].place if candidates else None


def latest(trace: Trace) -> Standstill | None:
    """Return the silence that was going on when the run was stopped, failed, or was last looked at."""
    stop = trace.run.stopped_at
    before = (
        event
        for event in trace.all(events.Silence)
        if event.t < stop + 5 or len(trace.run.machines) > 1
    )
    last = {event.pid // NODE: event for event in before}
    silences = [event for event in last.values() if not event.ended]
    if not silences or trace.finished:
        return None
    times = {event.t for event in silences}
    models = trace.by_pid(events.WrappedModel)
    processes = []
    for stack in (stack for stack in trace.all(events.Stack) if stack.t in times):
        who = trace.who(stack.pid)
        in_worker_loop = any(frame.function == "_worker_loop" for frame in stack.frames)
        if who.role != "worker" and in_worker_loop:  # It started after the log had filled up.
            who = replace(who, role="worker", started_in=(who.parent or 0, 0, 0))
        processes.append(Stuck(who, stack, _steps(trace, stack), ddp=stack.pid in models))
    processes.sort(key=lambda p: (p.who.role == "worker", p.who.rank or 0, p.who.worker or 0))
    still = Standstill(silences, processes)
    if not trace.all(events.EnteredJoin):  # Under `join`, a rank makes calls that are not counted.
        for rank in still.ranks:
            rank.unmatched = _unmatched(rank, still)
    return still if still.ranks else None


def _steps(trace: Trace, stack: events.Stack) -> int:
    """Return the batches that a rank had trained on when its stack was read."""
    then = {(loader, epoch): batches for loader, epoch, batches in stack.passes or ()}
    own = (epoch for epoch in trace.main_epochs if epoch.pid == stack.pid)
    return sum(then.get((epoch.iter.loader, epoch.iter.epoch), epoch.batches) for epoch in own)


def _unmatched(rank: Stuck, still: Standstill) -> events.Calls | None:
    """Return a rank's latest collective that it has called more often than another member has."""
    recent_s = still.silence.quiet_s + 2 + 5 * (still.silence.step_s or 0)
    found = []
    for calls in rank.stack.calls or ():
        members = [other for other in still.ranks if other.who.rank in calls["ranks"]]
        counts = [_count(other, calls) for other in members if other.stack.calls is not None]
        if calls["count"] > min(counts, default=calls["count"]) and calls["age_s"] < recent_s:
            found.append(calls)
    return min(found, key=lambda calls: calls["age_s"], default=None)


def _count(rank: Stuck, like: events.Calls) -> int:
    """Return how often a rank has called the same collective in the same group."""
    key = like["name"], like["group"]
    return sum(c["count"] for c in rank.stack.calls or () if (c["name"], c["group"]) == key)


def stacks_text(processes: list[Stuck]) -> str:
    """Return the stacks of these processes as text. Equal ones are shown once."""
    same: dict[tuple[str, str], list[Stuck]] = defaultdict(list)
    for process in processes:
        text = stack_text(process.stack.frames) or f"    {_NO_STACK[process.stack.state]}"
        if process.doing == "idle":
            text = "    Idle: it waits for its rank to ask for a batch."
        same["", text].append(process)
        for frames in process.stack.threads or ():
            same[", in another thread", stack_text(frames)].append(process)
    return "\n".join(f"{named(who)}{thread}:\n{text}" for (thread, text), who in same.items())


def stack_text(frames: list[events.Frame]) -> str:
    """Return the user's lines, and then the library's calls that they led to. Each calls the next."""
    own = [f"    {place} in {function}" for place, function, is_users in frames[::-1] if is_users]
    inner = list(takewhile(lambda frame: not frame.is_users, frames))
    calls = [f"      {place} in {function}" for place, function, _ in inner[::-1]]
    if len(calls) > 7:
        calls[3:-3] = ["      ..."]
    return "\n".join(own + calls)


def named(processes: list[Stuck]) -> str:
    """Return who these processes are, as in "Rank 0 and workers 0 and 1 of rank 1"."""
    ranks = [process.who.rank for process in processes if process.who.role != "worker"]
    workers: dict[int | None, list[object]] = defaultdict(list)
    for stuck in processes:
        if stuck.who.role == "worker":
            workers[stuck.who.rank].append(worker_name(stuck.who))
    parts = [numbered("rank", ranks)] if ranks else []
    parts += [f"{numbered('worker', numbers)} of rank {rank}" for rank, numbers in workers.items()]
    return listed(parts).capitalize()


def worker_name(who: Who) -> object:
    """Return a worker's number, or its pid if it started after the event log had filled up."""
    return f"(PID {who.pid % NODE})" if who.worker is None else who.worker


def samples_text(batch: events.Batch | None) -> str | None:
    """Return a batch's indices as text, such as "samples 0 to 31"."""
    if not batch or not batch["samples"]:
        return None
    first = batch["samples"][0]
    size = batch["size"]
    if size > 2 and batch["samples"] == list(range(first, first + size)):
        return f"samples {first} to {first + size - 1}"
    if size > 12:
        return f"sample {first} and {size - 1} more"
    return numbered("sample", batch["samples"])
