"""Runs every check on one run."""

import weakref
from importlib import import_module

from labkit.diagnose.findings import CHECKS, Evidence
from labkit.measure.tables.rows import Finding
from labkit.measure.tables.tables import Tables

__all__ = ["CHECKS", "Diagnosis", "diagnose"]

# The files in `findings/` that register checks, in the order in which their findings are shown.
# It is one text, with a space between names.
_TOPICS = (
    "hang deaths startup memory growth cuda duplicates leaks data streams inheritance staleness "
    "settings ranks bottleneck threads"
)
for _topic in _TOPICS.split():
    import_module(f"labkit.diagnose.findings.{_topic}")


class Diagnosis:
    """A run's evidence and its findings: problems first, and each only once for a place."""

    def __init__(self, evidence: Evidence) -> None:
        self.evidence = evidence
        found: dict[tuple[str, str | None], Finding] = {}
        everything = [finding for check in CHECKS.values() for finding in check.run(evidence)]
        for finding in sorted(everything, key=lambda finding: finding.severity != "problem"):
            found.setdefault((finding.code, finding.where), finding)
        self.found = list(found.values())
        self.problems = [finding.code for finding in self.found if finding.severity == "problem"]

    def unchecked(self) -> dict[str, str]:
        """Return the findings that this run could not show, each with the reason."""
        reasons = {code: check.lacks(self.evidence) for code, check in CHECKS.items()}
        return {code: reason for code, reason in reasons.items() if reason}


_made: weakref.WeakKeyDictionary[Tables, Diagnosis] = weakref.WeakKeyDictionary()


def diagnose(tables: Tables) -> Diagnosis | None:
    """Return a run's diagnosis, which is made only once. A row of a summary.csv has none."""
    if tables not in _made and not tables.run.only_summary:
        _made[tables] = Diagnosis(Evidence(tables.trace))
    return _made.get(tables)
