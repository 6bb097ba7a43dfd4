"""This machine from outside a job: memory, NVML and the process tree.

`host.system` answers whatever differs between operating systems, each of which has a file here.
"""

import sys

from labkit.host.base import MIB, System
from labkit.host.linux import Linux
from labkit.host.macos import MacOS
from labkit.host.windows import Windows

__all__ = ["MIB", "system"]

system: System = {"darwin": MacOS, "win32": Windows}.get(sys.platform, Linux)()
