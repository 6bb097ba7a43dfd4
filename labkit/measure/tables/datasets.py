"""The tables about what the probe found in loaders, their datasets and their first batches."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from labkit.experiment import PACKED
from labkit.measure.records.run import NODE
from labkit.measure.tables import rows
from labkit.measure.tables.columns import COLUMNS
from labkit.measure.tables.trace import Trace
from labkit.probe import events


def loaders(trace: Trace) -> Iterator[rows.Loader]:
    """Yield a row for each loader in each process."""
    groups = trace.by_pid(events.JoinedGroup)
    models = trace.by_pid(events.WrappedModel)
    joins = trace.by_pid(events.EnteredJoin)
    sizes: dict[tuple[int, int], float] = {}
    for state in trace.all(events.EpochState):
        if state.batch_bytes is not None:
            key = state.pid, state.loader
            sizes[key] = max(sizes.get(key, 0), state.batch_bytes / 2**20)
    for (pid, own_number), loader in trace.loaders.items():
        # Most columns are the event's fields of the same names.
        columns: dict[str, Any] = {name: getattr(loader, name, None) for name in COLUMNS["loaders"]}
        columns.update(
            trace.identity(pid),
            epoch=trace.who(pid).epoch,
            world_size=groups[pid].world_size if pid in groups else 1,
            cores=trace.run.host_cores[pid // NODE],
            ddp=pid in models,
            joins=pid in joins,
            where=_where(loader, trace),
            batch_mib=sizes.get((pid, own_number)),
        )
        yield rows.Loader(**columns)


def _where(loader: events.Loader, trace: Trace) -> str | None:
    """Return the line that built a loader, with its callers if other loaders come from that line too."""
    if trace.meta["settings"].get("dataset", "").endswith(PACKED):
        return "your DataLoader"
    if not loader.lines:
        return None
    first, *callers = loader.lines
    others = [other.lines for other in trace.loaders.values() if other.lines[:1] == [first]]
    shared = any(lines != loader.lines for lines in others)
    return f"{first} (called from {', '.join(callers)})" if shared and callers else first


def large_objects(trace: Trace) -> Iterator[rows.LargeObject]:
    """Yield the largest objects of each dataset, estimated from a few of their items."""
    for (pid, _), loader in trace.loaders.items():
        for held in loader.large_objects or ():
            yield rows.LargeObject(
                **trace.identity(pid),
                loader=loader.loader,
                epoch=trace.who(pid).epoch,
                path=held["path"],
                type=held["type"],
                digest=held["digest"],
                object_mib=held["object_bytes"] / 2**20,
                buffer_mib=held["buffer_bytes"] / 2**20,
                items=held["items"],
                pickled=held["pickled"],
            )


def readers(trace: Trace) -> Iterable[rows.Reader]:
    """Return what each worker (or rank without workers) showed in the first batches of an epoch."""
    found: dict[tuple[int, int, int], rows.Reader] = {}

    def reader(pid: int, rank_pid: int, loader: int, own_number: int) -> rows.Reader | None:
        """Return a reader's row, from the rank's own numbers for its loader and its pass."""
        epoch = trace.epoch_number(rank_pid, loader, own_number)
        loader = trace.loader_number(rank_pid, loader)
        if epoch is None:
            return None
        new = rows.Reader(**trace.with_worker(pid), loader=loader, epoch=epoch)
        return found.setdefault((pid, loader, epoch), new)

    def row_for(event: events.FirstSamples | events.States) -> rows.Reader | None:
        if event.loader is not None and event.epoch is not None:
            return reader(event.pid, event.pid, event.loader, event.epoch)
        if (started := trace.who(event.pid).started_in) is None:
            return None
        rank_pid, loader, first_pass = started
        return reader(event.pid, rank_pid, loader, first_pass + (event.nth or 0))

    for first in trace.all(events.FirstSamples):
        if row := row_for(first):
            row.first_indices = row.first_indices or first.batch
            row.fingerprints += first.fingerprints
            row.labels += first.labels or []
    for states in trace.all(events.States):
        if row := row_for(states):
            row.generators = states.generators
            row.files = states.files
            row.reseeds = states.reseeds
            row.reorders = states.reorders
            row.locks = states.locks
    return found.values()


BUILDERS: dict[type, Callable[[Trace], Iterable[Any]]] = {
    rows.Loader: loaders,
    rows.LargeObject: large_objects,
    rows.Reader: readers,
}
