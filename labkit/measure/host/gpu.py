"""GPU memory per process, from NVML. Asking NVML makes no CUDA context."""

import contextlib
import os
from collections.abc import Callable
from typing import Any, NotRequired, TypedDict

import pynvml

from labkit.measure import host
from labkit.measure.host import machine

_REASONS = {
    "NVMLError_LibraryNotFound": "no NVIDIA driver is installed",
    "NVMLError_DriverNotLoaded": "the NVIDIA driver is not loaded",
    "NVMLError_NoPermission": "this user may not query the GPU",
    "NVMLError_FunctionNotFound": "the NVIDIA driver is too old for nvidia-ml-py",
    "NVMLLibraryMismatchError": "the NVIDIA driver is too old for nvidia-ml-py",
    "NVMLError_NotSupported": "the driver does not list processes on this GPU",
    "NVMLError_InsufficientSize": "the list of processes kept changing while it was read",
}
# A mismatch between driver and bindings is not an NVMLError.
_ERRORS = (pynvml.NVMLError, pynvml.NVMLLibraryMismatchError)


class Device(TypedDict):
    index: int
    uuid: str | None
    name: str | None
    used_mib: float | None
    processes: dict[str, float | None]
    """MiB by pid."""
    reason: str | None
    """Why its processes could not be listed."""
    busy_percent: NotRequired[int | None]
    """How much of the last moment a kernel was running."""
    others_mib: NotRequired[float]
    """The total of the processes that are not listed, because they are not the run's."""


class Reading(TypedDict):
    devices: list[Device]
    reason: str | None
    """Why there are no devices."""


def read() -> Reading:
    """Return every device with its processes, or the reason why there is none to read.

    All devices are scanned, because NVML's order need not be CUDA's. NVML is initialised for each
    reading, so that one after a fork works too; inside `keep_open()` that costs nothing.
    """
    try:
        pynvml.nvmlInit()
    except _ERRORS as error:
        return {"devices": [], "reason": _reason(error)}
    try:
        devices = []
        for index in range(pynvml.nvmlDeviceGetCount()):
            handle = _try(pynvml.nvmlDeviceGetHandleByIndex, index)
            if handle is not None:
                devices += [_device(index, part, handle) for part in _mig_parts(handle) or [handle]]
        return {"devices": devices, "reason": None if devices else "NVML lists no GPU"}
    except _ERRORS as error:
        return {"devices": [], "reason": _reason(error)}
    finally:
        _try(pynvml.nvmlShutdown)


def keeping_only(pids: set[str], reading: Reading) -> Reading:
    """Return a reading with these processes alone, and the total of everyone else's."""
    devices: list[Device] = []
    for device in reading["devices"]:
        kept = {pid: mib for pid, mib in device["processes"].items() if pid in pids}
        others = [mib or 0 for pid, mib in device["processes"].items() if pid not in pids]
        devices.append({**device, "processes": kept, "others_mib": sum(others)})
    return {**reading, "devices": devices}


def pids_in(reading: Reading) -> set[str]:
    """Return the processes that a reading lists on any device."""
    return {pid for device in reading["devices"] for pid in device["processes"]}


def keep_open() -> contextlib.ExitStack:
    """Keep NVML initialised while the returned context is open."""
    stack = contextlib.ExitStack()
    with contextlib.suppress(*_ERRORS):
        pynvml.nvmlInit()
        stack.callback(_try, pynvml.nvmlShutdown)
    return stack


def why_no_cuda() -> str | None:
    """Return why an experiment cannot use CUDA here, or None if it can."""
    if reason := read()["reason"]:
        return reason
    if os.environ.get("CUDA_VISIBLE_DEVICES", "0").strip() in ("", "-1"):
        return "CUDA_VISIBLE_DEVICES hides every GPU"
    return None if machine.torch_has_cuda() else "the installed torch is a CPU build"


def _reason(error: Exception) -> str:
    return _REASONS.get(type(error).__name__, f"NVML failed: {error}")


def _try(query: Callable[..., Any], *args: Any) -> Any:
    try:
        return query(*args)
    except _ERRORS:
        return None


def _mig_parts(handle: Any) -> list[Any]:
    mode = _try(pynvml.nvmlDeviceGetMigMode, handle)
    if not mode or mode[0] != pynvml.NVML_DEVICE_MIG_ENABLE:
        return []
    slots = range(_try(pynvml.nvmlDeviceGetMaxMigDeviceCount, handle) or 0)
    parts = [_try(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, handle, slot) for slot in slots]
    return [part for part in parts if part is not None]


def _device(index: int, handle: Any, whole: Any) -> Device:
    """Return what NVML says of a device. `whole` is its GPU, if it is a MIG part of one."""
    memory = _try(pynvml.nvmlDeviceGetMemoryInfo, handle)
    rates = _try(pynvml.nvmlDeviceGetUtilizationRates, handle)
    reason = None
    try:
        listed = pynvml.nvmlDeviceGetComputeRunningProcesses(handle)
    except _ERRORS as error:
        listed = []
        reason = _reason(error)
    listed += _try(pynvml.nvmlDeviceGetMPSComputeRunningProcesses, handle) or []
    return {
        "index": index,
        "uuid": _try(pynvml.nvmlDeviceGetUUID, handle),
        "name": _try(pynvml.nvmlDeviceGetName, whole),
        "used_mib": memory.used / host.MIB if memory else None,
        # No context fits in 0 bytes: a driver that says so does not know.
        "processes": {
            str(p.pid): p.usedGpuMemory / host.MIB if p.usedGpuMemory else None for p in listed
        },
        "reason": reason,
        "busy_percent": rates.gpu if rates else None,
    }
