"""Each CUDA context, and the memory and load of the job's GPUs. Unknown stays unknown."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from labkit.measure.host.gpu import Device, Reading
from labkit.measure.records.run import NODE, Sample
from labkit.measure.tables import gpu, rows
from labkit.measure.tables.trace import Trace
from labkit.probe import events

FEW_TENSORS = 0.1  # A share of what a rank keeps on its main GPU.
Contexts = dict[int, events.CudaContext]  # One process's, by device.


class _Found(NamedTuple):
    """A context, with its process's pid across nodes, and whether NVML lists it."""

    pid: int
    listed: bool
    row: rows.Context


def _samples(trace: Trace) -> dict[int, Sample]:
    """Return each node's sample for the summary, or on a node without one the sample that saw the most."""
    fullest = sorted(trace.run.memory, key=lambda sample: len(sample["processes"]))
    return {sample.get("node", 0): sample for sample in [*fullest, *trace.summary_samples]}


def _in_nvml_order(trace: Trace, contexts: Contexts, listed: set[int]) -> Contexts:
    """Return one process's contexts, renumbered from CUDA's order of devices to NVML's.

    The UUID says which is which; NVML begins a MIG device's with "MIG-". Without a UUID that
    matches, a lone context is the lone entry that NVML has left for the process.
    """
    found = {}
    unmatched = {}
    for device, event in contexts.items():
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
    """Return the processes in which `torch.load` put tensors on GPU 0, each with the line."""
    return {
        event.pid: event.where for event in trace.all(events.CudaLoad) if event.location == "cuda:0"
    }


