"""The tables about what the probe found in loaders, their datasets and their first batches."""

from collections.abc import Iterable, Iterator

from labkit.analysis.tables import rows
from labkit.analysis.tables.trace import Trace
from labkit.experiment import PACKED
from labkit.probe import events
from labkit.records.run import NODE


def loaders(trace: Trace) -> Iterator[rows.Loader]:
    groups = trace.by_pid(events.JoinedGroup)
    models, joins = trace.by_pid(events.WrappedModel), trace.by_pid(events.EnteredJoin)
    sizes: dict[tuple[int, int], float] = {}
    for state in (one for one in trace.all(events.EpochState) if one.batch_bytes is not None):
        key = state.pid, state.loader
        sizes[key] = max(sizes.get(key, 0), (state.batch_bytes or 0) / 2**20)
    for (pid, own), loader in trace.loaders.items():
        yield rows.Loader(
            **trace.identity(pid),
            loader=loader.loader,
            epoch=trace.who(pid).epoch,
            world_size=groups[pid].world_size if pid in groups else 1,
            num_workers=loader.num_workers,
            batch_size=loader.batch_size,
            length=loader.length,
            threads=loader.threads,
            cores=trace.run.host_cores[pid // NODE],
            replicas=loader.replicas,
            split_length=loader.split_length,
            expected_batches=loader.expected_batches,
            stream=loader.stream,
            persistent=loader.persistent,
            shuffles=loader.shuffles,
            draws=loader.draws,
            chooses=loader.chooses,
            drops_last=loader.drops_last,
            own_ids=loader.own_ids,
            reads_rank=loader.reads_rank,
            ddp=pid in models,
            joins=pid in joins,
            where=_where(loader, trace),
            dataset=loader.dataset,
            samplers=loader.samplers,
            method_origin=loader.method_origin,
            digest=loader.digest,
            subset_of=loader.subset_of,
            gpu_tensors=loader.gpu_tensors,
            prefetch_factor=loader.prefetch_factor,
            pin_memory=loader.pin_memory,
            in_order=loader.in_order,
            batch_mib=sizes.get((pid, own)),
            framework=loader.framework,
            handles=loader.handles,
            may_be_random=loader.may_be_random,
        )


def _where(loader: events.Loader, trace: Trace) -> str | None:
    """The line that built a loader, with its callers if other loaders come from that line too."""
    if trace.meta["settings"].get("dataset", "").endswith(PACKED):
        return "your DataLoader"
    if not loader.lines:
        return None
    first, *callers = loader.lines
    others = [other.lines for other in trace.loaders.values() if other.lines[:1] == [first]]
    shared = any(lines != loader.lines for lines in others)
    return f"{first} (called from {', '.join(callers)})" if shared and callers else first


def large_objects(trace: Trace) -> Iterator[rows.LargeObject]:
    """The largest objects of each dataset, estimated from a few of their items."""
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
    """What each worker (or rank without workers) showed in the first batches of an epoch."""
    found: dict[tuple[int, int, int], rows.Reader] = {}

    def reader(pid: int, rank_pid: int, loader: int, own: int) -> rows.Reader | None:
        """From the rank's own numbers for its loader and its pass."""
        epoch, loader = (
            trace.epoch_number(rank_pid, loader, own),
            trace.loader_number(rank_pid, loader),
        )
        if epoch is None:
            return None
        worker = trace.who(pid).worker
        new = rows.Reader(**trace.identity(pid), loader=loader, epoch=epoch, worker=worker)
        return found.setdefault((pid, loader, epoch), new)

    def of(event: events.FirstSamples | events.States) -> rows.Reader | None:
        if event.loader is not None and event.epoch is not None:
            return reader(event.pid, event.pid, event.loader, event.epoch)
        if (started := trace.who(event.pid).started_in) is None:
            return None
        return reader(event.pid, started[0], started[1], started[2] + (event.nth or 0))

    for first in trace.all(events.FirstSamples):
        if row := of(first):
            row.first_indices = row.first_indices or first.batch
            row.fingerprints += first.fingerprints
    for states in trace.all(events.States):
        if row := of(states):
            row.generators, row.files = states.generators, states.files
            row.reseeds, row.reorders, row.locks = states.reseeds, states.reorders, states.locks
    return found.values()
