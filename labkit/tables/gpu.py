"""Joins what the probe saw of CUDA with what NVML reports. Unknown stays unknown."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from labkit.tables.trace import NODE, Row, Trace

STAND_IN = "the stand-in device holds no GPU memory"
FEW_TENSORS = 0.1  # A share of what a rank keeps on its main GPU.


def causes(trace: Trace) -> dict[int, Row]:
    """What came of each process's use of CUDA, with the line and the cause where they were seen."""
    with_context = {event["pid"] for event in trace.events["context"]}
    with_context |= {pid for sample in trace.run.memory for _, pid, _ in _listed(trace, sample)}
    calls = defaultdict(list)
    for event in trace.events["cuda"]:
        calls[event["pid"]].append(event)
    refused = _refused_after_fork(trace, set(calls))
    found = {}
    for pid in {*with_context, *calls, *refused}:
        failures = [call for call in calls[pid] if call["failed"]]
        # Runs from before `fatal` was stored do not say whether the script caught the error.
        fatal = [call for call in failures if call.get("fatal", bool(trace.events["error"]))]
        if pid in with_context:
            outcome, blamed = "context", [call for call in calls[pid] if not call["failed"]]
        elif fatal or pid in refused:
            outcome, blamed = "error", fatal or calls[pid]
        else:
            outcome, blamed = "caught error" if failures else "no context", failures or calls[pid]
        found[pid] = {
            "cuda_outcome": outcome,
            "cuda_failed": outcome.endswith("error"),
            **(_place(trace, blamed[-1]) if blamed else {}),
        }
    return found


def _place(trace: Trace, call: Row) -> Row:
    who = trace.who(call["pid"])
    if call["unpickling"]:
        paths = [
            path
            for loader in trace.loaders.values()
            if loader["loader"] == who.get("loader")
            for path in loader.get("gpu_tensors", [])
        ]
        return {"cuda_where": [*paths, call["where"]][0], "cuda_cause": "unpickled a CUDA tensor"}
    again = who["role"] == "worker" and call["importing"]
    cause = "imported a module again" if again else "its own code"
    return {"cuda_where": call["where"], "cuda_cause": cause}


def _refused_after_fork(trace: Trace, traced: set[int]) -> set[int]:
    """Forked workers that CUDA refused, in a run from before workers recorded their own errors.

    Only the rank's error tells of it. Where no worker's call was traced, the error must have come
    in place of the first batch, since a later one may be the rank's own.
    """
    fed = {epoch["pid"] for epoch in trace.epochs if epoch.get("batches")}
    refused: set[int] = set()
    for error in trace.events["error"]:
        if error["during"] != "next" or "from_worker" in error:
            continue
        own = [event for event in trace.events["worker"] if event["pid"] == error["pid"]]
        forked = {event["worker_pid"] for event in own if event["start_method"] == "fork"}
        if error["cause"] == "cuda-fork":
            refused |= forked & traced
        elif error["text"].startswith("AcceleratorError") and error["pid"] not in fed:
            refused |= forked
    return refused


def _listed(trace: Trace, sample: Row) -> Iterator[tuple[Row, int, float | None]]:
    """NVML's entries for this run's processes. A pid it listed before the run is a stranger's."""
    before = trace.gpus_before[sample.get("node", 0)]
    strangers = {int(pid) for device in before["devices"] for pid in device["processes"]}
    for device in sample.get("gpu", {}).get("devices", []):
        for pid, mib in device["processes"].items():
            if pid in sample["processes"] and int(pid) % NODE not in strangers:
                yield device, int(pid), mib


def held_by(trace: Trace, sample: Row, pid: int) -> float | None:
    sizes = [mib for _, listed, mib in _listed(trace, sample) if listed == pid]
    return sum(filter(None, sizes)) if sizes and None not in sizes else None


def _samples(trace: Trace) -> dict[int, Row]:
    """Each node's headline sample, or on a node without one the sample that saw the most."""
    fullest = sorted(trace.run.memory, key=lambda sample: len(sample["processes"]))
    return {sample.get("node", 0): sample for sample in [*fullest, *trace.headline]}


