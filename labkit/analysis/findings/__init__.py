"""From one run's tables to findings. Each is one function, registered with `@finding`.

A false alarm is worse than a miss, so a "problem" needs measured evidence of its cause.
"""

from importlib import import_module

from labkit.analysis.findings.check import CHECKS
from labkit.analysis.findings.evidence import Evidence
from labkit.analysis.tables.rows import Finding

# In the order in which they are shown.
for _topic in (
    "hang",
    "deaths",
    "startup",
    "memory",
    "growth",
    "gpu",
    "duplicates",
    "data",
    "inheritance",
    "settings",
    "bottleneck",
    "threads",
):
    import_module(f"{__name__}.{_topic}")


def findings(evidence: Evidence) -> list[Finding]:
    """Every finding of one run, problems first, and each only once for a place."""
    found: dict[tuple[str, str | None], Finding] = {}
    everything = [finding for check in CHECKS.values() for finding in check.run(evidence)]
    for finding in sorted(everything, key=lambda finding: finding.severity != "problem"):
        found.setdefault((finding.code, finding.where), finding)
    return list(found.values())


def unchecked(evidence: Evidence) -> dict[str, str]:
    """The findings that this run could not show, each with the reason."""
    return {code: why for code, check in CHECKS.items() if (why := check.lacks(evidence))}
