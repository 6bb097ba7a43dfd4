"""A job that gets no batches: what each rank and worker is doing, and their stacks as text."""

import math
import re
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Literal

from labkit.analysis.tables.passes import Who
from labkit.analysis.tables.trace import Trace
from labkit.probe import events
from labkit.records.run import NODE
from labkit.text import listed, numbered

Doing = Literal["reading", "waiting for a batch", "in a collective", "idle", "other"]
_FETCH = re.compile(r"torch.utils.data._utils.fetch\.py")
_LOADER = re.compile(r"torch.utils.data.dataloader\.py")
_COLLECTIVE = re.compile(r"torch.distributed.(distributed_c10d|utils|algorithms.join)\.py")
_DDP = re.compile(r"torch.nn.parallel.distributed\.py")
_DDP_STEPS = {"_pre_forward": "DDP's forward pass", "__init__": "the set-up of DDP"}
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

    @property
    def frames(self) -> list[events.Frame]:
        """The main thread's, or those of another thread if that one is in the loader."""
        threads = [self.stack.frames, *(self.stack.threads or ())]
        loading = (t for t in threads if any(_LOADER.search(place) for place, _, _ in t))
        return next(loading, self.stack.frames)

    @property
    def line(self) -> str | None:
        return own_line(self.frames)

    @property
    def collective(self) -> str | None:
        """The call that waits for other ranks, by the name that the user knows it under."""
        inner: list[tuple[str, str]] = []
        for place, function, own in self.frames:
            if own or (function == "_call_impl" and not inner):  # DDP has called the model.
                break
            inner += [(place, function)] if _COLLECTIVE.search(place) or _DDP.search(place) else []
            if function == "_engine_run_backward" and self.ddp and not inner:
                return "the backward pass"
        named = [_DDP_STEPS[f] for place, f in inner if _DDP.search(place) and f in _DDP_STEPS]
        calls = [function for place, function in inner if _COLLECTIVE.search(place)]
        return next(iter(named + calls[::-1]), None)

    @property
    def doing(self) -> Doing:
        if any(_FETCH.search(place) for place, _, _ in self.frames):
            return "reading"
        if not self.frames and self.stack.batch and self.stack.batch["reading"]:
            return "reading"
        if self.who.role == "worker":
            return "idle" if self.frames and not any(own for *_, own in self.frames) else "other"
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
        return min(self.silences, key=lambda one: one.quiet_s)

    @property
    def ranks(self) -> list[Stuck]:
        return [one for one in self.processes if one.who.role != "worker"]

    def workers_of(self, rank: Stuck) -> list[Stuck]:
        return [
            p for p in self.processes if p.who.started_in and p.who.started_in[0] == rank.who.pid
        ]


def own_line(frames: list[events.Frame]) -> str | None:
    """The user's innermost line, or else the innermost of all."""
    return next((place for place, _, _ in sorted(frames, key=lambda f: not f[2])), None)


def latest(trace: Trace) -> Standstill | None:
    """The silence that was going on when the run was stopped, failed, or was last looked at."""
    stop = trace.meta["began"] + trace.meta.get("stopped_s", math.inf)
    before = (e for e in trace.all(events.Silence) if e.t < stop + 5 or len(trace.run.machines) > 1)
    last = {event.pid // NODE: event for event in before}
    silences = [event for event in last.values() if not event.ended]
    if not silences or trace.finished:
        return None
    times, models, processes = (
        {event.t for event in silences},
        trace.by_pid(events.WrappedModel),
        [],
    )
    for stack in (one for one in trace.all(events.Stack) if one.t in times):
        who = trace.who(stack.pid)
        if who.role != "worker" and any(
            function == "_worker_loop" for _, function, _ in stack.frames
        ):
            who = replace(
                who, role="worker", started_in=(who.parent or 0, 0, 0)
            )  # The log was full.
        steps = sum(one.batches for one in trace.main_epochs if one.pid == stack.pid)
        processes.append(Stuck(who, stack, steps, ddp=stack.pid in models))
    processes.sort(key=lambda p: (p.who.role == "worker", p.who.rank or 0, p.who.worker or 0))
    still = Standstill(silences, processes)
    return still if still.ranks else None


def stacks_text(processes: list[Stuck]) -> str:
    """Equal stacks are shown once."""
    same: dict[tuple[str, str], list[Stuck]] = defaultdict(list)
    for one in processes:
        text = stack_text(one.stack.frames) or f"    {_NO_STACK[one.stack.state]}"
        if one.doing == "idle":
            text = "    Idle: it waits for its rank to ask for a batch."
        same["", text].append(one)
        for frames in one.stack.threads or ():
            same[", in another thread", stack_text(frames)].append(one)
    return "\n".join(f"{named(who)}{thread}:\n{text}" for (thread, text), who in same.items())


def stack_text(frames: list[events.Frame]) -> str:
    """The user's lines, and then the library's calls that they led to. Each calls the next."""
    own = [f"    {place} in {function}" for place, function, own in frames[::-1] if own]
    inner = next((spot for spot, (*_, own) in enumerate(frames) if own), len(frames))
    calls = [f"      {place} in {function}" for place, function, _ in frames[:inner][::-1]]
    calls[3:-3] = ["      ..."] if calls[7:] else calls[3:-3]
    return "\n".join(own + calls)


def named(processes: list[Stuck]) -> str:
    """Such as "Rank 0 and workers 0 and 1 of rank 1"."""
    ranks = [one.who.rank for one in processes if one.who.role != "worker"]
    workers: dict[int | None, list[object]] = defaultdict(list)
    for one in processes:
        workers[one.who.rank] += [worker_name(one.who)] if one.who.role == "worker" else []
    parts = [numbered("rank", ranks)] if ranks else []
    parts += [f"{numbered('worker', own)} of rank {rank}" for rank, own in workers.items() if own]
    return listed(parts).capitalize()


def worker_name(who: Who) -> object:
    """Its number, unless it started after the event log had filled up."""
    return f"(PID {who.pid % NODE})" if who.worker is None else who.worker


def samples_text(batch: events.Batch | None) -> str | None:
    if not batch or not batch["samples"]:
        return None
    first, size = batch["samples"][0], batch["size"]
    if size > 2 and batch["samples"] == list(range(first, first + size)):
        return f"samples {first} to {first + size - 1}"
    return (
        numbered("sample", batch["samples"])
        if size <= 12
        else f"sample {first} and {size - 1} more"
    )
