"""Sorts a run's events: which process is which, and what happened in each epoch."""

import math
from collections import Counter, defaultdict
from dataclasses import replace
from functools import cached_property
from typing import Any, TypedDict, TypeVar

from labkit.analysis.tables.passes import Pass, Who, at_work, number_epochs
from labkit.analysis.tables.rows import Role
from labkit.probe import events
from labkit.records.run import NODE, Run, Sample, typed

E = TypeVar("E", bound=events.Event)
_RENAMED = {stored: name for name, stored in events.STORED_AS.items()}


class Identity(TypedDict):
    """The columns that say whose row it is."""

    pid: int
    host: str
    role: Role
    rank: int | None


class Trace:
    def __init__(self, run: Run) -> None:
        self.run, self.meta = run, run.meta
        self._events: defaultdict[type, list[Any]] = defaultdict(list)
        for record in run.events:
            if kind := events.KINDS.get(str(record["event"])):
                named = {_RENAMED.get(key, key): value for key, value in record.items()}
                self._events[kind].append(typed(named, kind, run.id))

    def all(self, kind: type[E]) -> list[E]:
        return self._events[kind]

    def by_pid(self, kind: type[E]) -> dict[int, E]:
        """Each process's first event of a kind."""
        return {event.pid: event for event in reversed(self.all(kind))}

    def who(self, pid: int) -> Who:
        return self.processes.get(pid) or Who(pid)

    def identity(self, pid: int) -> Identity:
        who, machine = self.who(pid), self.run.machines[pid // NODE]
        return Identity(pid=pid % NODE, host=machine["host"], role=who.role, rank=who.rank)

    @cached_property
    def loaders(self) -> dict[tuple[int, int], events.Loader]:
        """Loaders by process and its own number for them. `loader` is the same on every rank."""
        numbers: dict[Any, int] = {}
        seen: Counter[Any] = Counter()
        loaders = {}
        for event in self.all(events.Loader):
            lines = tuple(line.replace("\\", "/").rpartition("/")[2] for line in event.lines)
            seen[event.pid, lines] += 1
            number = numbers.setdefault((lines, seen[event.pid, lines]), len(numbers))
            loaders[event.pid, event.loader] = renumbered = replace(event, loader=number)
            renumbered.pid, renumbered.t = event.pid, event.t
        for late in self.all(events.Lengths):
            if loader := loaders.get((late.pid, late.loader)):
                loader.length, loader.expected_batches = late.length, late.expected_batches
        return loaders

    def loader_number(self, pid: int, own: int) -> int:
        """From a process's own number for a loader to the one that all ranks share."""
        return self.loaders[pid, own].loader if (pid, own) in self.loaders else own

    @cached_property
    def _ranks(self) -> dict[int, int]:
        ranks = {}
        for event in self.all(events.Loader):
            text = event.rank_variable or ""
            ranks[event.pid] = int(text) if text.isdigit() else 0
        ranks |= {event.pid: event.rank for event in self.all(events.JoinedGroup)}
        producers = self.by_pid(events.BecameProducer)
        return {pid: rank for pid, rank in ranks.items() if pid not in producers}

    @cached_property
    def processes(self) -> dict[int, Who]:
        parents = {event.pid: event.parent for event in self.all(events.Started)}
        kinds = {}
        for sample in self.run.memory:
            for text, (kind, parent) in sample.get("kinds", {}).items():
                kinds[int(text)] = kind
                parents.setdefault(int(text), parent)
        found = {pid: Who(pid, of, rank=self._ranks.get(of)) for pid, of in parents.items()}

        def label(pid: int, role: Role, rank: int | None) -> Who:
            who = found.setdefault(pid, Who(pid))
            who.role, who.rank = role, rank
            return who

        def label_worker(pid: int, event: events.WorkerStarted | events.StartingWorker) -> None:
            who = label(pid, "worker", self._ranks.get(event.pid))
            who.worker, who.started_in = event.worker, (event.pid, event.loader, event.epoch)
            who.epoch = self.first_epoch_served(*who.started_in)
            who.loader = self.loader_number(event.pid, event.loader)

        for pid, parent in parents.items():
            if kinds.get(pid) == "forkserver" and kinds.get(parent) != "forkserver":
                found[pid].role = "forkserver"
            elif parent not in parents and kinds.get(pid) != "helper":
                label(pid, "launcher", None)
        for pid in self._ranks:
            above = parents.get(pid)
            for _ in range(20):
                if above is not None and above in parents and found[above].role == "helper":
                    found[above].role = "launcher"
                above = parents.get(above) if above is not None else None
        for pid, rank in self._ranks.items():
            label(pid, "rank", rank)
        for pid in self.by_pid(events.BecameProducer):
            label(pid, "producer", None)
        for event in self.all(events.WorkerStarted):
            label_worker(event.worker_pid, event)
        # A worker that the rank is still waiting for is known only by when and where it appeared.
        asked = {event.pid: event for event in self.all(events.StartingWorker)}
        answered = {event.pid: event.t for event in self.all(events.WorkerStarted)}
        servers = {pid for pid, who in found.items() if who.role == "forkserver"}
        for start in self.all(events.Started):
            owner = parents[start.parent] if start.parent in servers else start.parent
            ask, other = asked.get(owner), kinds.get(start.pid) == "helper" or start.pid in servers
            if ask and answered.get(owner, 0) < ask.t < start.t and not other:
                label_worker(start.pid, ask)
        return found

    @cached_property
    def finished(self) -> bool:
        """Whether the job came to its own end, and ended well."""
        return self.meta["status"] == "ok" and "stopped_s" not in self.meta and not self.lost_rank

    @cached_property
    def lost_rank(self) -> str | None:
        """How a rank died before any stop. An exit code can hide that, as after `| tee log`."""
        meta, ranks = self.meta, {event.pid for event in self.all(events.Loader)}
        stop = meta["began"] + meta.get("stopped_s", math.inf)
        for error in self.all(events.Error):
            if error.during == "uncaught" and error.pid in ranks and error.t < stop:
                return error.text.strip().splitlines()[-1]
        # Runs from before `records` was stored did not close their epochs as Python exited.
        whole = "records" in meta and "incomplete" not in meta and not meta.get("log_full")
        if whole and meta["status"] == "ok" and "stopped_s" not in meta:
            last = {(e.pid, e.loader, e.epoch): e.ended for e in self.all(events.EpochState)}
            return None if all(last.values()) else "it was gone in mid-epoch"
        return None

    @cached_property
    def unfollowed(self) -> list[events.OwnIterator]:
        latest = {(e.pid, e.kind, *e.lines): e for e in self.all(events.OwnIterator)}
        return [event for event in latest.values() if not event.followed]

    @cached_property
    def passes(self) -> dict[tuple[int, int, int], Pass]:
        """By process, and its own numbers for the loader and the pass."""
        found, in_turn = {}, defaultdict(list)
        for e in self.all(events.IterReturned):
            about = self.loaders.get((e.pid, e.loader))
            one = Pass(
                e.pid, self.loader_number(e.pid, e.loader), e, bool(about and about.persistent)
            )
            found[e.pid, e.loader, e.epoch] = one
            in_turn[e.pid, e.loader].append(one)
        for state in self.all(events.EpochState):
            if known := found.get((state.pid, state.loader, state.epoch)):
                known.state = known.progress = state
        for progress in self.all(events.Progress):
            known = found.get((progress.pid, progress.loader, progress.epoch))
            if known and not (known.state and known.state.ended):
                known.progress = progress
        for shutdown in self.all(events.Shutdown):
            if known := found.get((shutdown.pid, shutdown.loader, shutdown.epoch)):
                known.shutdown_s = shutdown.seconds
        for own in in_turn.values():
            number_epochs(own, self.finished)
        return found

    def trains(self, one: Pass) -> bool | None:
        """Gradients were on, and were used if this process uses them at all."""
        if one.state is None:
            return None
        unused = one.state.built_graph is False and one.pid in self._build_graphs
        return one.state.training and not unused

    @cached_property
    def _build_graphs(self) -> set[int]:
        return {state.pid for state in self.all(events.EpochState) if state.built_graph}

    def epoch_number(self, pid: int, loader: int, own: int) -> int | None:
        """From a process's own number for a pass to its epoch. None if it was only a look."""
        if (pid, loader, own) in self.passes:
            return self.passes[pid, loader, own].number
        before = (self.passes.get((pid, loader, earlier)) for earlier in range(own))
        return sum(one is None or one.number is not None for one in before)

    def first_epoch_served(self, pid: int, loader: int, own: int) -> int | None:
        """Persistent workers that were started for a look go on to the next epoch."""
        while (
            (one := self.passes.get((pid, loader, own))) and one.number is None and one.persistent
        ):
            own += 1
        return self.epoch_number(pid, loader, own)

    @cached_property
    def all_passes(self) -> list[Pass]:
        def order(one: Pass) -> tuple[int, int, int]:
            return one.loader, -1 if one.number is None else one.number, self.who(one.pid).rank or 0

        return sorted(self.passes.values(), key=order)

    @cached_property
    def epochs(self) -> list[Pass]:
        return [one for one in self.all_passes if one.number is not None]

    @cached_property
    def main_epochs(self) -> list[Pass]:
        """An experiment's epochs, or those of the loader that a watched script trained on most."""
        if not self.run.watched:
            return self.epochs
        read: Counter[int] = Counter()
        for epoch in self.epochs:
            read[epoch.loader] += epoch.progress.samples if epoch.progress else 0
        long = [epoch for epoch in self.epochs if epoch.batches > events.PEEK_BATCHES]
        training = {epoch.loader for epoch in long if self.trains(epoch)}
        main = max(read, key=lambda loader: (loader in training, read[loader]), default=None)
        return [epoch for epoch in self.epochs if epoch.loader == main]

    @cached_property
    def samples_by_node(self) -> dict[int, list[Sample]]:
        found = defaultdict(list)
        for sample in self.run.memory:
            found[sample.get("node", 0)].append(sample)
        return found

    @cached_property
    def summary_samples(self) -> list[Sample]:
        """For each node, the sample that the summary's memory figures come from."""
        main = {epoch.loader for epoch in self.main_epochs}
        wanted = {(pid // NODE, own) for (pid, own), e in self.loaders.items() if e.loader in main}
        ready = {pid: event.t for pid, event in self.by_pid(events.WorkerReady).items()}
        chosen = []
        for node, samples in self.samples_by_node.items():
            holds = [s for s in samples if "hold" in s and (node, s["hold"][0]) in wanted]
            best = holds[-1] if holds else None
            if self.run.watched or not self.finished:  # Else every epoch had its hold.
                own = [epoch for epoch in self.main_epochs if epoch.pid // NODE == node]
                best = at_work(samples, own, ready) or best
            if self.run.watched and not self.loaders:
                best = max(
                    samples, key=lambda s: sum(f[1] or f[0] for f in s["processes"].values())
                )
            chosen += [best] if best else []
        return chosen
