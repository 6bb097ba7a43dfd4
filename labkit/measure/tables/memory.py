"""The tables about host memory: per process, over time, by component and by stage."""

from collections.abc import Iterator

from labkit.measure.host.memory import Component
from labkit.measure.records.run import NODE, Sample, Total, total
from labkit.measure.tables import gpu, rows
from labkit.measure.tables.trace import Trace
from labkit.probe import events


def _sizes(sample: Sample, pid: int) -> rows.Sizes:
    rss, pss, uss, anonymous = sample["processes"][str(pid)]
    return rows.Sizes(rss_mib=rss, pss_mib=pss, uss_mib=uss, private_anon_mib=anonymous)


def _settled(trace: Trace) -> dict[int, Sample]:
    """Return each process's best sample: the summary's, else its last end of epoch, else its last at all.

    A worker counts only once it is ready, never while it imports.
    """
    ready = {pid: event.t for pid, event in trace.by_pid(events.WorkerReady).items()}
    holds = [sample for sample in trace.run.memory if "hold" in sample]
    best = {}
    for sample in [*trace.run.memory, *holds, *trace.summary_samples]:
        for pid in map(int, sample["processes"]):
            if trace.who(pid).role != "worker" or ready.get(pid, sample["t"]) < sample["t"]:
                best[pid] = sample
    return best


def processes(trace: Trace) -> Iterator[rows.Process]:
    """Yield a row for each process, with its memory and its use of CUDA."""
    best = _settled(trace)
    uses = gpu.uses(trace)
    latest = _latest_components(trace)
    in_total = {int(pid) for sample in trace.summary_samples for pid in sample["processes"]}
    for pid, who in trace.processes.items():
        parts = latest[str(pid)][1] if str(pid) in latest else []
        heaps = [pss for kind, _, _, pss in parts if kind == "heap"]
        row = rows.Process(
            **trace.with_worker(pid),
            loader=who.loader,
            epoch=who.epoch,
            parent_pid=None if who.parent is None else who.parent % NODE,
            heap_pss_mib=heaps[-1] if heaps else None,
            in_total=pid in in_total,
        )
        if sample := best.get(pid):
            row.sizes = _sizes(sample, pid)
            row.gpu_mib = gpu.held_by(sample, pid)
            row.measured = rows.Moment.END_OF_EPOCH if "hold" in sample else rows.Moment.LAST_SAMPLE
        if use := uses.get(pid):
            row.cuda_outcome, row.cuda_where, row.cuda_cause = use
            row.cuda_failed = use.outcome in ("error", "caught error")
        yield row


def peaks(trace: Trace) -> list[Total]:
    """Return each node's memory at the moment when it took most, or nothing if that is unknown."""
    measured = all("queued" in sample for sample in trace.run.memory)
    nodes = trace.samples_by_node.values()
    if trace.run.only_summary or not measured or len(nodes) < len(trace.run.machines):
        return []
    return [
        max(map(total, samples), key=lambda sums: (sums.taken, sums.queued)) for samples in nodes
    ]


def over_time(trace: Trace) -> Iterator[rows.Memory]:
    """Yield a row for each process in each sample."""
    epochs = {(pid // NODE, *key): pass_.number for (pid, *key), pass_ in trace.passes.items()}
    for sample in trace.run.memory:
        epoch_end = epochs.get((sample.get("node", 0), *sample.get("hold", ())))
        for pid in map(int, sample["processes"]):
            yield rows.Memory(
                **trace.with_worker(pid),
                time_s=sample["t"] - trace.meta["began"],
                sizes=_sizes(sample, pid),
                gpu_mib=gpu.held_by(sample, pid),
                epoch_end=epoch_end,
            )


def _latest_components(trace: Trace) -> dict[str, tuple[float, list[Component]]]:
    samples = [*trace.run.memory, *trace.summary_samples]
    return {
        pid: (sample["t"] - trace.meta["began"], parts)
        for sample in samples
        for pid, parts in sample.get("components", {}).items()
    }


def components(trace: Trace) -> Iterator[rows.Component]:
    """Yield a row for each component of each process, from its last detailed sample."""
    for pid, (time_s, parts) in _latest_components(trace).items():
        for kind, name, rss, pss in parts:
            yield rows.Component(
                **trace.with_worker(int(pid)),
                kind=kind,
                name=name,
                rss_mib=rss,
                pss_mib=pss,
                time_s=time_s,
            )


def stages(trace: Trace) -> Iterator[rows.Stage]:
    """Yield what each stage added to RSS. A forked process has no stages from before its fork."""
    before: dict[int, float] = {}
    for event in trace.all(events.Stage):
        rss = event.rss_kib / 1024
        anonymous = event.anonymous_kib
        inherited = event.pid not in before and event.stage != "Python"
        yield rows.Stage(
            **trace.with_worker(event.pid),
            stage=event.stage,
            time_s=event.t - trace.meta["began"],
            rss_mib=rss,
            added_mib=None if inherited else rss - before.get(event.pid, 0),
            anonymous_mib=None if anonymous is None else anonymous / 1024,
        )
        before[event.pid] = rss
