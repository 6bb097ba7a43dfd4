"""A run in one row: its headline figures, why any is missing, and what to know when reading it."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

from labkit.tables import gpu, loading, memory
from labkit.tables.columns import MEASURES, MEMORY
from labkit.tables.loading import median
from labkit.tables.trace import Row, Trace

WARM_NOTE = (
    "Warm launcher: the ranks share torch's memory with a process outside the job. Worker USS and "
    "start-up times are those of a normal start; rank memory, RSS and PSS are not."
)
WORKER_GONE = (
    "A worker ended without an error of its own. It was killed, perhaps for lack of memory, or it "
    "crashed."
)
STAND_IN_NOTE = "Stand-in device: processes and source lines are measured, GPU memory is not."


def describe_machine(machine: Row, gpus: Row) -> str:
    """`gpus` is a reading of NVML, in which the parts of a MIG device share its index."""
    names = Counter({device["index"]: device["name"] for device in gpus["devices"]}.values())
    cards = [
        f"{f'{count} × ' if count > 1 else ''}{name or 'GPU'}" for name, count in names.items()
    ]
    label = (
        "{system}, {processor}, {cores} cores, {memory_gib:g} GiB, Python {python}, torch {torch}"
    )
    return ", ".join([label.format(**machine), *cards])


def errors(trace: Trace) -> Iterator[Row]:
    """Exceptions, the likeliest cause first: a rank that lost its peer is only a witness."""
    for event in sorted(trace.events["error"], key=lambda e: (e["cause"] == "peer", e["t"])):
        limit = fix = None
        if event["cause"] == "open-files":
            limit = f"the limit of {event.get('open_file_limit', 'this system on')} open files"
            fix = (
                "Each tensor that passes between processes holds a file open. Keep one large "
                "tensor in a dataset, not many small ones, and keep batch.clone(), not the batch. "
                f"Or raise the limit with `ulimit -n {max(4096, 4 * event.get('open_file_limit', 0))}`."
            )
        elif event["cause"] == "shared-memory":
            size = event.get("shared_memory_mib")
            limit = f"the {size:,.0f} MiB of shared memory in /dev/shm" if size else "shared memory"
            fix = (
                "Lower batch_size, num_workers or prefetch_factor, or enlarge /dev/shm "
                "(in Docker: --shm-size=2g)."
            )
        elif event["cause"] == "disk":
            limit, fix = "the space on a disk", "Free some space, or set TMPDIR to another disk."
        yield {**trace.who(event["pid"]), **event, "limit": limit, "fix": fix}


def rows(trace: Trace) -> Iterator[Row]:
    meta, settings = trace.meta, trace.meta["settings"]
    main = {epoch["loader"] for epoch in trace.main_epochs}
    loaders = [row for row in trace.loaders.values() if row["loader"] in main]
    workers = [row for row in loading.workers(trace) if settings or row["loader"] in main]
    gpu_mib, gpu_remark = gpu.total(trace)
    load, cores = meta.get("other_load_cores"), meta["machine"]["cores"]
    row: Row = {
        "ranks": len({p["rank"] for p in trace.processes.values() if p["role"] == "rank"}) or None,
        "num_workers": max((loader["num_workers"] for loader in loaders), default=None),
        **settings,
        **{key: meta.get(key) for key in ("status", "device_used", "command", "source", "repeat")},
        **{key: meta.get(key) for key in ("wall_s", "exit_code", "other_load_cores")},
        "jobs_at_once": meta.get("jobs_at_once", 1),
        "start_method_used": workers[0]["start_method"] if workers else None,
        "default_start_method": loaders[0]["default_method"] if loaders else None,
        "host": ", ".join(dict.fromkeys(m["host"] for m in meta.get("nodes", [meta["machine"]]))),
        "machine": describe_machine(meta["machine"], meta["gpu_before"]),
        "recorded": meta.get("recorded", False),
        "busy": None
        if load is None or "jobs_at_once" in meta
        else load > max(cores / 4, 1 / meta["wall_s"]),
        "cuda_processes": len({r["pid"] for r in gpu.contexts(trace)}) if trace.epochs else None,
        "gpu_mib": gpu_mib,
        "error": _error(trace),
        **_start_up(trace),
        **_memory(trace, main),
        **_speed(trace),
    }
    if settings.get("launcher") == "python":
        row["ranks"] = 1
    missing = defaultdict(list)
    for column in MEASURES:
        if row.get(column) is None:
            missing[gpu_remark if column == "gpu_mib" else _why(column, row, trace)].append(column)
    row["missing"] = "\n".join(f"{', '.join(names)}: {why}" for why, names in missing.items())
    row["notes"] = "\n".join(
        [*_notes(row, trace), *([gpu_remark] if gpu_mib and gpu_remark else [])]
    )
    yield row


def _error(trace: Trace) -> str | None:
    meta = trace.meta
    if meta["status"] in ("ok", "running"):
        return None
    parts = [meta.get("error")]
    first = next(errors(trace), None) if meta["status"] == "failed" else None
    if first:
        parts.append(first["text"].rstrip())
        parts.append(first["limit"] and f"The run exhausted {first['limit']}. {first['fix']}")
        parts.append(WORKER_GONE if first["cause"] == "worker-gone" else None)
    elif not meta.get("error"):
        code = meta.get("exit_code") or 0
        ending = f"was killed by signal {-code}" if code < 0 else f"exited with code {code}"
        parts += [trace.run.output[-4000:].strip(), f"The command {ending}."]
    return "\n".join(filter(None, parts))


def _slowest(rows: list[Row], column: str) -> Any:
    return max((row[column] for row in rows if row.get(column) is not None), default=None)


def _start_up(trace: Trace) -> Row:
    by_epoch = defaultdict(list)
    for row in loading.startup(trace, trace.main_epochs):
        by_epoch[row["epoch"]].append(row)
    first = by_epoch.pop(0, [])
    return {
        **{name: _slowest(first, name) for name in ("iter_s", "first_batch_s", "pickle_bytes")},
        "later_first_batch_s": median(
            _slowest(rows, "first_batch_s") for rows in by_epoch.values()
        ),
        "shutdown_s": _slowest(trace.main_epochs, "shutdown_s"),
    }


def _memory(trace: Trace, main: set[int]) -> Row:
    present = [row for row in memory.processes(trace) if row["in_total"]]
    workers = [row for row in present if row["role"] == "worker" and row["loader"] in main]
    ranks = [row for row in present if row["role"] == "rank"]
    figures = [sizes for sample in trace.headline for sizes in sample["processes"].values()]
    totals = [
        sum(sizes[spot] for sizes in figures) if figures and figures[0][spot] is not None else None
        for spot in (0, 1)
    ]
    return {
        **{f"worker_{name}": median(row.get(name) for row in workers) for name in MEMORY},
        **{
            f"rank_{name}": median(row.get(name) for row in ranks)
            for name in ("rss_mib", "uss_mib")
        },
        "total_rss_mib": totals[0],
        "total_pss_mib": totals[1],
    }


def _speed(trace: Trace) -> Row:
    """Speed from the moment every rank has its first batch, so start-up is not counted twice."""
    by_epoch = defaultdict(list)
    for epoch in trace.main_epochs:
        if epoch["role"] == "rank" and epoch.get("first_batch"):
            by_epoch[epoch["epoch"]].append(epoch)
    seconds = samples = steps = waited = 0.0
    for ranks in by_epoch.values():
        end = max(rank["t"] - rank["held_s"] for rank in ranks)
        seconds += end - _slowest(ranks, "first_batch")
        samples += sum(rank["samples"] for rank in ranks)
        steps += _slowest(ranks, "batches")
        waited += _slowest(ranks, "wait_s")
    if seconds <= 0:
        return {}
    return {
        "samples_per_s": samples / seconds,
        "steps_per_s": steps / seconds,
        "step_s": seconds / steps,
        "data_wait_s": waited,
    }


def _why(column: str, row: Row, trace: Trace) -> str:
    gaps = trace.meta["memory_gaps"]
    if not row["num_workers"] and column.startswith(("worker_", "pickle", "shutdown")):
        return "there are no workers"
    for figure, word in (("pss", "_pss"), ("uss", "_uss"), ("anonymous", "_anon")):
        if figure in gaps and word in column:
            return gaps[figure]
    if not trace.epochs and row["status"] == "ok":
        return "no DataLoader was iterated"
    if column == "later_first_batch_s" and row["status"] == "ok":
        return "there was only one epoch"
    if row["status"] != "ok":
        return "the run ended before it could be measured"
    return "no epoch ran to its end" if not trace.headline else "this system does not report it"


def _notes(row: Row, trace: Trace) -> Iterator[str]:
    if row["recorded"]:
        yield f"Recorded on another machine, not measured now: {row['machine']}."
    if row.get("launcher") == "warm":
        yield WARM_NOTE
    if row["device_used"] == "stand-in":
        yield STAND_IN_NOTE
    if row["busy"]:
        yield "The machine was busy with other work, so times are too long."
    if trace.events["probe_fault"]:
        fault = trace.events["probe_fault"][0]
        yield f"Part of the probe failed ({fault['type']} at {fault['where']}); some checks did not run."
    if trace.meta.get("log_full"):
        yield "The event log filled up, so only the run's earlier epochs were recorded."
