"""Sorts a run's events: which process is which, and what happened in each epoch."""

from collections import defaultdict
from functools import cached_property
from typing import Any

from labkit.store import Run

Row = dict[str, Any]
NODE = 2**32  # In a run merged from several nodes, a process is known as node * NODE + pid.


class Trace:
    def __init__(self, run: Run) -> None:
        self.run, self.meta = run, run.meta
        self.events: defaultdict[str, list[Row]] = defaultdict(list)
        for event in run.events:
            self.events[event["event"]].append(event)

    def host(self, pid: int) -> str:
        return self.meta.get("nodes", [self.meta["machine"]])[pid // NODE]["host"]

    @cached_property
    def gpus_before(self) -> list[Row]:
        """What NVML said on each node as the run began."""
        nodes = len(self.meta.get("nodes", [None]))
        return self.meta.get("nodes_gpu_before", [self.meta["gpu_before"]] * nodes)

    def who(self, pid: int) -> Row:
        return self.processes.get(pid, {"pid": pid, "role": "helper"})

    def by_pid(self, name: str) -> dict[int, Row]:
        """Each process's first event of a kind."""
        return {event["pid"]: event for event in reversed(self.events[name])}

    @cached_property
    def loaders(self) -> dict[tuple[int, int], Row]:
        """Loaders by process and its own number for them. `loader` is the same on every rank."""
        numbers: dict[Any, int] = {}
        seen: defaultdict[Any, int] = defaultdict(int)
        loaders = {}
        for event in self.events["loader"]:
            lines = tuple(line.replace("\\", "/").rpartition("/")[2] for line in event["lines"])
            seen[event["pid"], lines] += 1
            number = numbers.setdefault((lines, seen[event["pid"], lines]), len(numbers))
            loaders[event["pid"], event["loader"]] = {**event, "loader": number}
        return loaders

    def epoch_key(self, event: Row) -> Row:
        """The rank, loader and epoch that an event of a rank belongs to."""
        loader = self.loaders.get((event["pid"], event["loader"]), event)["loader"]
        return {"rank": self._ranks.get(event["pid"]), "loader": loader, "epoch": event["epoch"]}

    @cached_property
    def _ranks(self) -> dict[int, int]:
        ranks = {}
        for event in self.events["loader"]:
            text = event.get("rank_variable") or ""
            ranks[event["pid"]] = int(text) if text.isdigit() else 0
        ranks |= {event["pid"]: event["rank"] for event in self.events["rank"]}
        producers = self.by_pid("producer")
        return {pid: rank for pid, rank in ranks.items() if pid not in producers}

    @cached_property
    def processes(self) -> dict[int, Row]:
        parents = {event["pid"]: event["parent"] for event in self.events["start"]}
        kinds = {}
        for sample in self.run.memory:
            for text, (kind, parent) in sample.get("kinds", {}).items():
                kinds[int(text)] = kind
                parents.setdefault(int(text), parent)
        found = {
            pid: {"pid": pid, "parent_pid": of, "role": "helper"} for pid, of in parents.items()
        }

        def label(pid: int, **fields: Any) -> None:
            found.setdefault(pid, {"pid": pid}).update(fields)

        for pid, parent in parents.items():
            if kinds.get(pid) == "forkserver" and kinds.get(parent) != "forkserver":
                label(pid, role="forkserver", rank=self._ranks.get(parent))
            elif parent not in parents and kinds.get(pid) != "helper":
                label(pid, role="launcher")
            else:
                label(pid, rank=self._ranks.get(parent))
        for pid in self._ranks:
            above = parents.get(pid)
            for _ in range(20):
                if above is not None and above in parents and found[above]["role"] == "helper":
                    label(above, role="launcher")
                above = parents.get(above) if above is not None else None
        for pid, rank in self._ranks.items():
            label(pid, role="rank", rank=rank)
        for pid in self.by_pid("producer"):
            label(pid, role="producer", rank=None)
        for event in self.events["worker"]:
            label(
                event["worker_pid"], role="worker", worker=event["worker"], **self.epoch_key(event)
            )
        # A worker that the rank is still waiting for is known only by when and where it appeared.
        asked = {event["pid"]: event for event in self.events["starting_worker"]}
        answered = {event["pid"]: event["t"] for event in self.events["worker"]}
        for start in self.events["start"]:
            pid, parent = start["pid"], start["parent"]
            owner = parents[parent] if found.get(parent, {}).get("role") == "forkserver" else parent
            ask = asked.get(owner)
            waiting = ask is not None and answered.get(owner, 0) < ask["t"] < start["t"]
            if (
                ask
                and waiting
                and kinds.get(pid) != "helper"
                and found[pid]["role"] != "forkserver"
            ):
                label(pid, role="worker", worker=ask["worker"], **self.epoch_key(ask))
        return found

    @cached_property
    def epochs(self) -> list[Row]:
        """One row per rank, loader and epoch, with the latest word on each field."""
        merged: dict[tuple[int, int, int], Row] = {}
        for name in ("iter", "epoch", "progress", "shutdown"):
            for event in self.events[name]:
                key = event["pid"], event["loader"], event["epoch"]
                if name == "iter":
                    merged[key] = {
                        **self.who(event["pid"]),
                        **self.epoch_key(event),
                        "began": event["began"],
                        "returned": event["t"],
                    }
                elif key in merged and name == "shutdown":
                    merged[key]["shutdown_s"] = event["seconds"]
                elif key in merged and (name == "epoch" or not merged[key].get("ended")):
                    news = {k: v for k, v in event.items() if k not in ("loader", "event")}
                    merged[key].update(news)
        return sorted(merged.values(), key=lambda e: (e["loader"], e["epoch"], e["rank"] or 0))

    @cached_property
    def main_epochs(self) -> list[Row]:
        """An experiment's epochs, or those of the loader that a watched script read most from."""
        if self.meta["settings"]:
            return self.epochs
        read: defaultdict[int, int] = defaultdict(int)
        for epoch in self.epochs:
            read[epoch["loader"]] += epoch.get("samples", 0)
        main = max(read, key=read.__getitem__, default=None)
        return [epoch for epoch in self.epochs if epoch["loader"] == main]

    @cached_property
    def headline(self) -> list[Row]:
        """For each node, the memory sample at the end of the main loader's last measured epoch."""
        main = {epoch["loader"] for epoch in self.main_epochs}
        wanted = {
            (pid // NODE, own) for (pid, own), row in self.loaders.items() if row["loader"] in main
        }
        last = {}
        for sample in self.run.memory:
            if "hold" in sample and (sample.get("node", 0), sample["hold"][0]) in wanted:
                last[sample.get("node", 0)] = sample
        return list(last.values())
