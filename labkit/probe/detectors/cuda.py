"""Whether a process has a CUDA context, and which line made it.

The two are kept apart. A traced call gives only the place, since many calls make no context. The
driver says whether there is one, and is asked only once the script itself has started it.
"""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Callable
from typing import Any

from .. import events
from ..core import callbacks, own_job, places, process
from ..core.hooks import after_call, at_fork, before_call, expect, wrap
from ..core.log import emit, guard

MAX_CALLS = 32
# These start torch's CUDA module but make no context. `get_device_name`, `get_device_capability`
# and `is_bf16_supported` go through them.
_QUERIES = ("get_device_properties", "current_device", "init")
_ERRORS = (
    r"Cannot re-initialize CUDA|CUDA error|CUDA driver|cudaError|CUDA_ERROR_|NVIDIA driver|"
    r"No CUDA GPUs|not compiled with CUDA|no pinned memory allocator"
)


class _Seen:
    """What this process has done with CUDA. A forked child starts afresh."""

    def __init__(self) -> None:
        self.calls = 0
        self.tracing = False
        self.unreported = False  # A call was traced since the contexts were last reported.
        self.once: set[Any] = set()

    def first(self, what: Any) -> bool:
        new = what not in self.once
        self.once.add(what)
        return new


seen = _Seen()


def install() -> None:
    at_fork(after_in_child=lambda: _Seen.__init__(seen))
    callbacks.memory_is_read.subscribe(_report_contexts)
    callbacks.fetch_ended.subscribe(_report_a_workers_contexts)
    callbacks.error_recorded.subscribe(lambda error: _note_failure(error, only_at_start=True))
    # `_lazy_init` is behind every allocation. The others make a context without calling it, or
    # fail before they reach it.
    for name in ("_lazy_init", "set_device", "synchronize", "mem_get_info", "Stream.__new__"):
        wrap("torch.cuda", name, _touch)
    wrap("torch.serialization", "_validate_device", _load_onto)
    for name in ("array", "asarray", "empty", "zeros"):
        wrap("cupy", name, _touch)
    after_call("torch._utils", "ExceptionWrapper.__init__", _sent_to_the_rank)
    before_call("multiprocessing.process", "BaseProcess.run", _trace_pinning)
    after_call(*own_job.MAKES_CONTEXT, _stand_in_context)
    wrap(*own_job.MAKES_CONTEXT, _touch)
    expect("torch.cuda", "_is_in_bad_fork")
    expect("torch.multiprocessing.reductions", "rebuild_cuda_tensor")


def _trace_pinning(child: Any) -> None:
    """Trace pinning in a process that is a worker. A rank's tensors stay as torch made them.

    `torch.empty(pin_memory=True)` is not traced at all: TorchScript and torch.compile know torch's
    functions by identity, and would refuse a wrapper.
    """
    if getattr(child._target, "__module__", None) == "torch.utils.data._utils.worker":
        wrap("torch", "Tensor.pin_memory", _touch)


def _call(stack: list[events.Place], fatal: bool) -> events.CudaCall:
    """Return the event for a call to CUDA. It counts as failed until it has returned."""
    names = {place.function for place in stack}
    return events.CudaCall(
        where=next(iter(places.best_lines(stack)), None),
        unpickling=bool(names & {"rebuild_cuda_tensor", own_job.UNPICKLES_TENSOR}),
        importing="_main" in names and "_bootstrap" not in names,
        failed=True,
        fatal=fatal,
    )


def _touch(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Trace calls until there is a context. The last one that was traced has made it."""
    call = None
    if seen.calls < MAX_CALLS and not seen.tracing:
        with guard:
            call = _worth_tracing()
    if call is None:
        return original(*args, **kwargs)
    seen.tracing = True
    try:
        result = original(*args, **kwargs)
        call.failed = False
        return result
    finally:
        seen.tracing = False
        seen.unreported = True
        with guard:
            emit(call)
            if not call.failed and _driver_started():
                process.stage("CUDA")


def _worth_tracing() -> events.CudaCall | None:
    """Return the event for this call, unless it is only a query or there is a context already."""
    stack = places.stack()
    if any(place.function in _QUERIES and place.module == "torch.cuda" for place in stack):
        return None
    seen.calls += 1
    if "stand-in" in seen.once or _devices():
        seen.calls = MAX_CALLS
        return None
    return _call(stack, fatal=False)


def _load_onto(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    backend = None
    with guard:
        location, backend = args
        if backend == "cuda" and seen.first(location):
            emit(events.CudaLoad(location=str(location), where=places.caller()))
    return _touch(original, *args, **kwargs) if backend == "cuda" else original(*args, **kwargs)


def _sent_to_the_rank(*_: Any, **__: Any) -> None:
    """Note a worker's error, which is being packed up for its rank to raise."""
    data = sys.modules.get("torch.utils.data")
    error = sys.exc_info()[1]
    if error is not None and data is not None and data.get_worker_info() is not None:
        _note_failure(error)


def _note_failure(error: BaseException, *, only_at_start: bool = False) -> None:
    """Record an error that nothing in this process caught, if CUDA is what raised it."""
    for link in filter(None, (error.__cause__, error)):
        stack = places.of_error(link)
        traced = any(place.function == "_touch" and place.module == __name__ for place in stack)
        if traced or re.search(_ERRORS, str(link)):
            call = _call(stack, fatal=True)
            if (call.importing or not only_at_start) and seen.first("failure"):
                emit(call)


def _stand_in_context(device: int) -> None:
    seen.once.add("stand-in")
    if seen.first(device):
        emit(events.CudaContext(device, stand_in=True, where=places.caller()))


def _driver_started() -> bool:
    """Return whether this process has started CUDA's driver. Asking about contexts would start it."""
    torch = sys.modules.get("torch")
    if torch is None or torch.cuda._is_in_bad_fork():
        return False
    if torch.cuda.is_initialized():
        return True
    if sys.platform != "linux" or torch.version.cuda is None:
        return False
    # Pinning, a stream and other libraries start the driver without torch's knowing.
    ctypes = sys.modules["ctypes"]
    try:
        driver = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
    except OSError:
        return False
    return driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == 0


def _devices() -> list[int]:
    """Return the devices on which this process has a context. Asking makes none."""
    if not _driver_started():
        return []
    torch = sys.modules["torch"]
    return [d for d in range(torch.cuda.device_count()) if torch._C._cuda_hasPrimaryContext(d)]


def _report_a_workers_contexts(first_fetch: bool) -> None:
    if first_fetch or seen.unreported:
        _report_contexts()


def _report_contexts() -> None:
    """Report this process's current device, and each context with the MiB of its tensors."""
    seen.unreported = False
    if "stand-in" in seen.once:
        emit(events.CurrentDevice(own_job.current_device()))
    cuda = sys.modules["torch"].cuda
    known = cuda.is_initialized()  # Until then, asking about a device would initialise it.
    if known:
        emit(events.CurrentDevice(cuda.current_device()))
    for device in _devices():
        # A device has a `uuid` from torch 2.5.
        uuid = getattr(cuda.get_device_properties(device), "uuid", None) if known else None
        tensor_mib = cuda.memory_reserved(device) / 2**20 if known else 0.0
        emit(events.CudaContext(device, uuid and f"GPU-{uuid}", tensor_mib))
