"""A run in one row: its figures, why any is missing, and what to know when reading it."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple, TypeVar

from labkit.experiment import PACKED
from labkit.measure import footprint
from labkit.measure.host.gpu import Reading
from labkit.measure.host.machine import Machine
from labkit.measure.records.run import total
from labkit.measure.tables import errors, gpu, loading, memory, rows, syncing, waiting
from labkit.measure.tables.loading import median
from labkit.measure.tables.passes import Pass
from labkit.measure.tables.trace import Trace
from labkit.probe import events

N = TypeVar("N", int, float)
WARM_NOTE = (
    "Warm launcher: the ranks share torch's memory with a process outside the job. Worker USS and "
    "start-up times are those of a normal start; rank memory, RSS and PSS are not."
)
BUSY_NOTE = "The machine was busy with other work, so times are too long."
PRELOADED_NOTE = (
    "The forkserver imported the script, and with it torch, as it does from Python 3.13.8. Its workers "
    "share that torch."
)
STAND_IN_NOTE = "Stand-in device: processes and source lines are measured, GPU memory is not."


def describe_machine(machine: Machine, gpus: Reading) -> str:
    """Return a machine as one line of text. The parts of a MIG device count as one GPU."""
    names = Counter({device["index"]: device["name"] for device in gpus["devices"]}.values())
    cards = [
        f"{f'{count} × ' if count > 1 else ''}{name or 'GPU'}" for name, count in names.items()
    ]
    label = (
        "{system}, {processor}, {cores} cores, {memory_gib:g} GiB, Python {python}, torch {torch}"
    )
    return ", ".join([label.format(**machine), *cards])


def summary(trace: Trace) -> Iterator[rows.Summary]:
    """Yield the run's one row."""
    meta = trace.meta
    main = {epoch.loader for epoch in trace.main_epochs}
    loaders = [loader for loader in trace.loaders.values() if loader.loader in main]
    workers = [w for w in loading.workers(trace) if "command" not in meta or w.loader in main]
    settings = {
        "ranks": len({who.rank for who in trace.processes.values() if who.role == "rank"}) or None,
        "num_workers": max((loader.num_workers for loader in loaders), default=None),
        **meta["settings"],
    }
    if settings.get("launcher") == "python":
        settings["ranks"] = 1
    if settings.get("dataset", "").endswith(PACKED):
        settings["samples"] = loaders[0].length if loaders else None
    measures = rows.Measures()
    gpu_remark = _add_gpus(measures, trace)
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
    wall_s, others = meta.get("so_far", (meta.get("wall_s"), meta.get("other_load_cores")))
    if not wall_s or others is None or "jobs_at_once" in meta:
        return None
    return others > max(meta["machine"]["cores"] / 4, 1 / wall_s)


def _most(values: Iterable[N | None]) -> N | None:
    return max((value for value in values if value is not None), default=None)


def _add_gpus(measures: rows.Measures, trace: Trace) -> str | None:
    """Add the figures of the GPUs, and return why their memory is missing or how it was estimated."""
    measures.cuda_processes = 0 if trace.epochs else None
    if not any(use.outcome == "context" for use in gpu.uses(trace).values()):
        return gpu.why_no_memory(trace)
    from labkit.measure.tables import contexts  # A job on the CPU never loads this.

    if trace.epochs:
        measures.cuda_processes = contexts.count(trace)
    measures.gpu_busy_share = contexts.busy_share(trace)
    measures.gpu_mib, remark = contexts.total(trace)
    return remark


def _add_start_up(measures: rows.Measures, trace: Trace, main: set[int]) -> None:
    """Add the times of starting and stopping workers. Each is the slowest rank's."""
    first = []
    by_epoch = defaultdict(list)
    for pass_, row in zip(trace.all_passes, loading.startup(trace), strict=True):
        if row.loader in main and pass_.iter.epoch == 0:
            first.append(row)  # Even a mere peek, since that is where the script first waits.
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
    """Add the memory of the median worker and rank, and of the whole job."""
    present = [row for row in memory.processes(trace) if row.in_total]
    workers = [row.sizes for row in present if row.role == "worker" and row.loader in main]
    ranks = [row.sizes for row in present if row.role == "rank"]
    measures.worker_rss_mib = median(sizes.rss_mib for sizes in workers)
    measures.worker_pss_mib = median(sizes.pss_mib for sizes in workers)
    measures.worker_uss_mib = median(sizes.uss_mib for sizes in workers)
    measures.worker_private_anon_mib = median(sizes.private_anon_mib for sizes in workers)
    measures.rank_rss_mib = median(sizes.rss_mib for sizes in ranks)
    measures.rank_uss_mib = median(sizes.uss_mib for sizes in ranks)
    nodes = [total(sample) for sample in trace.summary_samples]
    measures.total_rss_mib = sum(node.rss for node in nodes) or None
    measures.total_pss_mib = sum(node.pss for node in nodes) or None
    if all(sizes.uss_mib is not None for sizes in (*ranks, *workers)):
        measures.total_uss_mib = sum(node.uss for node in nodes) or None
    if peaks := memory.peaks(trace):
        measures.peak_mib = sum(peak.taken for peak in peaks)
        measures.queued_mib = sum(peak.queued for peak in peaks)


