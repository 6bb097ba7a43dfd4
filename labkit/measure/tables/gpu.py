"""Which processes used CUDA, by what the probe saw and what NVML reports."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from labkit.measure.host.gpu import Device
from labkit.measure.records.run import Sample
from labkit.measure.tables import rows
from labkit.measure.tables.trace import Trace
from labkit.probe import events

STAND_IN = "the stand-in device holds no GPU memory"


class Use(NamedTuple):
    """What came of a process's use of CUDA, with the line and the cause where they were seen."""

    outcome: rows.CudaOutcome
    where: str | None = None
    cause: rows.CudaCause | None = None


def uses(trace: Trace) -> dict[int, Use]:
    """Return what came of each process's use of CUDA, by pid."""
    with_context = {event.pid for event in trace.all(events.CudaContext)}
    with_context |= {pid for sample in trace.run.memory for _, pid, _ in entries(sample)}
    calls = defaultdict(list)
    for event in trace.all(events.CudaCall):
        calls[event.pid].append(event)
    refused = trace.by_pid(events.CudaRefused)
    found = {}
    for pid in {*with_context, *calls, *refused}:
        failures = [call for call in calls[pid] if call.failed]
        fatal = [call for call in failures if call.fatal]
        outcome: rows.CudaOutcome
        if pid in with_context:
            outcome = "context"
            blamed = [call for call in calls[pid] if not call.failed]
        elif fatal or pid in refused:
            outcome = "error"
            blamed = fatal or calls[pid]
        else:
            outcome = "caught error" if failures else "no context"
            blamed = failures or calls[pid]
        found[pid] = Use(outcome, *_place(trace, blamed[-1])) if blamed else Use(outcome)
    return found


def _place(trace: Trace, call: events.CudaCall) -> tuple[str | None, rows.CudaCause]:
    """Return the line or the attribute behind a call to CUDA, and its cause."""
    who = trace.who(call.pid)
    if call.unpickling:
        loaders = (loader for loader in trace.loaders.values() if loader.loader == who.loader)
        paths = (path for loader in loaders for path in loader.gpu_tensors or ())
        return next(paths, call.where), rows.CudaCause.UNPICKLING
    again = who.role == "worker" and call.importing
    return call.where, rows.CudaCause.IMPORT if again else rows.CudaCause.OWN_CODE


def devices(sample: Sample | None) -> list[Device]:
    return sample["gpu"]["devices"] if sample and "gpu" in sample else []


def entries(sample: Sample) -> Iterator[tuple[Device, int, float | None]]:
    """Yield NVML's entries in a sample: the device, the pid and its MiB."""
    for device in devices(sample):
        for pid, mib in device["processes"].items():
            yield device, int(pid), mib


def held_by(sample: Sample, pid: int) -> float | None:
    sizes = [mib for _, listed, mib in entries(sample) if listed == pid]
    return sum(filter(None, sizes)) if sizes and None not in sizes else None


def why_no_memory(trace: Trace) -> str:
    """Return why a run has no figure for GPU memory, given that it has no real context."""
    if trace.meta.get("device_used") == "stand-in":
        return STAND_IN
    if trace.meta.get("device_used") == "cpu":
        return "the run used no GPU"
    reasons = [before["reason"] for before in trace.run.gpus_before]
    return (all(reasons) and reasons[0]) or "no process of the run was seen on a GPU"
