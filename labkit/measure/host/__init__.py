"""This machine from outside a job: memory, NVML and the process tree.

`host.system` answers whatever differs between operating systems, each of which has a file here.
"""

import sys

from labkit.measure.host.base import MIB, System
from labkit.measure.host.linux import Linux
from labkit.measure.host.macos import MacOS
from labkit.measure.host.windows import Windows

__all__ = ["MIB", "system"]

system: System = {"darwin": MacOS, "win32": Windows}.get(sys.platform, Linux)()
