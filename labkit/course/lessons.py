"""`lab = labkit.lesson(name)`: labkit's own functions, adapted to the learner's machine.

Where the machine cannot run an experiment, or LABKIT_RECORDED=1, `lab` returns the recorded one
under a label. LABKIT_SCALE multiplies the samples of the larger experiments.
"""

import contextlib
import functools
import itertools
import math
import os
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal

import labkit
from labkit.course import launchers, pages, progress, recordings, replay
from labkit.course.checks import exercises
from labkit.course.checks.verdict import Verdict
from labkit.course.launchers import adapt
from labkit.course.mystery.job import Mystery
from labkit.course.names import lesson_name
from labkit.course.player import Player
from labkit.course.predictions import Prediction
from labkit.course.questions import Quiz
from labkit.course.recordings import Request
from labkit.course.room.notes import Notebook, Point, learners_name
from labkit.errors import Interrupted, InvalidValue, RunWarning, Unavailable
from labkit.experiment import Experiment, parse
from labkit.lab.forecast import Forecast
from labkit.lab.results import Results
from labkit.lab.steps import plan
from labkit.measure import host
from labkit.measure.launch import limits
from labkit.views.listing import Listing
from labkit.views.notebook import shell, show

# These lessons would be false without USS, and their forked workers without PSS.
_NEED_SHARING = ("reading-memory", "one-copy", "sharing-a-machine")
_SWEEP_OPTIONS = ("repeats", "out", "progress")
SMALL = 10_000  # Experiments with fewer samples are about who read which, and are never scaled.


Needs = Literal["fork", "Linux"] | None


def lesson(name: str | int) -> "Lesson":
    """Return the helper of a lesson, by its name or number. In a notebook it also adds `%%dataset`."""
    if shell():
        labkit.load_ipython_extension(shell())
    lab = Lesson(lesson_name(name))
    if lab._notebook.folder:
        show(
            "Your instructor can see your progress: your predictions, your answers, the messages of your "
            f"checks and the numbers from your runs are noted under the name {learners_name()}. "
            "Your code is not.",
            "info",
        )
        lab._notebook.note("opened")
    return lab


