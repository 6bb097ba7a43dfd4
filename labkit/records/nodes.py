"""Joins the runs that `labkit watch` made on the nodes of one job into one run."""

from collections.abc import Mapping
from typing import Any

from labkit.probe.events import JoinedGroup
from labkit.records.run import NODE, Meta, Run, typed

_JOB_VARIABLES = ("TORCHELASTIC_RUN_ID", "MASTER_ADDR", "MASTER_PORT")
_CLOCK_SLACK_S = 120


def merge(runs: list[Run]) -> list[Run]:
    """Runs belong together if their ranks joined one group at one time and no rank is in two."""
    jobs: list[list[Run]] = []
    partial: list[tuple[list[Run], list[JoinedGroup]]] = []
    for run in runs:
        ranks = [
            typed(record, JoinedGroup, run.id)
            for record in run.events
            if record["event"] == JoinedGroup.NAME
        ]
        if not run.watched or not ranks or len(ranks) >= ranks[0].world_size:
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
    one, other = ranks[0], known[0]
    return (
        one.world_size == other.world_size
        and all(one.environment.get(v) == other.environment.get(v) for v in _JOB_VARIABLES)
        and abs(one.t - other.t) < _CLOCK_SLACK_S
        and not {event.rank for event in ranks} & {event.rank for event in known}
    )


def _join(parts: list[Run]) -> Run:
    worst = next((part.meta for part in parts if part.meta["status"] != "ok"), parts[0].meta)
    meta: Meta = {
        **worst,
        "run_id": parts[0].id,
        "began": min(part.meta["began"] for part in parts),
        "nodes": [part.meta["machine"] for part in parts],
        "nodes_gpu_before": [part.meta["gpu_before"] for part in parts],
    }
    for part in parts:
        if "incomplete" in part.meta:
            meta["incomplete"] = part.meta["incomplete"]
    events = [_shift(e, node * NODE) for node, part in enumerate(parts) for e in part.events]
    memory = [
        _shift({**sample, "node": node}, node * NODE)
        for node, part in enumerate(parts)
        for sample in part.memory
    ]
    return Run(meta, events, memory)


def _shift(record: Mapping[str, Any], by: int) -> Any:
    """The same record with every pid in it made unique to its node."""
    moved = dict(record)
    for key in ("pid", "parent", "worker_pid"):
        if key in record:
            moved[key] += by
    for key in ("processes", "components", "kinds"):
        if key in record:
            moved[key] = {str(int(pid) + by): value for pid, value in record[key].items()}
    if "kinds" in record:
        moved["kinds"] = {pid: [kind, of + by] for pid, (kind, of) in moved["kinds"].items()}
    if "gpu" in record:
        devices = [_shift(device, by) for device in record["gpu"]["devices"]]
        moved["gpu"] = {**record["gpu"], "devices": devices}
    return moved
