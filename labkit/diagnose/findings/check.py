"""`@finding`: a finding's code, lesson, the evidence that it needs and its fix, in one place."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from labkit.diagnose.findings import fixes, needs
from labkit.diagnose.findings.evidence import Evidence
from labkit.diagnose.findings.gains import Saving, gain_and_cost
from labkit.measure.tables.rows import Finding
from labkit.probe.events import Blindness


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
    saves: Saving = Saving()


Finder = Callable[[Evidence], Iterable[Found]]


@dataclass(frozen=True)
class Check:
    code: str
    lesson: str
    needed: Sequence[needs.Need]
    fix: str
    find: Finder
    hidden_by: Sequence[Blindness]
    """The probe's blind spots that could hide it."""

    def run(self, evidence: Evidence) -> Iterator[Finding]:
        """Yield this check's findings in a run, the worst first."""
        for found in sorted(self.find(evidence), key=lambda found: -found.weight):
            fix = found.fix or self.fix
            if "SharedList" in fix and evidence.run.watched:
                fix += f" {fixes.GET_SHARED_LIST}"
            if "num_workers" in fix and (option := _workers_option(evidence, found.where)):
                fix = re.sub(
                    r"num_workers(=| to )", lambda _: f"{option} (num_workers) to ", fix, count=1
                )
            gain, cost = gain_and_cost(self.code, found.saves, evidence)
            yield Finding(
                code=self.code,
                severity="problem" if found.problem else "note",
                message=found.message,
                where=found.where,
                fix=fix,
                lesson=self.lesson,
                details=found.details,
                gain=gain,
                cost=cost,
            )

    def lacks(self, evidence: Evidence, raised_in: Evidence | None = None) -> str | None:
        """Return why finding nothing would prove nothing in this run.

        A blind spot is no reason if an earlier run had it too, and the finding was `raised_in` that.
        """
        needed = (*needs.ALWAYS, *self.needed, needs.room_in_the_log)
        reasons = (need(evidence) for need in needed)
        harmless = needs.blind_spots(raised_in, self.hidden_by) if raised_in else []
        unseen = [why for why in needs.blind_spots(evidence, self.hidden_by) if why not in harmless]
        return next(filter(None, reasons), next(iter(unseen), None))


def _workers_option(evidence: Evidence, where: str | None) -> str | None:
    """Return the script's own option for the workers of the loader at a place, if it has one."""
    options = (loader.workers_option for loader in evidence.loaders if loader.where == where)
    return next(options, None)


CHECKS: dict[str, Check] = {}


def finding(
    code: str,
    *,
    lesson: str,
    needs: Sequence[needs.Need],
    fix: str,
    hidden_by: Sequence[Blindness] = (),
) -> Callable[[Finder], Finder]:
    """Return a decorator that registers a check. docs/architecture.md has an example."""

    def register(find: Finder) -> Finder:
        CHECKS[code] = Check(code, lesson, needs, fix, find, hidden_by)
        return find

    return register
