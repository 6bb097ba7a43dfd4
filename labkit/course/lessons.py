"""`lab = labkit.lesson(name)`: labkit's own functions, adapted to the learner's machine.

Where the machine cannot run an experiment, or LABKIT_RECORDED=1, `lab` returns the recorded one
under a label. LABKIT_SCALE multiplies the samples of the larger experiments.
"""

import itertools
import os
import sys
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Literal

import labkit
from labkit import host
from labkit.analysis.results import Results
from labkit.api.forecast import Forecast
from labkit.api.steps import plan
from labkit.course import checks, launchers, lesson_name, recordings
from labkit.course.checks.verdict import Verdict
from labkit.course.launchers import adapt
from labkit.course.predictions import Prediction
from labkit.course.recordings import Request
from labkit.errors import (
    InvalidValue,
    RunWarning,
    Unavailable,
)
from labkit.experiment import Experiment
from labkit.launch import limits
from labkit.views.notebook import show

# Without PSS and USS these lessons would be false.
_NEED_SHARING = ("reading-memory", "one-copy", "sharing-a-machine")
_SWEEP_OPTIONS = ("repeats", "out", "progress")
SMALL = 10_000  # Experiments with fewer samples are about who read which, and are never scaled.


def lesson(name: str) -> "Lesson":
    return Lesson(lesson_name(name))


class Lesson:
    def __init__(self, name: str) -> None:
        self.name = name
        self.measured: dict[str, Results] = {}  # The steps that ran here, by name.
        self._pilots: dict[Experiment, Results] = {}
        try:
            self.scale = float(os.environ.get("LABKIT_SCALE") or 1)
        except ValueError:
            self.scale = 0
        if not 0 < self.scale < 1e6:
            raise InvalidValue("LABKIT_SCALE must be a number above 0, such as 0.5 or 10.")

    @property
    def cores(self) -> int:
        """The cores of the machine whose results this lesson shows: this one, or the recorded one."""
        if self._why_recorded():
            return recordings.recorded(self.name).runs[0].meta["machine"]["cores"]
        return host.system.cores()

    def run(self, experiment: Experiment, *, step: str | None = None, **changes: Any) -> Results:
        """`step` names the recording, here and below."""
        one = experiment.replace(**changes)
        return self._step(step, Request([one]), lambda: labkit.run(self._sized(one)))

    def sweep(self, experiment: Experiment, *, step: str | None = None, **values: Any) -> Results:
        return self._step(
            step,
            _swept(experiment, values),
            lambda: labkit.sweep(self._sized(experiment), **values),
        )

    def run_together(
        self, experiments: Sequence[Experiment], *, step: str | None = None
    ) -> Results:
        return self._step(
            step,
            Request(experiments, together=True),
            lambda: labkit.run_together(map(self._sized, experiments)),
        )

    def watch(
        self,
        script: str,
        *others: str,
        step: str | None = None,
        shared_mib: float = 0,
        needs: Literal["fork", "Linux"] | None = None,
        stop_if_silent: bool = False,
    ) -> Results:
        """Watch `python script`. `others` are the files that it imports.

        `shared_mib` is the room that its batches need in shared memory.
        """

        def measure() -> Results:
            limits.check_shared_memory(shared_mib)
            if needs not in (None, host.system.name, *host.system.start_methods()):
                raise Unavailable(f"This script needs {needs}, and this is {host.system.name}.")
            return launchers.watch(script, seconds=300, stop_if_silent=stop_if_silent)

        return self._step(step, Request(files=(script, *others)), measure)

    def forecast(self, experiment: Experiment, *, step: str | None = None) -> Forecast:
        numbers = itertools.count(1)

        def pilot(small: Experiment) -> Results:
            name = step and f"{step}-pilot-{next(numbers)}"
            if small not in self._pilots:
                self._pilots[small] = self._step(
                    name, Request([small]), lambda: labkit.run(adapt(small))
                )
            return self._pilots[small]

        return labkit.forecast(experiment, run=pilot)

    def from_gpu_machine(self, experiment: Experiment, *, step: str, **values: Any) -> Results:
        """This sweep as it was recorded on a machine with a GPU. Nothing runs here."""
        found = recordings.recorded(self.name, "gpu", step)
        if change := _swept(experiment, values).differs_from(found):
            raise InvalidValue(
                f"The recording {step!r} is of another experiment: {change}. Undo your change, or "
                f"look at it with labkit.recorded({self.name!r}, 'gpu', {step!r})."
            )
        _label(found, "")
        return found

    def explorer(self, experiment: Experiment, **options: Any) -> Any:
        return labkit.explorer(adapt(experiment), **options) if "IPython" in sys.modules else None

    def predict(self, question: str, answers: dict[str, float]) -> Prediction:
        """Ask for a prediction. Each answer comes with the largest value that it stands for."""
        return Prediction(question, answers)

    def check(self, exercise: str, answer: Any) -> Verdict:
        """Run an answer for real, and show it beside the target."""
        return checks.check(exercise, answer)

    def say(self, text: str) -> None:
        """Show a sentence that was computed from a measurement."""
        show(text, "info")

    def record(self, file: Path) -> None:
        """Save this lesson's runs in one zip file."""
        recordings.record(sum(self.measured.values(), Results()), Path(file))

    def _sized(self, experiment: Experiment) -> Experiment:
        scale = self.scale if experiment.samples >= SMALL else 1
        return adapt(experiment).replace(samples=max(1, round(experiment.samples * scale)))

    def _step(self, step: str | None, request: Request, measure: Callable[[], Results]) -> Results:
        if (reason := self._why_recorded()) and (found := self._recorded(step, request, reason)):
            return found
        digest = request.digest()
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", RunWarning)  # Results show it when displayed.
                results = measure()
        except Unavailable as error:
            if found := self._recorded(step, request, str(error)):
                return found
            raise
        step = step or f"step-{len(self.measured) + 1}"
        self.measured[step] = results
        for run in results.runs:
            run.meta["step"], run.meta["step_digest"] = step, digest
        if results.summary["busy"].any():
            text = (
                "The machine was busy with other work, so trust the counts here and not the times."
            )
            show(text, "note")
        return results

    def _why_recorded(self) -> str | None:
        """Why the whole lesson runs on its recording, if it does."""
        if os.environ.get("LABKIT_RECORDED", "0") not in ("", "0"):
            return "LABKIT_RECORDED is set."
        if self.name in _NEED_SHARING and (gaps := host.system.memory_gaps()):
            return f"This lesson needs PSS, and {gaps['pss']}."
        return None

    def _recorded(self, step: str | None, request: Request, reason: str) -> Results | None:
        """The step's recording, if it is of this very request. Without a name, any step's."""
        for name, found in recordings.steps(self.name, "cpu").items():
            if step in (name, None) and not request.differs_from(found):
                _label(found, reason)
                return found
        return None


def _swept(experiment: Experiment, values: dict[str, Any]) -> Request:
    axes = {name: value for name, value in values.items() if name not in _SWEEP_OPTIONS}
    return Request([one for one, _ in plan(experiment, values.get("repeats", 1), axes)])


def _label(recording: Results, reason: str) -> None:
    text = f"Recorded, not measured now: {recording.summary['machine'].iloc[0]}. {reason}".strip()
    show(text, "note")
