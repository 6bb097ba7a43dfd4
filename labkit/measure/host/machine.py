"""What this machine is, and what it has to give."""

import functools
import importlib.metadata
import importlib.util
import os
import platform
import socket
import time
from pathlib import Path
from typing import Literal, NamedTuple, TypedDict

import psutil

from labkit.errors import InvalidValue
from labkit.measure import host
from labkit.text import in_mib

RESERVE_MIB = 200  # Kept free, so that the out-of-memory killer has no reason to pick Jupyter.


class Machine(TypedDict):
    """What is stored with each run about the machine that made it."""

    host: str
    system: str
    processor: str
    cores: int
    memory_gib: float
    python: str
    torch: str


@functools.cache
def describe() -> Machine:
    """Return what is stored about this machine with each run."""
    return Machine(
        host=socket.gethostname(),
        system=host.system.name,
        processor=host.system.processor(),
        cores=host.system.cores(),
        memory_gib=round(psutil.virtual_memory().total / 2**30, 1),
        python=platform.python_version(),
        torch=importlib.metadata.version("torch"),
    )


def quick_launcher() -> Literal["warm", "spawn"]:
    return "warm" if host.system.can_warm else "spawn"


class MemoryLimit(NamedTuple):
    mib: float
    name: str
    """Where the figure comes from, as a message can say it."""


def free_memory() -> MemoryLimit:
    """Return the MiB that can still be taken, of the machine's memory or of a cgroup's."""
    memory = psutil.virtual_memory()
    whole = f"this machine's {in_mib(memory.total / host.MIB)} of memory"
    limits = [MemoryLimit(memory.available / host.MIB, whole)]
    for cgroup in host.system.memory_limits(memory.total):
        limits.append(MemoryLimit(cgroup.free_mib, cgroup.name))
    return min(limits)


def memory_limit() -> MemoryLimit | None:
    """Return the MiB that a cgroup or Slurm allows a job here, if either sets a limit."""
    cgroups = host.system.memory_limits(psutil.virtual_memory().total)
    limits = [MemoryLimit(cgroup.size_mib, cgroup.name) for cgroup in cgroups]
    if slurm := _slurm("MEM_PER_NODE") or _slurm("MEM_PER_CPU") * _slurm("CPUS_ON_NODE"):
        limits.append(MemoryLimit(slurm, f"Slurm's limit of {slurm:,} MiB"))
    return min(limits, default=None)


def _slurm(name: str) -> int:
    text = os.environ.get(f"SLURM_{name}", "")
    return int(text) if text.isdecimal() else 0


def memory_budget() -> MemoryLimit:
    """Return the MiB that a run which starts now may take."""
    if chosen := number_in_environment("LABKIT_MEMORY_MIB"):
        return MemoryLimit(chosen, "set by LABKIT_MEMORY_MIB")
    free = free_memory()
    budget = MemoryLimit(free.mib - RESERVE_MIB, f"what is free of {free.name}")
    return min(budget, memory_limit() or budget)


def number_in_environment(variable: str) -> float | None:
    """Return the number in an environment variable, or None if it is unset or empty."""
    try:
        return float(os.environ[variable]) if os.environ.get(variable) else None
    except ValueError:
        raise InvalidValue(f"{variable}={os.environ[variable]!r} must be a plain number.") from None


def torch_has_cuda() -> bool:
    """Return whether torch is a CUDA build, read from its files: importing it would take seconds."""
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        return False
    lines = Path(spec.origin).with_name("version.py").read_text().splitlines()
    return any(line.startswith("cuda") and not line.endswith("None") for line in lines)


def others_cpu_s() -> float:
    """Return the CPU seconds spent so far on anything but this process, also by other virtual machines."""
    times = psutil.cpu_times()
    spent = (getattr(times, kind, 0) for kind in ("user", "system", "nice", "steal"))
    return sum(spent) - time.process_time()
