"""Joins the runs that `labkit watch` made on the nodes of one job into one run."""

from collections.abc import Mapping
from typing import Any

from labkit.measure.records.run import NODE, Meta, Run, typed
from labkit.probe.events import JoinedGroup

_JOB_VARIABLES = ("TORCHELASTIC_RUN_ID", "MASTER_ADDR", "MASTER_PORT")
_CLOCK_SLACK_S = 120


def merge(runs: list[Run]) -> list[Run]:
    """Return the runs, with those joined whose ranks were in one group at one time."""
    jobs: list[list[Run]] = []
    partial: list[tuple[list[Run], list[JoinedGroup]]] = []
    for run in runs:
        ranks = [
            typed(record, JoinedGroup, run.id)
            for record in run.events
            if record["event"] == JoinedGroup.NAME
        ]
        if (
            not run.watched
            or not ranks
            or len({event.rank for event in ranks}) >= ranks[0].world_size
        ):
            jobs.append([run])
            continue
        fitting = [(job, known) for job, known in partial if _fits(ranks, known)]
        if fitting:
            job, known = min(fitting, key=lambda pair: abs(pair[1][0].t - ranks[0].t))
            job.append(run)
            known += ranks
        else:
            jobs.append([run])
            partial.append((jobs[-1], ranks))
    return [job[0] if len(job) == 1 else _join(job) for job in jobs]


def _fits(ranks: list[JoinedGroup], known: list[JoinedGroup]) -> bool:
    """Return whether a run's ranks are further ranks of the group that others are known to be in."""
    first = ranks[0]
    other = known[0]
    return (
        first.world_size == other.world_size
        and all(first.environment.get(v) == other.environment.get(v) for v in _JOB_VARIABLES)
        and abs(first.t - other.t) < _CLOCK_SLACK_S
        and not {event.rank for event in ranks} & {event.rank for event in known}
    )


def _join(parts: list[Run]) -> Run:
    """Return one run from those of a job's nodes."""
    worst = next((part.meta for part in parts if part.meta["status"] != "ok"), parts[0].meta)
    meta: Meta = {
        **worst,
        "run_id": parts[0].id,
        "began": min(part.meta["began"] for part in parts),
        "nodes": [part.meta["machine"] for part in parts],
        "nodes_gpu_before": [part.meta["gpu_before"] for part in parts],
    }
    meta["nodes_host_cores"] = [_host_cores(part, parts) for part in parts]
    meta["log_full"] = any(part.meta.get("log_full") for part in parts)
    for part in parts:
        if "incomplete" in part.meta:
            meta["incomplete"] = part.meta["incomplete"]
        if "going_on" in part.meta:
            meta["going_on"] = part.meta["going_on"]
    loads = [_others_load(part, parts) for part in parts if "other_load_cores" in part.meta]
    if loads:
        meta["other_load_cores"] = max(loads)
    stops = [p.meta["began"] + p.meta["stopped_s"] for p in parts if "stopped_s" in p.meta]
    if stops:
        meta["stopped_s"] = min(stops) - meta["began"]
    events = [
        _shift(event, node * NODE) for node, part in enumerate(parts) for event in part.events
    ]
    memory = [
        _shift({**sample, "node": node}, node * NODE)
        for node, part in enumerate(parts)
        for sample in part.memory
    ]
    return Run(meta, events, memory)


def _on_its_host(part: Run, parts: list[Run]) -> list[Meta]:
    host = part.meta["machine"]["host"]
    return [other.meta for other in parts if other.meta["machine"]["host"] == host]


def _others_load(part: Run, parts: list[Run]) -> float:
    """Return the cores that others used on a part's host. Its own figure counts the job's other parts."""
    siblings = [meta for meta in _on_its_host(part, parts) if meta is not part.meta]
    return max(0.0, part.meta["other_load_cores"] - sum(m.get("load_cores", 0) for m in siblings))


def _host_cores(part: Run, parts: list[Run]) -> int:
    """Return the cores of all parts on one's host. Slurm may give each task cores of its own."""
    together = _on_its_host(part, parts)
    cpus = {cpu for meta in together for cpu in meta.get("cpus", ())}
    allowed = sum(meta["machine"]["cores"] for meta in together)
    return min(len(cpus), allowed) or part.meta["machine"]["cores"]


def _shift(record: Mapping[str, Any], by: int) -> Any:
    """Return the same record with every pid in it made unique to its node."""
    moved = dict(record)
    for key in ("pid", "parent", "worker_pid"):
        if key in record:
            moved[key] += by
    if "workers" in record:
        moved["workers"] = [pid + by for pid in record["workers"]]
    for key in ("processes", "components", "kinds"):
        if key in record:
            moved[key] = {str(int(pid) + by): value for pid, value in record[key].items()}
    if "kinds" in record:
        moved["kinds"] = {pid: [kind, of + by] for pid, (kind, of) in moved["kinds"].items()}
    if "gpu" in record:
        devices = [_shift(device, by) for device in record["gpu"]["devices"]]
        moved["gpu"] = {**record["gpu"], "devices": devices}
    return moved