def _in_nvml_order(trace: Trace, own: dict[int, Row], listed: set[int]) -> dict[int, Row]:
    """One process's contexts, from CUDA's numbering to NVML's.

    The UUID says which is which; NVML begins a MIG device's with "MIG-". Without a UUID that
    matches, a lone context is the lone entry that NVML has left for the process.
    """
    found, unmatched = {}, {}
    for device, event in own.items():
        devices = trace.gpus_before[event["pid"] // NODE]["devices"]
        indices = {d["uuid"][4:]: d["index"] for d in devices if d["uuid"]}
        if (uuid := (event.get("uuid") or "")[4:]) in indices:
            found[indices[uuid]] = event
        else:
            unmatched[device] = event
    left = sorted(listed - found.keys())
    if len(left) == len(unmatched):
        unmatched = dict(zip(left, (unmatched[d] for d in sorted(unmatched)), strict=True))
    return unmatched | found


def _strays(trace: Trace, reported: dict[int, dict[int, Row]]) -> set[tuple[int, int]]:
    """Contexts on a rank's GPU 0, where it keeps its tensors on another GPU.

    A model may be spread over GPUs on purpose. So GPU 0 must hold next to none of the rank's
    tensors, or be another rank's only GPU, or have got them from `torch.load` after `set_device`.
    """
    current = {event["pid"]: event["device"] for event in trace.events["current_device"]}
    loaded = {e["pid"] for e in trace.events["cuda_load"] if e["location"] == "cuda:0"}
    ranks = {pid: own for pid, own in reported.items() if trace.who(pid)["role"] == "rank"}
    sizes = {
        pid: {device: e["tensor_mib"] for device, e in own.items() if e.get("tensor_mib")}
        for pid, own in ranks.items()
    }
    homes = {(pid // NODE, *used) for pid, used in sizes.items() if len(used) == 1}
    strays = set()
    for pid, own in ranks.items():
        for device in (device for device, event in own.items() if event["device"] == 0):
            chose_another = current.get(pid, 0) != 0
            elsewhere = max((mib for d, mib in sizes[pid].items() if d != device), default=0)
            unneeded = (
                sizes[pid].get(device, 0) <= FEW_TENSORS * elsewhere
                or (pid // NODE, device) in homes
                or (chose_another and pid in loaded)
            )
            # The stand-in has no sizes, and there a rank's tensors follow its current device.
            if chose_another if own[device].get("stand_in") else elsewhere and unneeded:
                strays.add((pid, device))
    return strays


def contexts(trace: Trace) -> Iterator[Row]:
    """One row per process and device. `device` is NVML's index where the two can be matched."""
    samples = _samples(trace)
    sizes: defaultdict[int, dict[int, float | None]] = defaultdict(dict)
    for sample in samples.values():
        for listed, pid, mib in _listed(trace, sample):
            sizes[pid][listed["index"]] = mib
    reported: defaultdict[int, dict[int, Row]] = defaultdict(dict)
    for event in trace.events["context"]:
        reported[event["pid"]][event["device"]] = event
    for pid, own in reported.items():
        reported[pid] = _in_nvml_order(trace, own, set(sizes[pid]))
    strays, why = _strays(trace, reported), causes(trace)
    loads = {e["pid"]: e["where"] for e in trace.events["cuda_load"] if e["location"] == "cuda:0"}
    for pid in sorted({*sizes, *reported}):
        sample, who = samples.get(pid // NODE, {}), trace.who(pid)
        if any(sample is one for one in trace.headline) and str(pid) not in sample["processes"]:
            continue
        for device in sorted({*sizes[pid], *reported[pid]}):
            event, stray = reported[pid].get(device, {}), (pid, device) in strays
            row: dict[str, Any] = {**who, **why.get(pid, {}), "device": device, "stray": stray}
            row |= {"stand_in": event.get("stand_in", False), "tensor_mib": event.get("tensor_mib")}
            if device in sizes[pid]:
                row["gpu_mib"] = mib = sizes[pid][device]
                if mib is not None and row["tensor_mib"] is not None:
                    row["context_mib"] = mib - row["tensor_mib"]
            if stray:
                row["cuda_cause"] = "stray: this rank trains on another GPU"
            where = loads.get(pid) if stray else event.get("where")
            if where and who["role"] == "rank":
                row["cuda_where"] = where
            yield row


def total(trace: Trace) -> tuple[float | None, str | None]:
    """The job's GPU memory over all its nodes, and why it is missing or how it was estimated."""
    if trace.meta.get("device_used") == "stand-in":
        return None, STAND_IN
    if trace.meta.get("device_used") == "cpu":
        return None, "the run used no GPU"
    rows, samples = list(contexts(trace)), _samples(trace)
    if not rows:
        reasons = [before["reason"] for before in trace.gpus_before]
        return None, reasons[0] if all(reasons) else "no process of the run was seen on a GPU"
    size, remarks = 0.0, []
    for node in sorted({row["pid"] // NODE for row in rows}):
        own = [row for row in rows if row["pid"] // NODE == node]
        mib, remark = _on_node(own, trace.gpus_before[node], samples.get(node, {}))
        if mib is None:
            return None, remark
        size += mib
        remarks += [remark] if remark else []
    return size, " ".join(dict.fromkeys(remarks)) or None


def _on_node(rows: list[Row], before: Row, sample: Row) -> tuple[float | None, str | None]:
    if not before["devices"]:
        return None, before["reason"]
    if all(row.get("gpu_mib") is not None for row in rows):
        return sum(row["gpu_mib"] for row in rows), None
    now = sample.get("gpu", {}).get("devices", [])
    reason = next((device["reason"] for device in now if device["reason"]), None)
    if any("gpu_mib" in row for row in rows):
        reason = reason or "the driver gives no size per process"
    reason = reason or "NVML does not list the run's PIDs, as in a container or WSL2"
    used = {device["uuid"]: device["used_mib"] for device in before["devices"]}
    rises = [
        device["used_mib"] - used[device["uuid"]]
        for device in now
        if device["used_mib"] is not None and used.get(device["uuid"]) is not None
    ]
    if sum(rises) <= 0:
        return None, f"{reason}, and the device's total is unknown or did not rise"
    return sum(rises), f"gpu_mib is the rise in the devices' total, other jobs included: {reason}."
