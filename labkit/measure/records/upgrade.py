"""Turns what an earlier release saved into today's records. No other module knows the difference.

Each step changes a run in memory, and does nothing to one that is up to date.
"""

from typing import Any

from labkit.experiment import SETTINGS
from labkit.measure.host import gpu
from labkit.measure.records.run import CUT_SHORT, Lack, Run

# If a new setting's default is not what earlier releases did, give their value here.
_EARLIER_SETTINGS = {name: setting.default for name, setting in SETTINGS.items()}


def upgrade_meta(meta: dict[str, Any]) -> dict[str, Any]:
    """Return a run's metadata with its mode, and with the settings that came later."""
    settings = meta.get("settings")
    if (
        isinstance(settings, dict)
        and settings
        and meta.get("mode") != "watch"
        and "command" not in meta
    ):
        return {"mode": "experiment", **meta, "settings": _EARLIER_SETTINGS | settings}
    return {"mode": "watch", **meta}


def upgrade_summary(row: dict[str, Any]) -> dict[str, Any]:
    """Return a row of a summary.csv with the settings that came later."""
    if row.get("command") or not row.get("launcher"):  # A user's script has no settings.
        return row
    return _EARLIER_SETTINGS | row | {"label": row.get("label") or ""}


def upgrade(run: Run) -> Run:
    """Bring a run's events and samples up to date, and note what its release did not record."""
    _notice_a_cut(run)
    _forget_strangers(run)
    _move_own_memory(run)
    _mark_fatal_cuda_calls(run)
    _mark_refused_workers(run)
    lacks: dict[Lack, bool] = {
        "collectives": any(start.get("probe", 1) < 3 for start in _events(run, "start")),
        "hangs": any(start.get("probe", 1) < 2 for start in _events(run, "start")),
        "loader settings": any("pin_memory" not in loader for loader in _events(run, "loader")),
        "open epochs": "records" not in run.meta,
        "queues": not run.meta["memory_gaps"] and any("queued" not in s for s in run.memory),
    }
    if any(lacks.values()):
        run.meta["lacks"] = [what for what, is_lacking in lacks.items() if is_lacking]
    return run


def _events(run: Run, *names: str) -> list[dict[str, Any]]:
    return [event for event in run.events if event["event"] in names]


def _notice_a_cut(run: Run) -> None:
    """Find a file that was cut short, in a run that does not count its records, by its holds."""
    if "records" in run.meta:
        return
    asked = {(hold["loader"], hold["epoch"]) for hold in _events(run, "hold") if "loader" in hold}
    served = {tuple(sample["hold"]) for sample in run.memory if "hold" in sample}
    if served - asked or (asked and not served and run.meta["status"] == "ok"):
        run.meta.setdefault("incomplete", CUT_SHORT)


def _forget_strangers(run: Run) -> None:
    """Leave only the run's own processes in its readings of NVML."""
    strangers = gpu.pids_in(run.meta["gpu_before"])
    for sample in run.memory:
        if "gpu" in sample and not all("others_mib" in d for d in sample["gpu"]["devices"]):
            sample["gpu"] = gpu.keeping_only(sample["processes"].keys() - strangers, sample["gpu"])


def _move_own_memory(run: Run) -> None:
    """Put the USS that a worker on macOS reported as it ended into its last samples."""
    for event in _events(run, "own_memory"):
        pid = str(event["pid"])
        samples = [sample["processes"] for sample in run.memory if pid in sample["processes"]]
        holds = [sample["processes"] for sample in run.memory if "hold" in sample]
        for processes in [*samples[-1:], *(hold for hold in holds if pid in hold)]:
            processes[pid] = processes[pid][0], None, event["uss_mib"], None


def _mark_fatal_cuda_calls(run: Run) -> None:
    """Take a failed CUDA call as uncaught if the run has any error, where the call does not say."""
    any_error = bool(_events(run, "error"))
    for call in _events(run, "cuda"):
        call.setdefault("fatal", any_error)


def _mark_refused_workers(run: Run) -> None:
    """Add an event for each forked worker that CUDA refused, where only its rank's error tells.

    If no worker's call was traced, the error must have come in place of the first batch, since a
    later one may be the rank's own.
    """
    traced = {call["pid"] for call in _events(run, "cuda")}
    fed = {state["pid"] for state in _events(run, "epoch", "progress") if state.get("batches")}
    for error in _events(run, "error"):
        if error.get("during") != "next" or "from_worker" in error:
            continue
        workers = [worker for worker in _events(run, "worker") if worker["pid"] == error["pid"]]
        refused = {worker["worker_pid"] for worker in workers if worker["start_method"] == "fork"}
        if error["cause"] == "cuda-fork":
            refused &= traced
        elif error["pid"] in fed or not error["text"].startswith("AcceleratorError"):
            continue
        refused -= {event["pid"] for event in _events(run, "cuda_refused")}
        run.events += [{"event": "cuda_refused", "pid": pid, "t": error["t"]} for pid in refused]
