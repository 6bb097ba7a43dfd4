"""The findings. Each is one function, registered with `@finding`, in the file of its topic.

A false alarm is worse than a miss, so a "problem" needs measured evidence of its cause.
"""

from labkit.diagnose.findings.check import CHECKS, Found, finding
from labkit.diagnose.findings.evidence import Evidence, grouped
from labkit.diagnose.findings.gains import Saving

__all__ = ["CHECKS", "Evidence", "Found", "Saving", "finding", "grouped"]
