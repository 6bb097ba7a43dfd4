"""The tables about host memory: per process, over time, by component and by stage."""

from collections.abc import Iterator
from typing import NamedTuple

from labkit.analysis.tables import gpu, rows
from labkit.analysis.tables.trace import Trace
from labkit.host.memory import Component, Figures
from labkit.probe import events
from labkit.records.run import NODE, Sample


def _sizes(figures: Figures) -> rows.Sizes:
    rss, pss, uss, anonymous = figures
    return rows.Sizes(rss_mib=rss, pss_mib=pss, uss_mib=uss, private_anon_mib=anonymous)


def _settled(trace: Trace) -> dict[int, Sample]:
    """Each process's best sample: the summary's, else its last end of epoch, else its last at all.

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
    best, uses, own = _settled(trace), gpu.uses(trace), trace.by_pid(events.OwnMemory)
    latest = _latest_components(trace)
    in_total = {int(pid) for sample in trace.summary_samples for pid in sample["processes"]}
    for pid, who in trace.processes.items():
        parts = latest[str(pid)][1] if str(pid) in latest else []
        heaps = [pss for kind, _, _, pss in parts if kind == "heap"]
        row = rows.Process(
            **trace.identity(pid),
            worker=who.worker,
            loader=who.loader,
            epoch=who.epoch,
            parent_pid=None if who.parent is None else who.parent % NODE,
            heap_pss_mib=heaps[-1] if heaps else None,
            in_total=pid in in_total,
        )
        if sample := best.get(pid):
            row.sizes = _sizes(sample["processes"][str(pid)])
            row.gpu_mib = gpu.held_by(trace, sample, pid)
            row.measured = rows.Moment.END_OF_EPOCH if "hold" in sample else rows.Moment.LAST_SAMPLE
        if pid in own and row.sizes.uss_mib is None:
            row.sizes.uss_mib = own[pid].uss_mib
        if use := uses.get(pid):
            row.cuda_outcome, row.cuda_where, row.cuda_cause = use
            row.cuda_failed = use.outcome in ("error", "caught error")
        yield row


class Peak(NamedTuple):
    total: float
    queued: float
    unmapped: float


def peaks(trace: Trace) -> list[Peak]:
    """For each node, the moment at which the job took most."""

    def taken(sample: Sample) -> Peak:
        pss = sum(pss or 0 for _, pss, _, _ in sample["processes"].values())
        return Peak(pss + sample["unmapped"], sample["queued"], sample["unmapped"])

    nodes = trace.samples_by_node.values()
    found = [max(map(taken, own)) for own in nodes if all("queued" in sample for sample in own)]
    return found if len(found) == len(trace.run.machines) else []


def over_time(trace: Trace) -> Iterator[rows.Memory]:
    ends = {(pid // NODE, *own): one.number for (pid, *own), one in trace.passes.items()}
    for sample in trace.run.memory:
        for pid, figures in sample["processes"].items():
            yield rows.Memory(
                **trace.identity(int(pid)),
                worker=trace.who(int(pid)).worker,
                time_s=sample["t"] - trace.meta["began"],
                sizes=_sizes(figures),
                gpu_mib=gpu.held_by(trace, sample, int(pid)),
                epoch_end=ends.get((sample.get("node", 0), *sample["hold"]))
                if "hold" in sample
                else None,
            )


def _latest_components(trace: Trace) -> dict[str, tuple[float, list[Component]]]:
    samples = [*trace.run.memory, *trace.summary_samples]
    return {
        pid: (one["t"] - trace.meta["began"], parts)
        for one in samples
        for pid, parts in one.get("components", {}).items()
    }


def components(trace: Trace) -> Iterator[rows.Component]:
    for pid, (time_s, parts) in _latest_components(trace).items():
        identity, worker = trace.identity(int(pid)), trace.who(int(pid)).worker
        for kind, name, rss, pss in parts:
            yield rows.Component(
                **identity,
                worker=worker,
                kind=kind,
                name=name,
                rss_mib=rss,
                pss_mib=pss,
                time_s=time_s,
            )


def stages(trace: Trace) -> Iterator[rows.Stage]:
    """What each stage added to RSS. A forked process has no stages from before its fork."""
    before: dict[int, float] = {}
    for event in trace.all(events.Stage):
        rss, anonymous = event.rss_kib / 1024, event.anonymous_kib
        inherited = event.pid not in before and event.stage != "Python"
        yield rows.Stage(
            **trace.identity(event.pid),
            worker=trace.who(event.pid).worker,
            stage=event.stage,
            time_s=event.t - trace.meta["began"],
            rss_mib=rss,
            added_mib=None if inherited else rss - before.get(event.pid, 0),
            anonymous_mib=None if anonymous is None else anonymous / 1024,
        )
        before[event.pid] = rss
