"""Joins what the probe saw of CUDA with what NVML reports. Unknown stays unknown."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from labkit.analysis.tables import rows
from labkit.analysis.tables.trace import Trace
from labkit.host.gpu import Device, Reading
from labkit.probe import events
from labkit.records.run import NODE, Sample

STAND_IN = "the stand-in device holds no GPU memory"
FEW_TENSORS = 0.1  # A share of what a rank keeps on its main GPU.
Contexts = dict[int, events.CudaContext]  # One process's, by device.


class Use(NamedTuple):
    """What came of a process's use of CUDA, with the line and the cause where they were seen."""

    outcome: rows.CudaOutcome
    where: str | None = None
    cause: rows.CudaCause | None = None


def uses(trace: Trace) -> dict[int, Use]:
    with_context = {event.pid for event in trace.all(events.CudaContext)}
    with_context |= {pid for sample in trace.run.memory for _, pid, _ in _listed(trace, sample)}
    calls = defaultdict(list)
    for event in trace.all(events.CudaCall):
        calls[event.pid].append(event)
    refused = _refused_after_fork(trace, set(calls))
    any_error = bool(trace.all(events.Error))
    found = {}
    for pid in {*with_context, *calls, *refused}:
        failures = [call for call in calls[pid] if call.failed]
        # Runs from before `fatal` was stored do not say whether the script caught the error.
        fatal = [call for call in failures if (any_error if call.fatal is None else call.fatal)]
        outcome: rows.CudaOutcome
        if pid in with_context:
            outcome, blamed = "context", [call for call in calls[pid] if not call.failed]
        elif fatal or pid in refused:
            outcome, blamed = "error", fatal or calls[pid]
        else:
            outcome, blamed = "caught error" if failures else "no context", failures or calls[pid]
        found[pid] = Use(outcome, *_place(trace, blamed[-1])) if blamed else Use(outcome)
    return found


def _place(trace: Trace, call: events.CudaCall) -> tuple[str | None, rows.CudaCause]:
    who = trace.who(call.pid)
    if call.unpickling:
        own = (loader for loader in trace.loaders.values() if loader.loader == who.loader)
        paths = (path for loader in own for path in loader.gpu_tensors or ())
        return next(paths, call.where), rows.CudaCause.UNPICKLING
    again = who.role == "worker" and call.importing
    return call.where, rows.CudaCause.IMPORT if again else rows.CudaCause.OWN_CODE


def _refused_after_fork(trace: Trace, traced: set[int]) -> set[int]:
    """Forked workers that CUDA refused, in a run from before workers recorded their own errors.

    Only the rank's error tells of it. Where no worker's call was traced, the error must have come
    in place of the first batch, since a later one may be the rank's own.
    """
    fed = {epoch.pid for epoch in trace.epochs if epoch.progress and epoch.progress.batches}
    refused: set[int] = set()
    for error in trace.all(events.Error):
        if error.during != "next" or error.from_worker is not None:
            continue
        own = [event for event in trace.all(events.WorkerStarted) if event.pid == error.pid]
        forked = {event.worker_pid for event in own if event.start_method == "fork"}
        if error.cause == "cuda-fork":
            refused |= forked & traced
        elif error.text.startswith("AcceleratorError") and error.pid not in fed:
            refused |= forked
    return refused


def _devices(sample: Sample | None) -> list[Device]:
    return sample["gpu"]["devices"] if sample and "gpu" in sample else []


def _listed(trace: Trace, sample: Sample) -> Iterator[tuple[Device, int, float | None]]:
    """NVML's entries for this run's processes. Older runs also stored those of strangers."""
    before = trace.run.gpus_before[sample.get("node", 0)]
    strangers = {int(pid) for device in before["devices"] for pid in device["processes"]}
    for device in _devices(sample):
        for pid, mib in device["processes"].items():
            if pid in sample["processes"] and int(pid) % NODE not in strangers:
                yield device, int(pid), mib


