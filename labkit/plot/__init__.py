"""Pictures of `Results`. Each function takes `ax=` and returns the Axes."""

from labkit.plot.comparisons import compare, room, throughput
from labkit.plot.memory import job_memory, memory_over_time, stages
from labkit.plot.processes import gpu_processes, samples, timeline
from labkit.plot.style import png
from labkit.plot.sweeps import gpu_per_workers, memory_per_worker, speed, startup_time
from labkit.plot.waiting import steps, tuning

__all__ = [
    "compare",
    "gpu_per_workers",
    "gpu_processes",
    "job_memory",
    "memory_over_time",
    "memory_per_worker",
    "png",
    "room",
    "samples",
    "speed",
    "stages",
    "startup_time",
    "steps",
    "throughput",
    "timeline",
    "tuning",
]
