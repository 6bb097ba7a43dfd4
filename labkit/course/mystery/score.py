"""Sets a learner's version of their job beside the original and its healthy twin."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import pandas as pd

from labkit.course.checks.verdict import Criterion, Verdict
from labkit.course.mystery.case import Case
from labkit.course.mystery.trial import Trial
from labkit.views.blocks import Block, as_html, as_text, block, table

SLOWER = 1.3
EXTRA_MIB = 100


class Symptom(NamedTuple):
    what: str
    value: Callable[[Trial], str]
    is_healthy: Callable[[Trial, Trial], bool]
    """It is given a trial, and the healthy twin's."""


def _listed(numbers: list[int] | list[float]) -> str:
    return ", ".join(f"{number:,g}" for number in numbers)


def _was_busy(trial: Trial, twin: Trial) -> bool:
    return bool((trial.run + twin.run).summary["busy"].any())


def _keeps_pace(trial: Trial, twin: Trial) -> bool:
    """Return whether a trial is about as fast as the twin. On a busy machine, only counts are trusted."""
    if _was_busy(trial, twin):
        return trial.workers_started >= twin.workers_started
    return trial.seconds < SLOWER * twin.seconds


# One for each of `FAULTS`, in their order, and then the time.
SYMPTOMS = [
    Symptom(
        "Samples read in each epoch",
        lambda trial: _listed(trial.reads),
        lambda trial, twin: trial.reads == twin.reads,
    ),
    Symptom(
        "Different orders in 3 epochs",
        lambda trial: str(trial.orders),
        lambda trial, twin: trial.orders == twin.orders,
    ),
    Symptom(
        "Samples with another's noise",
        lambda trial: f"{trial.repeated_noise:.0%}",
        lambda trial, _: trial.repeated_noise < 0.02,
    ),
    Symptom(
        "Largest noise in each epoch",
        lambda trial: _listed(trial.largest_noise),
        lambda trial, twin: trial.largest_noise == twin.largest_noise,
    ),
    Symptom(
        "Wait for a later epoch's first batch",
        lambda trial: f"{trial.later_start_s:.2f} s",
        lambda trial, twin: (
            trial.workers_started <= twin.workers_started
            or set(trial.run.workers["start_method"]) == {"fork"}
            or trial.later_start_s < 0.5
        ),
    ),
    Symptom(
        "CPU time to read a sample",
        lambda trial: f"{trial.read_cpu_ms:.1f} ms",
        lambda trial, twin: trial.read_cpu_ms < twin.read_cpu_ms + 1,
    ),
    Symptom(
        "Sync share of ranks 0 and 1",
        lambda trial: ", ".join(f"{share:.0%}" for share in trial.sync_shares) or "not timed",
        lambda trial, _: not trial.uploads_in_the_loop,
    ),
    Symptom(
        "Memory of the job",
        lambda trial: f"{trial.memory_mib:,.0f} MiB",
        lambda trial, twin: trial.memory_mib < twin.memory_mib + EXTRA_MIB,
    ),
    Symptom(
        "From the first batch to the last step",
        lambda trial: f"{trial.seconds:.1f} s",
        _keeps_pace,
    ),
]


def side_by_side(trials: dict[str, Trial]) -> pd.DataFrame:
    """Return the symptoms of these trials, with a column for each."""
    cells = {name: [symptom.value(trial) for symptom in SYMPTOMS] for name, trial in trials.items()}
    return pd.DataFrame(cells, index=[symptom.what for symptom in SYMPTOMS])


@dataclass(repr=False)
class Score(Verdict):
    points: int = 0
    symptoms: pd.DataFrame | None = None

    def _blocks(self) -> Iterator[Block]:
        yield block(
            "heading",
            f"{self.message} Score: {self.points} of 100.",
            "good" if self.passed else "note",
        )
        if self.symptoms is not None:
            yield table(self.symptoms)

    def __repr__(self) -> str:
        return as_text(self._blocks())

    def _repr_html_(self) -> str:
        return as_html(self._blocks())


def score(case: Case, before: Trial, yours: Trial, twin: Trial) -> Score:
    """Return the score: the share of the faults that are gone, less any new ones. Lost work gives none."""
    symptoms = side_by_side({"original": before, "yours": yours, "healthy": twin})
    if lost := _lost_work(case, yours):
        return Score([], lost, points=0, symptoms=symptoms)
    criteria = [
        Criterion(
            s.what,
            s.value(yours),
            s.value(twin),
            s.is_healthy(yours, twin),
            f"{s.what} is still off.",
        )
        for s in SYMPTOMS
    ]
    marks = ["✓" if criterion.met else "✗" for criterion in criteria]
    *of_faults, of_time = criteria
    if of_time.met and _was_busy(yours, twin):
        marks[-1] = "not judged: a busy machine"
    symptoms.insert(0, "", marks)
    left = sum(not criterion.met for criterion in of_faults)
    if not left and not of_time.met:  # With a fault left, the time would count that one twice.
        left = 1
    points = round(100 * max(0, 1 - left / len(case.faults)))
    return Score(criteria, points=points, symptoms=symptoms)


def _lost_work(case: Case, trial: Trial) -> str | None:
    if trial.distinct != [case.samples] * case.epochs:
        return f"Every epoch must train on all {case.samples} samples."
    if min(trial.largest_noise) == 0:
        return "Keep the noise in each sample."
    if not trial.trains:
        return "The weights are not those that training on these batches gives. Keep the model and its steps."
    if not trial.keeps_the_waits:
        return "Keep `wait_for_storage`, `wait_for_gpu` and `upload`, and call them as often as before."
    return None
