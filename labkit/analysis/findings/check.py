"""`@finding`: a finding's code, lesson, the evidence that it needs and its fix, in one place."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from labkit.analysis.findings import needs
from labkit.analysis.findings.evidence import Evidence
from labkit.analysis.tables.rows import Finding


@dataclass(frozen=True)
class Found:
    message: str
    where: str | None
    problem: bool = True
    """False makes it a note."""
    fix: str | None = None
    """For a case that the registered fix does not fit."""
    weight: float = 0
    """How bad it is. Of several at one place, the worst is quoted."""
    details: str | None = None


Look = Callable[[Evidence], Iterable[Found]]


@dataclass(frozen=True)
class Check:
    code: str
    lesson: str
    needed: Sequence[needs.Need]
    fix: str
    look: Look

    def run(self, evidence: Evidence) -> Iterator[Finding]:
        for found in sorted(self.look(evidence), key=lambda found: -found.weight):
            yield Finding(
                code=self.code,
                severity="problem" if found.problem else "note",
                message=found.message,
                where=found.where,
                fix=found.fix or self.fix,
                lesson=self.lesson,
                details=found.details,
            )

    def lacks(self, evidence: Evidence) -> str | None:
        """Why finding nothing would prove nothing in this run."""
        reasons = (need(evidence) for need in (*needs.ALWAYS, *self.needed))
        return next(filter(None, reasons), None)


CHECKS: dict[str, Check] = {}


def finding(
    code: str, *, lesson: str, needs: Sequence[needs.Need], fix: str
) -> Callable[[Look], Look]:
    def register(look: Look) -> Look:
        CHECKS[code] = Check(code, lesson, needs, fix, look)
        return look

    return register
