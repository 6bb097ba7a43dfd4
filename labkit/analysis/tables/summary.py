"""A run in one row: its figures, why any is missing, and what to know when reading it."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import TypeVar

from labkit.analysis.tables import errors, gpu, loading, memory, rows, waiting
from labkit.analysis.tables.loading import median
from labkit.analysis.tables.trace import Trace
from labkit.experiment import PACKED
from labkit.host.gpu import Reading
from labkit.host.machine import Machine
from labkit.probe import events

N = TypeVar("N", int, float)
WARM_NOTE = (
    "Warm launcher: the ranks share torch's memory with a process outside the job. Worker USS and "
    "start-up times are those of a normal start; rank memory, RSS and PSS are not."
)
BUSY_NOTE = "The machine was busy with other work, so times are too long."
STAND_IN_NOTE = "Stand-in device: processes and source lines are measured, GPU memory is not."


def describe_machine(machine: Machine, gpus: Reading) -> str:
    """In a reading of NVML, the parts of a MIG device share its index."""
    names = Counter({device["index"]: device["name"] for device in gpus["devices"]}.values())
    cards = [
        f"{f'{count} × ' if count > 1 else ''}{name or 'GPU'}" for name, count in names.items()
    ]
    label = (
        "{system}, {processor}, {cores} cores, {memory_gib:g} GiB, Python {python}, torch {torch}"
    )
    return ", ".join([label.format(**machine), *cards])


def summary(trace: Trace) -> Iterator[rows.Summary]:
    meta, main = trace.meta, {epoch.loader for epoch in trace.main_epochs}
    loaders = [loader for loader in trace.loaders.values() if loader.loader in main]
    workers = [w for w in loading.workers(trace) if not trace.run.watched or w.loader in main]
    settings = {
        "ranks": len({who.rank for who in trace.processes.values() if who.role == "rank"}) or None,
        "num_workers": max((loader.num_workers for loader in loaders), default=None),
        **meta["settings"],
    }
    if settings.get("launcher") == "python":
        settings["ranks"] = 1
    if settings.get("dataset", "").endswith(PACKED):
        settings["samples"] = loaders[0].length if loaders else None
    measures = rows.Measures(cuda_processes=gpu.count(trace) if trace.epochs else None)
    measures.gpu_mib, gpu_remark = gpu.total(trace)
    _add_start_up(measures, trace, main)
    _add_memory(measures, trace, main)
    _add_speed(measures, trace)
    row = rows.Summary(
        status=meta["status"],
        settings=settings,
        repeat=meta.get("repeat"),
        jobs_at_once=meta.get("jobs_at_once", 1),
        start_method_used=workers[0].start_method if workers else None,
        default_start_method=loaders[0].default_method if loaders else None,
        device_used=meta.get("device_used"),
        measures=measures,
        wall_s=meta.get("wall_s"),
        other_load_cores=meta.get("other_load_cores"),
        exit_code=meta.get("exit_code"),
        busy=_busy(trace),
        recorded=meta.get("recorded", False),
        command=meta.get("command"),
        source=meta.get("source"),
        host=", ".join(dict.fromkeys(machine["host"] for machine in trace.run.machines)),
        machine=describe_machine(meta["machine"], meta["gpu_before"]),
        error=errors.failure(trace),
    )
    missing = defaultdict(list)
    for column, value in vars(measures).items():
        if value is None:
            missing[gpu_remark if column == "gpu_mib" else _why(column, row, trace)].append(column)
    row.missing = "\n".join(f"{', '.join(names)}: {why}" for why, names in missing.items())
    estimated = [gpu_remark] if measures.gpu_mib and gpu_remark else []
    row.notes = "\n".join([*_notes(row, trace), *estimated])
    yield row


def _busy(trace: Trace) -> bool | None:
    meta = trace.meta
    if "other_load_cores" not in meta or "wall_s" not in meta or "jobs_at_once" in meta:
        return None
    return meta["other_load_cores"] > max(meta["machine"]["cores"] / 4, 1 / meta["wall_s"])


def _most(values: Iterable[N | None]) -> N | None:
    return max((value for value in values if value is not None), default=None)


def _add_start_up(measures: rows.Measures, trace: Trace, main: set[int]) -> None:
    """Each figure is the slowest rank's."""
    first, by_epoch = [], defaultdict(list)
    for one, row in zip(trace.all_passes, loading.startup(trace), strict=True):
        if row.loader in main and one.iter.epoch == 0:
            first.append(row)  # Even a mere look, since that is where the script first waits.
        elif row.loader in main and row.epoch:
            by_epoch[row.epoch].append(row)
    measures.iter_s = _most(row.iter_s for row in first)
    measures.first_batch_s = _most(row.first_batch_s for row in first)
    measures.pickle_bytes = _most(row.pickle_bytes for row in first)
    measures.later_first_batch_s = median(
        _most(row.first_batch_s for row in ranks) for ranks in by_epoch.values()
    )
    measures.shutdown_s = _most(epoch.shutdown_s for epoch in trace.main_epochs)