def _strays(trace: Trace, reported: dict[int, Contexts]) -> set[tuple[int, int]]:
    """Return contexts on a rank's GPU 0, where it keeps its tensors on another GPU.

    A model may be spread over GPUs on purpose. So GPU 0 must hold next to none of the rank's
    tensors, or be another rank's only GPU, or have got them from `torch.load` after `set_device`.
    """
    current = {event.pid: event.device for event in trace.all(events.CurrentDevice)}
    loaded = _loads_onto_first(trace)
    ranks = [pid for pid in reported if trace.who(pid).role == "rank"]
    sizes = {pid: _tensor_sizes(reported[pid]) for pid in ranks}
    only_gpus = {(pid // NODE, *used) for pid, used in sizes.items() if len(used) == 1}
    strays = set()
    for pid in ranks:
        chose_another = current.get(pid, 0) != 0
        for device, context in reported[pid].items():
            elsewhere = max((mib for d, mib in sizes[pid].items() if d != device), default=0)
            if context.stand_in:  # It has no sizes, and its tensors follow the current device.
                is_stray = chose_another
            else:
                is_stray = elsewhere > 0 and (
                    sizes[pid].get(device, 0) <= FEW_TENSORS * elsewhere
                    or (pid // NODE, device) in only_gpus
                    or (chose_another and pid in loaded)
                )
            if is_stray and context.device == 0:
                strays.add((pid, device))
    return strays


def _tensor_sizes(contexts: Contexts) -> dict[int, float]:
    return {device: event.tensor_mib for device, event in contexts.items() if event.tensor_mib}


def _found(trace: Trace) -> Iterator[_Found]:
    """Yield each context that the probe or NVML saw."""
    samples = _samples(trace)
    sizes: defaultdict[int, dict[int, float | None]] = defaultdict(dict)
    for sample in samples.values():
        for listed, pid, mib in gpu.entries(sample):
            sizes[pid][listed["index"]] = mib
    reported: defaultdict[int, Contexts] = defaultdict(dict)
    for context in trace.all(events.CudaContext):
        reported[context.pid][context.device] = context
    for pid in reported:
        reported[pid] = _in_nvml_order(trace, reported[pid], set(sizes[pid]))
    strays = _strays(trace, reported)
    used = gpu.uses(trace)
    loads = _loads_onto_first(trace)
    settled = {sample.get("node", 0): sample["processes"] for sample in trace.summary_samples}
    for pid in sorted({*sizes, *reported}):
        if pid // NODE in settled and str(pid) not in settled[pid // NODE]:
            continue
        for device in sorted({*sizes[pid], *reported[pid]}):
            event = reported[pid].get(device) or events.CudaContext(device)
            stray = (pid, device) in strays
            mib = sizes[pid].get(device)
            tensors = event.tensor_mib
            who = trace.who(pid)
            where = loads.get(pid) if stray else event.where
            row = rows.Context(
                **trace.with_worker(pid),
                device=device,
                gpu_mib=mib,
                tensor_mib=tensors,
                context_mib=None if mib is None or tensors is None else mib - tensors,
                stand_in=event.stand_in,
                stray=stray,
                cuda_where=where if where and who.role == "rank" else used[pid].where,
                cuda_cause=rows.CudaCause.STRAY if stray else used[pid].cause,
            )
            yield _Found(pid, device in sizes[pid], row)


def contexts(trace: Trace) -> Iterator[rows.Context]:
    """Return one row per process and device. `device` is NVML's index where the two can be matched."""
    return (context.row for context in _found(trace))


def count(trace: Trace) -> int:
    """Return how many processes have a context."""
    return len({context.pid for context in _found(trace)})


def busy_share(trace: Trace) -> float | None:
    """Return how busy the job's GPUs were on average, between an epoch's first batch and its end."""
    readings = [share for shares in _busy_readings(trace).values() for share in shares]
    return sum(readings) / len(readings) if readings else None


def least_busy_share(trace: Trace) -> float | None:
    """Return the same for the GPU that was least busy."""
    return min(
        (sum(shares) / len(shares) for shares in _busy_readings(trace).values()), default=None
    )


def _busy_readings(trace: Trace) -> dict[tuple[int, int], list[float]]:
    """Return the readings of each GPU that the job used, by node and device."""
    used = {(pid // NODE, row.device) for pid, _, row in _found(trace) if not row.stand_in}
    spans = {
        (epoch.pid // NODE, epoch.state.first_batch, epoch.progress.t)
        for epoch in trace.main_epochs
        if epoch.state and epoch.state.first_batch and epoch.progress
    }
    readings = defaultdict(list)
    for node, samples in trace.samples_by_node.items():
        for sample in samples:
            in_epoch = any(
                node == its_node and first < sample["t"] < end for its_node, first, end in spans
            )
            for device in gpu.devices(sample):
                percent = device.get("busy_percent")
                if in_epoch and (node, device["index"]) in used and percent is not None:
                    readings[node, device["index"]].append(percent / 100)
    return readings


def total(trace: Trace) -> tuple[float | None, str | None]:
    """Return the job's GPU memory over all its nodes, and why it is missing or how it was estimated."""
    found = list(_found(trace))
    if not found or trace.meta.get("device_used") in ("stand-in", "cpu"):
        return None, gpu.why_no_memory(trace)
    samples = _samples(trace)
    size = 0.0
    remarks = []
    for node in sorted({context.pid // NODE for context in found}):
        on_node = [context for context in found if context.pid // NODE == node]
        mib, remark = _on_node(on_node, trace.run.gpus_before[node], gpu.devices(samples.get(node)))
        if mib is None:
            return None, remark
        size += mib
        remarks += [remark] if remark else []
    return size, " ".join(dict.fromkeys(remarks)) or None


def _on_node(
    found: list[_Found], before: Reading, now: list[Device]
) -> tuple[float | None, str | None]:
    """Return one node's GPU memory, and why it is missing or how it was estimated."""
    if not before["devices"]:
        return None, before["reason"]
    sizes = [context.row.gpu_mib for context in found]
    if None not in sizes:
        return sum(filter(None, sizes)), None
    reason = next((device["reason"] for device in now if device["reason"]), None)
    if any(context.listed for context in found):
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
