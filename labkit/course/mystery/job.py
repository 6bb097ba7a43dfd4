"""A learner's mystery job, as the last lesson and `labkit mystery` use it."""

import tempfile
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

from labkit.course.checks.verdict import Criterion, NotYet, Verdict, exactly
from labkit.course.mystery import score, trial
from labkit.course.mystery.case import FAULTS, case_for
from labkit.lab.results import Results
from labkit.measure.host.files import StrPath
from labkit.text import nearest


class Mystery:
    """Making one writes `train.py` into the folder, unless it is there already."""

    def __init__(self, name: str, folder: StrPath) -> None:
        self._case = case_for(name)
        self.file = self._case.write(folder)

    def __repr__(self) -> str:
        return f"Your job is {self.file}."

    @cached_property
    def original(self) -> trial.Trial:
        """A run of the job as it was written, whatever has become of the file."""
        return self._trial_of(self._case.script(), "the original job")

    @cached_property
    def _twin(self) -> trial.Trial:
        return self._trial_of(self._case.script(faults=()), "the healthy job")

    def _trial_of(self, text: str, title: str) -> trial.Trial:
        if self.file.is_file() and self.file.read_text("utf-8", "replace") == text:
            return trial.run(self._case, self.file, title)
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder, "train.py")
            file.write_text(text, encoding="utf-8")
            return trial.run(self._case, file, title)

    def symptoms(self) -> Any:
        """Return a table of what the original job does, beside its healthy twin."""
        return score.side_by_side({"original": self.original, "healthy": self._twin})

    def runs(self) -> Results:
        """Return the runs of the original job and of its healthy twin, each with its label."""
        for label, one in (("original", self.original), ("healthy", self._twin)):
            one.run.runs[0].meta["settings"]["label"] = label
        return Results([*self.original.run.runs, *self._twin.run.runs])

    def slowdown(self) -> float:
        """Return how many times as long as its healthy twin the original job trains."""
        return self.original.seconds / self._twin.seconds

    def faults(self) -> list[str]:
        """Return the answer: the names of this job's faults."""
        return list(self._case.faults)

    def solution(self) -> Path:
        """Write the healthy twin beside the job as `healthy.py`, unless that exists, and return its path."""
        file = self.file.with_name("healthy.py")
        if not file.exists():
            file.write_text(self._case.script(faults=()), encoding="utf-8")
        return file

    def diagnosis(self, suspects: Any) -> Iterator[Criterion]:
        """Yield how a list of suspected faults compares with the real ones, without naming those."""
        if not isinstance(suspects, list | tuple | set) or not suspects:
            raise NotYet("Put the names of your suspects in the list, then run both cells again.")
        for name in suspects:
            if name not in FAULTS:
                raise NotYet(f"There is no fault {name!r}. {nearest(name, FAULTS)}")
        real = set(self._case.faults)
        advice = (
            "One of those is not in your job. A fault can also raise the numbers in other rows."
        )
        yield exactly("Faults that you named wrongly", len(set(suspects) - real), 0, advice)
        advice = "There is more. Compare each row of the table with the healthy job's."
        yield exactly("Faults that you have not named", len(real - set(suspects)), 0, advice)

    def score(self, file: StrPath | None = None) -> Verdict:
        """Run the learner's version, and return its score beside the original and the healthy twin."""
        try:
            yours = trial.run(self._case, Path(file or self.file), "your version")
        except NotYet as error:
            first, _, rest = str(error).partition("\n")
            return score.Score([], f"{first} {rest}".strip())
        return score.score(self._case, self.original, yours, self._twin)
