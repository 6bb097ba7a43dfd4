"""Sorts a run's events: which process is which, and what happened in each epoch."""

from collections import Counter, defaultdict
from dataclasses import replace
from functools import cached_property
from pathlib import PureWindowsPath
from typing import Any, TypedDict, TypeVar

from labkit.measure.records.run import NODE, Run, Sample, total, typed
from labkit.measure.tables.passes import Pass, Who, at_work, number_epochs
from labkit.measure.tables.rows import Role
from labkit.probe import events

E = TypeVar("E", bound=events.Event)
_Start = events.WorkerStarted | events.StartingWorker
_RENAMED = {stored: name for name, stored in events.STORED_AS.items()}


class Identity(TypedDict):
    """The columns that say whose row it is."""

    pid: int
    host: str
    role: Role
    rank: int | None


class WorkerIdentity(Identity):
    worker: int | None


class Trace:
    def __init__(self, run: Run) -> None:
        self.run = run
        self.meta = run.meta
        self._events: defaultdict[type, list[Any]] = defaultdict(list)
        for record in run.events:
            if kind := events.KINDS.get(str(record["event"])):
                named = {_RENAMED.get(key, key): value for key, value in record.items()}
                self._events[kind].append(typed(named, kind, run.id))

    def all(self, kind: type[E]) -> list[E]:
        return self._events[kind]

    def by_pid(self, kind: type[E]) -> dict[int, E]:
        """Return each process's first event of a kind."""
        return {event.pid: event for event in reversed(self.all(kind))}

    def who(self, pid: int) -> Who:
        return self.processes.get(pid) or Who(pid)

    def identity(self, pid: int) -> Identity:
        who = self.who(pid)
        host = self.run.machines[pid // NODE]["host"]
        return Identity(pid=pid % NODE, host=host, role=who.role, rank=who.rank)

    def with_worker(self, pid: int) -> WorkerIdentity:
        """Return the same columns, and which worker it is."""
        return {**self.identity(pid), "worker": self.who(pid).worker}

    @cached_property
    def loaders(self) -> dict[tuple[int, int], events.Loader]:
        """Loaders by process and its own number for them. `loader` is the same on every rank."""
        numbers: dict[Any, int] = {}
        seen: Counter[Any] = Counter()
        loaders = {}
        for event in self.all(events.Loader):
            # Nodes may have the script in different folders.
            places = map(events.Place.parse, event.lines)
            lines = tuple((PureWindowsPath(place.file).name, place.line) for place in places)
            seen[event.pid, lines] += 1
            number = numbers.setdefault((lines, seen[event.pid, lines]), len(numbers))
            loaders[event.pid, event.loader] = renumbered = replace(event, loader=number)
            renumbered.pid = event.pid
            renumbered.t = event.t
        for late in self.all(events.Lengths):
            if loader := loaders.get((late.pid, late.loader)):
                loader.length = late.length
                loader.expected_batches = late.expected_batches
        return loaders

    def loader_number(self, pid: int, own_number: int) -> int:
        """Return the number that all ranks share for a loader, from a process's own number for it."""
        known = self.loaders.get((pid, own_number))
        return known.loader if known else own_number

    @cached_property
    def processes(self) -> dict[int, Who]:
        """Every process that was seen, with its role."""
        parents = {event.pid: event.parent for event in self.all(events.Started)}
        kinds = {}
        for sample in self.run.memory:
            for text, (kind, parent) in sample.get("kinds", {}).items():
                kinds[int(text)] = kind
                parents.setdefault(int(text), parent)
        ranks = self._ranks()
        found = {pid: Who(pid, parent, rank=ranks.get(parent)) for pid, parent in parents.items()}
        for pid, parent in parents.items():
            if kinds.get(pid) == "forkserver" and kinds.get(parent) != "forkserver":
                found[pid].role = "forkserver"
            elif parent not in parents and kinds.get(pid) != "helper":
                found[pid] = Who(pid, parent, "launcher")
        for pid, rank in ranks.items():
            for above in _ancestors(pid, parents):
                if found[above].role == "helper":
                    found[above].role = "launcher"
            found[pid] = Who(pid, parents.get(pid), "rank", rank)
        for pid in self.by_pid(events.BecameProducer):
            found[pid] = Who(pid, parents.get(pid), "producer")
        for pid, start in self._worker_starts(found, kinds).items():
            started_in = pass_key(start)
            found[pid] = Who(
                pid,
                parents.get(pid),
                "worker",
                rank=ranks.get(start.pid),
                worker=start.worker,
                loader=self.loader_number(start.pid, start.loader),
                epoch=self.first_epoch_served(*started_in),
                started_in=started_in,
            )
        return found

    def _ranks(self) -> dict[int, int]:
        """Return the rank of each process that has a loader or has joined a group, by pid."""
        ranks = {}
        for event in self.all(events.Loader):
            text = event.rank_variable or ""
            ranks[event.pid] = int(text) if text.isdigit() else 0
        ranks |= {event.pid: event.rank for event in self.all(events.JoinedGroup)}
        producers = self.by_pid(events.BecameProducer)
        return {pid: rank for pid, rank in ranks.items() if pid not in producers}

    def _worker_starts(self, processes: dict[int, Who], kinds: dict[int, str]) -> dict[int, _Start]:
        """Return the event in which a rank started each worker, by the worker's pid."""
        starts: dict[int, _Start] = {
            event.worker_pid: event for event in self.all(events.WorkerStarted)
        }
        # A worker that the rank is still waiting for is known only by when and where it appeared.
        last_begun = {event.pid: event for event in self.all(events.StartingWorker)}
        last_done = {event.pid: event.t for event in self.all(events.WorkerStarted)}
        servers = {pid: who.parent for pid, who in processes.items() if who.role == "forkserver"}
        for process in self.all(events.Started):
            owner = servers.get(process.parent) or process.parent
            begun = last_begun.get(owner)
            is_helper = kinds.get(process.pid) == "helper" or process.pid in servers
            if begun and last_done.get(owner, 0) < begun.t < process.t and not is_helper:
                starts[process.pid] = begun
        return starts

    @cached_property
    def finished(self) -> bool:
        """Whether the job came to its own end, and ended well."""
        return self.meta["status"] == "ok" and "stopped_s" not in self.meta and not self.lost_rank

    @cached_property
    def lost_rank(self) -> str | None:
        """How a rank died before any stop. An exit code can hide that, as after `| tee log`."""
        meta = self.meta
        ranks = {event.pid for event in self.all(events.Loader)}
        for error in self.all(events.Error):
            # A stop from outside can end a worker or a peer up to a second before labkit notes it.
            when = error.t + (1 if error.cause in ("worker-killed", "worker-gone", "peer") else 0)
            if error.during == "uncaught" and error.pid in ranks and when < self.run.stopped_at:
                return error.text.strip().splitlines()[-1]
        whole = not ("incomplete" in meta or meta.get("log_full") or self.run.lacks("open epochs"))
        if whole and meta["status"] == "ok" and "stopped_s" not in meta:
            last = {pass_key(event): event.ended for event in self.all(events.EpochState)}
            return None if all(last.values()) else "it was gone in mid-epoch"
        return None

    @cached_property
    def unfollowed(self) -> list[events.OwnIterator]:
        latest = {
            (event.pid, event.kind, *event.lines): event for event in self.all(events.OwnIterator)
        }
        return [event for event in latest.values() if not event.followed]

    @cached_property
    def passes(self) -> dict[tuple[int, int, int], Pass]:
        """By process, and its own numbers for the loader and the pass."""
        found = {}
        in_turn = defaultdict(list)
        for event in self.all(events.IterReturned):
            about = self.loaders.get((event.pid, event.loader))
            loader = self.loader_number(event.pid, event.loader)
            pass_ = Pass(event.pid, loader, event, persistent=bool(about and about.persistent))
            found[pass_key(event)] = pass_
            in_turn[event.pid, event.loader].append(pass_)
        for state in self.all(events.EpochState):
            if known := found.get(pass_key(state)):
                known.state = known.progress = state
        for progress in self.all(events.Progress):
            known = found.get(pass_key(progress))
            if known and not (known.state and known.state.ended):
                known.progress = progress
        for shutdown in self.all(events.Shutdown):
            if known := found.get(pass_key(shutdown)):
                known.shutdown_s = shutdown.seconds
        for same_loader in in_turn.values():
            number_epochs(same_loader, self.finished)
        return found

    def trains(self, pass_: Pass) -> bool | None:
        """Return whether gradients were on in a pass, and were used if its process uses them at all."""
        if pass_.state is None:
            return None
        unused = pass_.state.built_graph is False and pass_.pid in self._build_graphs
        return pass_.state.training and not unused

    @cached_property
    def _build_graphs(self) -> set[int]:
        return {state.pid for state in self.all(events.EpochState) if state.built_graph}

    def epoch_number(self, pid: int, loader: int, own_number: int) -> int | None:
        """Return the epoch of a process's pass, by its own number for it. A mere peek has none."""
        if (pid, loader, own_number) in self.passes:
            return self.passes[pid, loader, own_number].number
        before = (self.passes.get((pid, loader, earlier)) for earlier in range(own_number))
        return sum(pass_ is None or pass_.number is not None for pass_ in before)

    def first_epoch_served(self, pid: int, loader: int, own_number: int) -> int | None:
        """Return the first epoch of workers started in a pass. After a peek, persistent ones go on."""
        while (
            (pass_ := self.passes.get((pid, loader, own_number)))
            and pass_.number is None
            and pass_.persistent
        ):
            own_number += 1
        return self.epoch_number(pid, loader, own_number)

    @cached_property
    def all_passes(self) -> list[Pass]:
        def order(pass_: Pass) -> tuple[int, int, int]:
            epoch = -1 if pass_.number is None else pass_.number
            return pass_.loader, epoch, self.who(pass_.pid).rank or 0

        return sorted(self.passes.values(), key=order)

    @cached_property
    def epochs(self) -> list[Pass]:
        return [pass_ for pass_ in self.all_passes if pass_.number is not None]

    @cached_property
    def main_epochs(self) -> list[Pass]:
        """An experiment's epochs, or those of the loader that a user's script trained on most."""
        if "command" not in self.meta:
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
        wanted = {
            (pid // NODE, own_number)
            for (pid, own_number), event in self.loaders.items()
            if event.loader in main
        }
        ready = {pid: event.t for pid, event in self.by_pid(events.WorkerReady).items()}
        chosen = []
        for node, samples in self.samples_by_node.items():
            holds = [s for s in samples if "hold" in s and (node, s["hold"][0]) in wanted]
            best = holds[-1] if holds else None
            if self.run.watched or not self.finished:  # Else every epoch had its hold.
                epochs = [epoch for epoch in self.main_epochs if epoch.pid // NODE == node]
                best = at_work(samples, epochs, ready) or best
            if self.run.watched and not self.loaders:
                best = max(samples, key=lambda sample: total(sample).taken)
            chosen += [best] if best else []
        return chosen


def pass_key(
    event: _Start | events.IterReturned | events.Progress | events.Shutdown,
) -> tuple[int, int, int]:
    """Return the pass that an event is about: the pid, and its numbers for the loader and the pass."""
    return event.pid, event.loader, event.epoch


def _ancestors(pid: int, parents: dict[int, int]) -> list[int]:
    """Return the known processes above one. A reused pid could lead round in a circle."""
    found: list[int] = []
    while (parent := parents.get(pid)) in parents and parent not in found:
        pid = parents[pid]
        found.append(pid)
    return found
