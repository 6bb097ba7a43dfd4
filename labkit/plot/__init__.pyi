# For editors and type checkers, which do not run `__getattr__`.
from labkit.plot.comparisons import compare as compare
from labkit.plot.comparisons import room as room
from labkit.plot.comparisons import throughput as throughput
from labkit.plot.lockstep import ranks as ranks
from labkit.plot.memory import job_memory as job_memory
from labkit.plot.memory import memory_over_time as memory_over_time
from labkit.plot.memory import stages as stages
from labkit.plot.processes import gpu_processes as gpu_processes
from labkit.plot.processes import samples as samples
from labkit.plot.processes import timeline as timeline
from labkit.plot.style import png as png
from labkit.plot.sweeps import gpu_per_workers as gpu_per_workers
from labkit.plot.sweeps import memory_per_worker as memory_per_worker
from labkit.plot.sweeps import speed as speed
from labkit.plot.sweeps import startup_time as startup_time
from labkit.plot.waiting import steps as steps
from labkit.plot.waiting import tuning as tuning