def held_by(trace: Trace, sample: Sample, pid: int) -> float | None:
    sizes = [mib for _, listed, mib in _listed(trace, sample) if listed == pid]
    return sum(filter(None, sizes)) if sizes and None not in sizes else None


def _samples(trace: Trace) -> dict[int, Sample]:
    """Each node's sample for the summary, or on a node without one the sample that saw the most."""
    fullest = sorted(trace.run.memory, key=lambda sample: len(sample["processes"]))
    return {sample.get("node", 0): sample for sample in [*fullest, *trace.summary_samples]}


def _in_nvml_order(trace: Trace, own: Contexts, listed: set[int]) -> Contexts:
    """One process's contexts, from CUDA's numbering to NVML's.

    The UUID says which is which; NVML begins a MIG device's with "MIG-". Without a UUID that
    matches, a lone context is the lone entry that NVML has left for the process.
    """
    found, unmatched = {}, {}
    for device, event in own.items():
        devices = trace.run.gpus_before[event.pid // NODE]["devices"]
        indices = {d["uuid"][4:]: d["index"] for d in devices if d["uuid"]}
        if (uuid := (event.uuid or "")[4:]) in indices:
            found[indices[uuid]] = event
        else:
            unmatched[device] = event
    left = sorted(listed - found.keys())
    if len(left) == len(unmatched):
        unmatched = dict(zip(left, (unmatched[d] for d in sorted(unmatched)), strict=True))
    return unmatched | found


def _loads_onto_first(trace: Trace) -> dict[int, str | None]:
    """The processes in which `torch.load` put tensors on GPU 0, each with the line."""
    return {e.pid: e.where for e in trace.all(events.CudaLoad) if e.location == "cuda:0"}


def _strays(trace: Trace, reported: dict[int, Contexts]) -> set[tuple[int, int]]:
    """Contexts on a rank's GPU 0, where it keeps its tensors on another GPU.

    A model may be spread over GPUs on purpose. So GPU 0 must hold next to none of the rank's
    tensors, or be another rank's only GPU, or have got them from `torch.load` after `set_device`.
    """
    current = {event.pid: event.device for event in trace.all(events.CurrentDevice)}
    loaded = _loads_onto_first(trace)
    ranks = {pid: own for pid, own in reported.items() if trace.who(pid).role == "rank"}
    sizes = {
        pid: {device: event.tensor_mib for device, event in own.items() if event.tensor_mib}
        for pid, own in ranks.items()
    }
    homes = {(pid // NODE, *used) for pid, used in sizes.items() if len(used) == 1}
    strays = set()
    for pid, own in ranks.items():
        for device in (device for device, event in own.items() if event.device == 0):
            chose_another = current.get(pid, 0) != 0
            elsewhere = max((mib for d, mib in sizes[pid].items() if d != device), default=0)
            unneeded = (
                sizes[pid].get(device, 0) <= FEW_TENSORS * elsewhere
                or (pid // NODE, device) in homes
                or (chose_another and pid in loaded)
            )
            # The stand-in has no sizes, and there a rank's tensors follow its current device.
            if chose_another if own[device].stand_in else elsewhere and unneeded:
                strays.add((pid, device))
    return strays


def _found(trace: Trace) -> Iterator[tuple[int, bool, rows.Context]]:
    """Each context's row, after its process and whether NVML lists it."""
    samples = _samples(trace)
    sizes: defaultdict[int, dict[int, float | None]] = defaultdict(dict)
    for sample in samples.values():
        for listed, pid, mib in _listed(trace, sample):
            sizes[pid][listed["index"]] = mib
    reported: defaultdict[int, Contexts] = defaultdict(dict)
    for context in trace.all(events.CudaContext):
        reported[context.pid][context.device] = context
    for pid, own in reported.items():
        reported[pid] = _in_nvml_order(trace, own, set(sizes[pid]))
    strays, used, loads = _strays(trace, reported), uses(trace), _loads_onto_first(trace)
    settled = {sample.get("node", 0): sample["processes"] for sample in trace.summary_samples}
    for pid in sorted({*sizes, *reported}):
        if pid // NODE in settled and str(pid) not in settled[pid // NODE]:
            continue
        for device in sorted({*sizes[pid], *reported[pid]}):
            event = reported[pid].get(device) or events.CudaContext(device)
            stray, mib, tensors = (pid, device) in strays, sizes[pid].get(device), event.tensor_mib
            who, where = trace.who(pid), loads.get(pid) if stray else event.where
            row = rows.Context(
                **trace.identity(pid),
                worker=who.worker,
                device=device,
                gpu_mib=mib,
                tensor_mib=tensors,
                context_mib=None if mib is None or tensors is None else mib - tensors,
                stand_in=event.stand_in,
                stray=stray,
                cuda_where=where if where and who.role == "rank" else used[pid].where,
                cuda_cause=rows.CudaCause.STRAY if stray else used[pid].cause,
            )
            yield pid, device in sizes[pid], row


def contexts(trace: Trace) -> Iterator[rows.Context]:
    """One row per process and device. `device` is NVML's index where the two can be matched."""
    return (row for _, _, row in _found(trace))


def count(trace: Trace) -> int:
    """The processes that have a context."""
    return len({pid for pid, _, _ in _found(trace)})


def busy_share(trace: Trace) -> float | None:
    """The mean over the job's GPUs, in the readings between an epoch's first batch and its end."""
    used = {(pid // NODE, row.device) for pid, _, row in _found(trace) if not row.stand_in}
    spans = {
        (one.pid // NODE, one.state.first_batch, one.progress.t)
        for one in trace.main_epochs
        if one.state and one.state.first_batch and one.progress
    }
    readings = [
        percent / 100
        for node, samples in trace.samples_by_node.items()
        for sample in samples
        for device in _devices(sample)
        if (node, device["index"]) in used
        and (percent := device.get("busy_percent")) is not None
        and any(node == own and first < sample["t"] < end for own, first, end in spans)
    ]
    return sum(readings) / len(readings) if readings else None


def total(trace: Trace) -> tuple[float | None, str | None]:
    """The job's GPU memory over all its nodes, and why it is missing or how it was estimated."""
    if trace.meta.get("device_used") == "stand-in":
        return None, STAND_IN
    if trace.meta.get("device_used") == "cpu":
        return None, "the run used no GPU"
    found, samples = list(_found(trace)), _samples(trace)
    if not found:
        reasons = [before["reason"] for before in trace.run.gpus_before]
        return None, reasons[0] if all(reasons) else "no process of the run was seen on a GPU"
    size, remarks = 0.0, []
    for node in sorted({pid // NODE for pid, _, _ in found}):
        own = [(listed, row.gpu_mib) for pid, listed, row in found if pid // NODE == node]
        mib, remark = _on_node(own, trace.run.gpus_before[node], _devices(samples.get(node)))
        if mib is None:
            return None, remark
        size += mib
        remarks += [remark] if remark else []
    return size, " ".join(dict.fromkeys(remarks)) or None


def _on_node(
    own: list[tuple[bool, float | None]], before: Reading, now: list[Device]
) -> tuple[float | None, str | None]:
    if not before["devices"]:
        return None, before["reason"]
    if all(mib is not None for _, mib in own):
        return sum(mib or 0 for _, mib in own), None
    reason = next((device["reason"] for device in now if device["reason"]), None)
    if any(listed for listed, _ in own):
        reason = reason or "the driver gives no size per process"
    reason = reason or "NVML does not list the run's PIDs, as in a container or WSL2"
    used = {device["uuid"]: device["used_mib"] for device in before["devices"]}
    rise = sum(
        device["used_mib"] - then
        for device in now
        if device["used_mib"] is not None and (then := used.get(device["uuid"])) is not None
    )
    if rise <= 0:
        return None, f"{reason}, and the device's total is unknown or did not rise"
    return rise, f"gpu_mib is the rise in the devices' total, other jobs included: {reason}."
