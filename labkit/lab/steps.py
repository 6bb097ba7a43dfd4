"""What `run`, `sweep` and the explorer share: planning steps, taking them, and concluding."""

import contextlib
import itertools
import math
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from labkit.errors import (
    Interrupted,
    InvalidType,
    InvalidValue,
    RunWarning,
    StoppedEarly,
)
from labkit.experiment import Experiment, parse, parse_several
from labkit.lab.results import Results
from labkit.measure.host.files import StrPath
from labkit.measure.launch import command, limits
from labkit.measure.launch.supervise import Control, Job, supervise
from labkit.measure.records import folders
from labkit.measure.records.run import Run

if TYPE_CHECKING:
    from torch.utils.data import DataLoader

Subject: TypeAlias = "Experiment | DataLoader[Any] | None"
_last: list[Run] = []


class Step(NamedTuple):
    """One run of a plan."""

    experiment: Experiment
    repeat: int = 0


def last_results() -> Results:
    """Return what the latest `run`, `sweep` or `run_together` measured, even if it was interrupted."""
    return Results(_last)


def remember(control: Control) -> None:
    """Have `last_results` give this control's runs from now on, so no interrupt can come too early."""
    global _last
    _last = control.runs


def given(experiment: object, other: str = "") -> Experiment:
    if experiment is not None and not isinstance(experiment, Experiment):
        raise InvalidType(f"Expected a labkit.Experiment(...){other}, not {experiment!r:.200}.")
    return experiment or Experiment()


@contextlib.contextmanager
def subject(what: Subject, step: Callable[[Any], Any] | None = None) -> Iterator[Experiment]:
    """Yield an experiment as it is, or the one that reads a DataLoader for as long as this is open."""
    data = sys.modules.get("torch.utils.data")  # Without it, there can be no DataLoader.
    if not (data and isinstance(what, data.DataLoader)):
        if data and isinstance(what, data.Dataset):
            raise InvalidType(
                "That is a dataset. Wrap it first: DataLoader(dataset, batch_size=...)."
            )
        yield given(what, " or a torch DataLoader")
        return
    from labkit.measure.launch import packing

    with tempfile.TemporaryDirectory(prefix="labkit-") as folder:
        yield packing.pack(what, Path(folder), step)


def changed(experiment: Experiment, changes: dict[str, Any]) -> Experiment:
    """Return the experiment with these changes. Your own loader needs a launcher for several ranks."""
    if experiment.has_own_loader and experiment.launcher == "python" and "ranks" in changes:
        changes = {"launcher": "spawn", **changes}
    return experiment.replace(**changes)


def parse_repeats(repeats: Any) -> int:
    try:
        return parse("epochs", repeats)
    except ValueError:
        raise InvalidValue(
            f"repeats={repeats!r} is not valid. Use a whole number from 1."
        ) from None


def plan(experiment: Experiment, repeats: int, values: dict[str, Any]) -> list[Step]:
    """Return a step for every combination of the values, all of them once before any is repeated."""
    repeats = parse_repeats(repeats)
    axes = {name: parse_several(name, several) for name, several in values.items()}
    limits.check_count("sweep_runs", repeats * math.prod(map(len, axes.values())))
    grid = [
        changed(experiment, dict(zip(axes, combination, strict=True)))
        for combination in itertools.product(*axes.values())
    ]
    return [Step(point, repeat) for repeat in range(repeats) for point in grid]


def execute(
    steps: list[Step],
    out: StrPath | None,
    control: Control,
    *,
    resume: bool = False,
    on_run: Callable[[Run], Any] = lambda _: None,
) -> list[Run]:
    """Check every step, then run them in turn. A failed run does not stop the rest."""
    for experiment in dict.fromkeys(step.experiment for step in steps):
        limits.check(experiment)
        command.script_for(experiment)  # Some settings together have none.
    folder = folders.claim(out) if out is not None else None
    run_job: Callable[[Job, Path | None, Control], Run] = supervise
    if resume and folder:
        from labkit.lab.resume import Resumer  # Code for saved runs loads only with a folder.

        run_job = Resumer(folder).run
    runs = []
    try:
        for experiment, repeat in steps:
            job = command.job_for(experiment)
            job.purpose["repeat"] = repeat
            runs.append(run_job(job, folder, control))
            on_run(runs[-1])
            if control.interrupted or control.cancel.is_set():
                break
    except KeyboardInterrupt:
        control.interrupted = True
    except OSError as error:
        if not runs:
            raise
        warnings.warn(f"The sweep stopped early. {error}", StoppedEarly, stacklevel=2)
    update_summary(folder, runs)
    return runs


def update_summary(folder: Path | None, runs: list[Run]) -> None:
    """Add these runs to the folder's summary.csv, if there is a folder."""
    if folder is not None:
        from labkit.lab import folder_summary

        folder_summary.update(folder, runs)


def conclude(work: Callable[[Control], list[Run]]) -> Results:
    """Do the work and return its results, with a warning for each run that did not succeed."""
    control = Control()
    remember(control)
    runs = work(control)
    if control.interrupted:  # A second interrupt may have kept the last run from being returned.
        control.runs[:] = {run.id: run for run in runs + control.runs}.values()
        raise Interrupted
    control.runs[:] = runs
    results = Results(runs)
    failed = results.summary[results.summary["status"] != "ok"]
    messages = [
        f"A run ended with status {status!r}: {error.splitlines()[-1]} (see summary.error)"
        for status, error in zip(failed["status"], failed["error"], strict=True)
    ]
    for message in dict.fromkeys(messages + results._spread_warnings()):
        warnings.warn(message, RunWarning, stacklevel=3)
    return results
