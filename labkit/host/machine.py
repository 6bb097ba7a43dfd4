"""What this machine is, and what it has to give."""

import functools
import importlib.metadata
import importlib.util
import os
import platform
import socket
from pathlib import Path
from typing import Literal, TypedDict

import psutil

from labkit import host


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


def free_memory() -> tuple[float, str]:
    """The MiB that can still be taken, and the limit that sets that figure."""
    memory = psutil.virtual_memory()
    whole = f"this machine's {memory.total / host.MIB:,.0f} MiB of memory"
    limits = [(limit.free_mib, limit.name) for limit in host.system.memory_limits(memory.total)]
    return min([(memory.available / host.MIB, whole), *limits])


def memory_limit() -> tuple[float, str] | None:
    """The MiB that a cgroup or Slurm allows a job here, and that limit's name."""
    found = host.system.memory_limits(psutil.virtual_memory().total)
    limits = [(limit.size_mib, limit.name) for limit in found]
    node, per_cpu, cpus = (
        int(text) if (text := os.environ.get(f"SLURM_{name}", "")).isdecimal() else 0
        for name in ("MEM_PER_NODE", "MEM_PER_CPU", "CPUS_ON_NODE")
    )
    if slurm := node or per_cpu * cpus:
        limits.append((slurm, f"Slurm's limit of {slurm:,} MiB"))
    return min(limits, default=None)


def torch_has_cuda() -> bool:
    """Whether torch is a CUDA build, read from its files: importing it would take seconds."""
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        return False
    lines = Path(spec.origin).with_name("version.py").read_text().splitlines()
    return any(line.startswith("cuda") and not line.endswith("None") for line in lines)