class Lesson:
    def __init__(self, name: str) -> None:
        self.name = name
        self.measured: dict[str, Results] = {}  # The steps that ran here, by name.
        self._pilots: dict[Experiment, Results] = {}
        self._predictions: dict[tuple[str, ...], Prediction] = {}
        self._notebook = Notebook(name)
        self._mystery: Mystery | None = None
        self._busy_in_cell: int | None = None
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

    def run(
        self,
        experiment: Experiment,
        *,
        step: str | None = None,
        needs: Needs = None,
        **changes: Any,
    ) -> Results:
        """Run an experiment, or show the recording `step` if the machine lacks what it `needs`."""
        changed = experiment.replace(**changes)
        return self._step(step, Request([changed]), lambda: labkit.run(self._sized(changed)), needs)

    def sweep(self, experiment: Experiment, *, step: str | None = None, **values: Any) -> Results:
        return self._step(
            step,
            _swept(experiment, values),
            lambda: labkit.sweep(self._sized(experiment, "ranks" in values), **values),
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
        needs: Needs = None,
        stop_if_silent: bool = False,
        ranks: int | None = None,
    ) -> Results:
        """Watch a script, under torchrun if it has `ranks`. `others` are the files that it imports.

        `shared_mib` is the room that its batches need in shared memory.
        """

        def measure() -> Results:
            limits.check_shared_memory(shared_mib)
            return launchers.watch(script, seconds=300, stop_if_silent=stop_if_silent, ranks=ranks)

        return self._step(step, Request(files=(script, *others)), measure, needs)

    def torchrun(self, script: str, *, ranks: int = 2) -> str:
        """Run `torchrun --nproc-per-node RANKS script`, on loopback, and return what it printed."""
        with _working(f"Running {script}"):
            return launchers.printed_under_torchrun(script, parse("ranks", ranks))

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
        """Return this sweep as it was recorded on a machine with a GPU. Nothing runs here."""
        found = recordings.recorded(self.name, "gpu", step)
        if change := _swept(experiment, values).differs_from(found):
            raise InvalidValue(
                f"The recording {step!r} is of another experiment: {change}. Undo your change, or "
                f"look at it with labkit.recorded({self.name!r}, 'gpu', {step!r})."
            )
        _label(found, "")
        return found

    def explorer(self, experiment: Experiment, **options: Any) -> Any:
        """Return the explorer. It begins with spawn if this machine cannot measure the lesson's method."""
        method = experiment.start_method
        if method not in (None, *host.system.start_methods()) or _forks_unseen(experiment):
            experiment = experiment.replace(start_method="spawn")
        if not shell():
            return None
        return labkit.explorer(adapt(experiment, ranks_may_change=True), **options)

    def script(
        self, experiment: Experiment, *, since: Experiment | None = None, at: str | None = None
    ) -> Listing:
        """Show an experiment's script, open `at` a line's first words or where it differs `since` another."""
        earlier = adapt(since).script() if since else None
        return Listing(adapt(experiment).script(), earlier, at)

    def replay(self, results: Results) -> Player:
        """Show a run's loader at work, moment by moment."""
        return replay.replay(results)

    def page_map(self) -> Player:
        """Show the pages that a forked process copies as it reads a list, and one array."""
        return pages.page_map(self._why_recorded())

    def predict(self, question: str, answers: dict[str, float]) -> Prediction:
        """Ask for a prediction. Each answer comes with the largest value that it stands for.

        A click makes its cell the active one, so Shift+Enter runs it again. The choice is kept.
        """
        return self._predictions.setdefault(
            (question, *answers), Prediction(question, answers, self._notebook)
        )

    def check(self, exercise: str, answer: Any) -> Verdict:
        """Run an answer for real, and show it beside the target."""
        with _working("Checking your answer"):
            verdict = exercises.check(exercise, answer, self._mystery)
        if verdict.checked:
            # An error's own words come last, and the lines before them may quote the learner's code.
            first, *rest = verdict.message.splitlines()
            self._notebook.note("check", exercise, " ".join([first, *rest[-1:]]), verdict.passed)
        return verdict

    def questions(self) -> Quiz:
        """Show the lesson's three quick questions. The choices are kept if the cell runs again."""
        return self._quiz

    @functools.cached_property
    def _quiz(self) -> Quiz:
        return Quiz(self.name, self._notebook)

    def mystery(self, name: str | None = None) -> Mystery:
        """Write the mystery job for a name into a folder of its own. By default, that is the login."""
        name = name or learners_name()
        self._mystery = Mystery(name, "-".join(["mystery", *re.findall(r"\w+", name.lower())])[:60])
        return self._mystery

    def symptoms(self, mystery: Mystery) -> Any:
        """Run a mystery job and its healthy twin, and return a table of what each does."""
        with _working("Running your job, and a healthy one"):
            table = mystery.symptoms()
        self.measured["before"] = mystery.original.run
        return table

    def say(self, text: str) -> None:
        """Show a sentence that was computed from a measurement."""
        show(text, "info")

    def _sized(self, experiment: Experiment, ranks_may_change: bool = False) -> Experiment:
        scale = self.scale if experiment.samples >= SMALL else 1
        return adapt(experiment, ranks_may_change).replace(
            samples=max(1, round(experiment.samples * scale))
        )

    def _step(
        self,
        step: str | None,
        request: Request,
        measure: Callable[[], Results],
        needs: Needs = None,
    ) -> Results:
        """Measure a step, or return its recording if this machine cannot or should not."""
        reason = self._why_recorded()
        if self.name in _NEED_SHARING and any(map(_forks_unseen, request.experiments)):
            gap = host.system.memory_gaps()["pss"]
            reason = reason or f"It takes PSS to measure forked workers, and {gap}."
        if reason and (found := self._recorded(step, request, reason)):
            return found
        digest = request.digest()
        try:
            if needs not in (None, host.system.name, *host.system.start_methods()):
                raise Unavailable(f"This step needs {needs}, and this is {host.system.name}.")
            with warnings.catch_warnings(), _working(request.doing()):
                warnings.simplefilter("ignore", RunWarning)  # Results show it when displayed.
                results = measure()
        except Unavailable as error:
            if found := self._recorded(step, request, str(error)):
                return found
            raise
        step = step or f"step-{len(self.measured) + 1}"
        self.measured[step] = results
        for run in results.runs:
            run.meta["step"] = step
            run.meta["step_digest"] = digest
        self._note_runs(step, results)
        return self._told_if_busy(results)

    def _note_runs(self, step: str, results: Results) -> None:
        """Note the runs that have workers, for the room's two plots."""
        rows = results.summary.query("status == 'ok'").dropna(subset="start_method_used")
        columns = ["start_method_used", "num_workers", "first_batch_s", "worker_uss_mib"]
        for method, workers, *figures in rows[columns].itertuples(index=False):
            wait_s, mib = (None if math.isnan(figure) else float(figure) for figure in figures)
            self._notebook.note("run", step, point=Point(method, int(workers), wait_s, mib))

    def _told_if_busy(self, results: Results) -> Results:
        """Say once in a cell that the machine was busy, in place of a note on each result."""
        if not results.summary["busy"].any():
            return results
        cell = getattr(shell(), "execution_count", 0)
        if cell != self._busy_in_cell:
            show(
                "The machine was busy with other work, so trust the counts and not the times.",
                "note",
            )
        self._busy_in_cell = cell
        for run in results.runs:
            run.meta["told_busy"] = True
        return Results(results.runs)

    def _why_recorded(self) -> str | None:
        """Return why the whole lesson runs on its recording, if it does."""
        if os.environ.get("LABKIT_RECORDED", "0") not in ("", "0"):
            return "LABKIT_RECORDED is set."
        if self.name in _NEED_SHARING and "uss" in (gaps := host.system.memory_gaps()):
            return f"This lesson needs USS, and {gaps['uss']}."
        return None

    def _recorded(self, step: str | None, request: Request, reason: str) -> Results | None:
        """Return the step's recording, if it is of this very request. Without a name, any step's."""
        for name, found in recordings.steps(self.name, "cpu").items():
            if step in (name, None) and not request.differs_from(found):
                _label(found, reason)
                return found
        return None


@contextlib.contextmanager
def _working(doing: str) -> Iterator[None]:
    try:
        with progress.shown(doing):
            yield
    except KeyboardInterrupt:
        raise Interrupted from None


def _forks_unseen(e: Experiment) -> bool:
    """Return whether an experiment forks workers on a system that cannot say what they share."""
    return e.start_method == "fork" and e.num_workers > 0 and "pss" in host.system.memory_gaps()


def _swept(experiment: Experiment, values: dict[str, Any]) -> Request:
    axes = {name: value for name, value in values.items() if name not in _SWEEP_OPTIONS}
    return Request([each for each, _ in plan(experiment, values.get("repeats", 1), axes)])


def _label(recording: Results, reason: str) -> None:
    text = f"Recorded, not measured now: {recording.summary['machine'].iloc[0]}. {reason}".strip()
    show(text, "note")