def _add_memory(measures: rows.Measures, trace: Trace, main: set[int]) -> None:
    present = [row for row in memory.processes(trace) if row.in_total]
    workers = [row.sizes for row in present if row.role == "worker" and row.loader in main]
    ranks = [row.sizes for row in present if row.role == "rank"]
    measures.worker_rss_mib = median(sizes.rss_mib for sizes in workers)
    measures.worker_pss_mib = median(sizes.pss_mib for sizes in workers)
    measures.worker_uss_mib = median(sizes.uss_mib for sizes in workers)
    measures.worker_private_anon_mib = median(sizes.private_anon_mib for sizes in workers)
    measures.rank_rss_mib = median(sizes.rss_mib for sizes in ranks)
    measures.rank_uss_mib = median(sizes.uss_mib for sizes in ranks)
    figures = [one for sample in trace.summary_samples for one in sample["processes"].values()]
    measures.total_rss_mib = sum(rss for rss, _, _, _ in figures) or None
    measures.total_pss_mib = sum(pss or 0 for _, pss, _, _ in figures) or None
    if all(sizes.uss_mib is not None for sizes in (*ranks, *workers)):
        measures.total_uss_mib = sum(row.sizes.uss_mib or 0 for row in present) or None
    if peaks := memory.peaks(trace):
        measures.peak_mib = sum(peak.total for peak in peaks)
        measures.queued_mib = sum(peak.queued for peak in peaks)


def _add_speed(measures: rows.Measures, trace: Trace) -> None:
    """Speed from the moment every rank has its first batch, so start-up is not counted twice.

    By then each worker has read a batch. So that a short epoch does not get those for nothing, it
    takes at least as long as its readers need for all of its batches.
    """
    by_epoch = defaultdict(list)
    reading_s: defaultdict[int | None, float] = defaultdict(float)
    read_s = {
        loader: _read_s(trace, fetches) for loader, fetches in waiting.by_loader(trace).items()
    }
    for epoch in trace.main_epochs:
        state, progress = epoch.state, epoch.progress
        if trace.who(epoch.pid).role == "rank" and state and progress and state.first_batch:
            end = progress.t - state.held_s
            if not state.ended and progress.batches > 1:  # Its last step was not timed.
                end += (end - state.first_batch) / (progress.batches - 1)
            first, each_s = state.first_batch, read_s.get(epoch.loader, 0)
            about = trace.loaders.get((epoch.pid, epoch.iter.loader))
            if about and about.num_workers:
                own_s = each_s * progress.batches / min(about.num_workers, progress.batches)
                reading_s[epoch.number] = max(reading_s[epoch.number], own_s)
            else:
                end += each_s  # The rank read its first batch itself, before the clock started.
            by_epoch[epoch.number].append((first, end, progress))
    seconds = samples = steps = waited = 0.0
    for ranks in by_epoch.values():
        seconds += max(end for _, end, _ in ranks) - max(first for first, _, _ in ranks)
        samples += sum(progress.samples for _, _, progress in ranks)
        steps += max(progress.batches for _, _, progress in ranks)
        waited += max(progress.wait_s for _, _, progress in ranks)
    if seconds > 0:
        seconds = max(seconds, sum(reading_s.values()))
        measures.samples_per_s, measures.steps_per_s = samples / seconds, steps / seconds
        measures.step_s, measures.data_wait_s = seconds / steps, waited
    if pace := waiting.pace(trace, trace.main_epochs):
        measures.wait_share = pace.wait_share
    measures.gpu_busy_share = gpu.busy_share(trace)