def _add_speed(measures: rows.Measures, trace: Trace) -> None:
    """Add the speed from the moment every rank has its first batch, so start-up is not counted twice.

    By then each worker has read a batch. So that a short epoch does not get those for nothing, it
    takes at least as long as its readers need for all of its batches.
    """
    read_s = {
        loader: _read_s(trace, fetches) for loader, fetches in waiting.by_loader(trace).items()
    }
    by_epoch = defaultdict(list)
    for epoch in trace.main_epochs:
        if timing := _timing(trace, epoch, read_s.get(epoch.loader, 0)):
            by_epoch[epoch.number].append(timing)
    seconds = reading_s = samples = steps = waited_s = 0.0
    for ranks in by_epoch.values():
        seconds += max(rank.end for rank in ranks) - max(rank.first_batch for rank in ranks)
        reading_s += max(rank.reading_s for rank in ranks)
        samples += sum(rank.progress.samples for rank in ranks)
        steps += max(rank.progress.batches for rank in ranks)
        waited_s += max(rank.progress.wait_s for rank in ranks)
    if seconds > 0:
        seconds = max(seconds, reading_s)
        measures.samples_per_s = samples / seconds
        measures.steps_per_s = steps / seconds
        measures.step_s = seconds / steps
        measures.data_wait_s = waited_s
    if pace := waiting.pace(trace, trace.main_epochs):
        measures.wait_share = pace.wait_share
    if timed := syncing.syncing(trace):
        measures.sync_share = timed.share()


class _Timing(NamedTuple):
    """One rank's epoch."""

    first_batch: float
    end: float
    reading_s: float
    """What its workers need for all of its batches."""
    progress: events.Progress


def _timing(trace: Trace, epoch: Pass, read_s: float) -> _Timing | None:
    """Return when a rank's epoch began and ended, given the time that reading one batch takes."""
    state = epoch.state
    progress = epoch.progress
    if not (trace.who(epoch.pid).role == "rank" and state and progress and state.first_batch):
        return None
    end = progress.t - state.held_s
    if not state.ended and progress.batches > 1:  # Its last step was not timed.
        end += (end - state.first_batch) / (progress.batches - 1)
    loader = trace.loaders.get((epoch.pid, epoch.iter.loader))
    if not (loader and loader.num_workers):  # It read its first batch before the clock started.
        return _Timing(state.first_batch, end + read_s, 0, progress)
    reading_s = read_s * progress.batches / min(loader.num_workers, progress.batches)
    return _Timing(state.first_batch, end, reading_s, progress)


def _read_s(trace: Trace, fetches: list[events.Fetches]) -> float:
    """Return what reading a batch takes. A reader's first may be slow, and is part of start-up."""
    effort = waiting.effort(fetches)
    readers = {event.pid for event in fetches}
    if effort is None:
        return 0
    first = trace.by_pid(events.FirstFetch)
    firsts = [first[pid].t - first[pid].began for pid in readers & first.keys()]
    read_s = min(effort.usual_s, effort.seconds / effort.batches)
    if firsts and effort.batches >= 2 * len(firsts):  # The mean also counts rare slow batches.
        read_s = max(read_s, (effort.seconds - sum(firsts)) / (effort.batches - len(firsts)))
    return read_s


def _why(column: str, row: rows.Summary, trace: Trace) -> str:
    """Return why a figure is missing."""
    gaps = trace.meta["memory_gaps"]
    if not row.settings["num_workers"] and column.startswith(("worker_", "pickle", "shutdown")):
        return "there are no workers"
    for figure, word in (("pss", "_pss"), ("uss", "_uss"), ("anonymous", "_anon")):
        if figure in gaps and word in column:
            return gaps[figure]
    if column in ("queued_mib", "peak_mib") and ("pss" in gaps or trace.run.lacks("queues")):
        return gaps.get("pss", "this run was made before labkit measured it")
    if column == "gpu_busy_share":
        used = row.measures.cuda_processes and row.device_used != "stand-in"
        return "no reading of it fell within an epoch" if used else "the run used no GPU"
    if column == "sync_share":
        if all(group.world_size == 1 for group in trace.all(events.JoinedGroup)):
            return "there is only one rank"
        if trace.run.lacks("collectives"):
            return "this run was made before labkit measured it"
        return "no collective of all ranks was timed during an epoch"
    if column == "wait_share" and trace.epochs and row.status == "ok":
        return "no pass over the loader gave a second batch"
    if "incomplete" in trace.meta:
        return "the record is incomplete"
    if row.status == "running":
        return "the run has not got that far yet"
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
    """Yield what a reader of the run's figures should know."""
    if row.recorded:
        yield f"Recorded on another machine, not measured now: {row.machine}."
    if row.settings.get("launcher") == "warm":
        yield WARM_NOTE
    if row.device_used == "stand-in":
        yield STAND_IN_NOTE
    importers = {stage.pid for stage in trace.all(events.Stage) if stage.stage == "import torch"}
    preloaded = any(trace.who(pid).role == "forkserver" for pid in importers)
    if preloaded and footprint.preloads_the_script(trace.meta["machine"]["python"]):
        yield PRELOADED_NOTE
    yield from trace.meta.get("notes", ())
    if row.busy and not trace.meta.get("told_busy"):
        yield BUSY_NOTE
    if faults := trace.all(events.ProbeFault):
        yield f"Part of the probe failed ({faults[0].type} at {faults[0].where}); some checks did not run."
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
