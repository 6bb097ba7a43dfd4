"""Whether a process has a CUDA context, and which line made it.

The two are kept apart. A traced call gives only the place, since many calls make no context. The
driver says whether there is one, and is asked only once the script itself has started it.
"""

from __future__ import annotations

import os
import re
import sys
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any

from . import events, own_job, places, process
from .hooks import after_call, expect, wrap
from .log import emit, guard

MOST_CALLS = 32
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
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=lambda: _Seen.__init__(seen))
    # `_lazy_init` is behind every allocation. The others make a context without calling it, or
    # fail before they reach it.
    for name in ("_lazy_init", "set_device", "synchronize", "mem_get_info", "Stream.__new__"):
        wrap("torch.cuda", name, _touch)
    wrap("torch.serialization", "_validate_device", _load_onto)
    for name in ("array", "asarray", "empty", "zeros"):
        wrap("cupy", name, _touch)
    after_call("torch._utils", "ExceptionWrapper.__init__", _sent_to_the_rank)
    wrap("multiprocessing.process", "BaseProcess.run", _run_process)
    after_call(*own_job.MAKES_CONTEXT, _stand_in_context)
    wrap(*own_job.MAKES_CONTEXT, _touch)
    expect("torch.cuda", "_is_in_bad_fork")
    expect("torch.multiprocessing.reductions", "rebuild_cuda_tensor")


def _run_process(original: Callable[[Any], None], child: Any) -> None:
    """Pinning is traced in workers alone, so that a rank's tensors stay as torch made them.

    `torch.empty(pin_memory=True)` is not traced at all: TorchScript and torch.compile know torch's
    functions by identity, and would refuse a wrapper.
    """
    with guard:
        if getattr(child._target, "__module__", None) == "torch.utils.data._utils.worker":
            wrap("torch", "Tensor.pin_memory", _touch)
    original(child)


def _call(frames: list[tuple[FrameType, int]], fatal: bool) -> events.CudaCall:
    """It counts as failed until it has returned."""
    names = {frame.f_code.co_name for frame, _ in frames}
    return events.CudaCall(
        where=next(iter(places.among(frames)), None),
        unpickling=bool(names & {"rebuild_cuda_tensor", own_job.UNPICKLES_TENSOR}),
        importing="_main" in names and "_bootstrap" not in names,
        failed=True,
        fatal=fatal,
    )


def _touch(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Trace calls until there is a context. The last one that was traced has made it."""
    call = None
    if seen.calls < MOST_CALLS and not seen.tracing:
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
        seen.tracing, seen.unreported = False, True
        with guard:
            emit(call)
            if not call.failed and _driver_started():
                process.stage("CUDA")


def _worth_tracing() -> events.CudaCall | None:
    frames = []
    for frame, line in traceback.walk_stack(sys._getframe(1)):
        if frame.f_code.co_name in _QUERIES and frame.f_globals.get("__name__") == "torch.cuda":
            return None
        frames.append((frame, line))
    seen.calls += 1
    if "stand-in" in seen.once or _devices():
        seen.calls = MOST_CALLS
        return None
    return _call(frames, fatal=False)


def _load_onto(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    backend = None
    with guard:
        location, backend = args
        if backend == "cuda" and seen.first(location):
            emit(events.CudaLoad(location=str(location), where=places.caller()))
    return _touch(original, *args, **kwargs) if backend == "cuda" else original(*args, **kwargs)


def _sent_to_the_rank(*_: Any, **__: Any) -> None:
    """A worker's error is being packed up, for its rank to raise."""
    data, error = sys.modules.get("torch.utils.data"), sys.exc_info()[1]
    if error is not None and data is not None and data.get_worker_info() is not None:
        note_failure(error)


def note_failure(error: BaseException, *, only_at_start: bool = False) -> None:
    """Record an error that nothing in this process caught, if CUDA is what raised it."""
    for link in filter(None, (error.__cause__, error)):
        frames = list(traceback.walk_tb(link.__traceback__))[::-1]
        traced = any(frame.f_code is _touch.__code__ for frame, _ in frames)
        if traced or re.search(_ERRORS, str(link)):
            call = _call(frames, fatal=True)
            if (call.importing or not only_at_start) and seen.first("failure"):
                emit(call)


def _stand_in_context(device: int) -> None:
    seen.once.add("stand-in")
    if seen.first(device):
        emit(events.CudaContext(device, stand_in=True, where=places.caller()))


def _driver_started() -> bool:
    """Whether this process has started CUDA's driver. Asking about contexts would start it."""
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
    """The devices on which this process has a context. Asking makes none."""
    if not _driver_started():
        return []
    torch = sys.modules["torch"]
    return [d for d in range(torch.cuda.device_count()) if torch._C._cuda_hasPrimaryContext(d)]


def report_contexts() -> None:
    """It has its own guard, so that a fault here costs no other figure."""
    with guard:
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