def _read_s(trace: Trace, fetches: list[events.Fetches]) -> float:
    """Return what reading a batch takes. A reader's first may be slow, and is part of start-up."""
    effort, readers = waiting.effort(fetches), {event.pid for event in fetches}
    if effort is None:
        return 0
    first = trace.by_pid(events.FirstFetch)
    firsts = [first[pid].t - first[pid].began for pid in readers & first.keys()]
    read_s = min(effort.usual_s, effort.seconds / effort.batches)
    if firsts and effort.batches >= 2 * len(firsts):  # The mean also counts rare slow batches.
        read_s = max(read_s, (effort.seconds - sum(firsts)) / (effort.batches - len(firsts)))
    return read_s


def _why(column: str, row: rows.Summary, trace: Trace) -> str:
    gaps = trace.meta["memory_gaps"]
    if not row.settings["num_workers"] and column.startswith(("worker_", "pickle", "shutdown")):
        return "there are no workers"
    for figure, word in (("pss", "_pss"), ("uss", "_uss"), ("anonymous", "_anon")):
        if figure in gaps and word in column:
            return gaps[figure]
    if column in ("queued_mib", "peak_mib") and ("pss" in gaps or trace.run.memory):
        return gaps.get("pss", "this run was made before labkit measured it")
    if column == "gpu_busy_share":
        used = row.measures.cuda_processes and row.device_used != "stand-in"
        return "no reading of it fell within an epoch" if used else "the run used no GPU"
    if column == "wait_share" and trace.epochs and row.status == "ok":
        return "no pass over the loader gave a second batch"
    if "incomplete" in trace.meta:
        return "the record is incomplete"
    if row.status != "ok":
        return "the run ended before it could be measured"
    if not trace.epochs:
        return "no DataLoader was iterated"
    if column == "later_first_batch_s":
        return "there was only one epoch"
    if "_uss" in column and trace.summary_samples and trace.meta["machine"]["system"] == "macOS":
        return "on macOS each process must give it, which needs psutil in the script's Python"
    return "this system does not report it" if trace.summary_samples else "no epoch ran to its end"


def _notes(row: rows.Summary, trace: Trace) -> Iterator[str]:
    if row.recorded:
        yield f"Recorded on another machine, not measured now: {row.machine}."
    if row.settings.get("launcher") == "warm":
        yield WARM_NOTE
    if row.device_used == "stand-in":
        yield STAND_IN_NOTE
    yield from trace.meta.get("notes", ())
    if row.busy and not trace.meta.get("told_busy"):
        yield BUSY_NOTE
    for fault in trace.all(events.ProbeFault)[:1]:
        yield f"Part of the probe failed ({fault.type} at {fault.where}); some checks did not run."
    if reason := trace.meta.get("incomplete"):
        yield f"The record is incomplete, as {reason}."
    left = trace.meta.get("left_running")
    if going_on := trace.meta.get("going_on"):
        yield (
            f"The command left these running, and they go on unrecorded: {', '.join(going_on)}. "
            "To record them too, end a launch script with `wait`, or raise `--grace`."
        )
    elif left:
        yield f"Still running after the command had exited, and waited for: {', '.join(left)}."
    if trace.meta.get("killed") and (left or "stopped_s" in trace.meta):
        yield "A process was killed at the end of its grace. `--grace` (in Python, `grace=`) gives it longer."
    if trace.meta.get("log_full"):
        yield "The event log filled up, so only the run's earlier epochs were recorded."
