"""Pictures of `Results`. Each function takes `ax=` and returns the Axes, and loads on first use."""

from importlib import import_module
from typing import Any

_NAMES = {
    "sweeps": "memory_per_worker startup_time speed gpu_per_workers",
    "comparisons": "compare room throughput",
    "memory": "job_memory memory_over_time stages",
    "processes": "gpu_processes samples timeline",
    "waiting": "steps tuning",
    "lockstep": "ranks",
    "style": "png",
}
_MODULES = {name: module for module, names in _NAMES.items() for name in names.split()}
__all__ = [*_MODULES]


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"labkit.plot has no {name!r}. It has: {', '.join(__all__)}.")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
