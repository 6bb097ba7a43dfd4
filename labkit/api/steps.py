"""What `run`, `sweep` and the explorer share: planning steps, taking them, and concluding."""

import itertools
import json
import shutil
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from labkit.analysis.results import Results, write_summary
from labkit.errors import (
    InvalidType,
    InvalidValue,
    RunWarning,
    StoppedEarly,
)
from labkit.experiment import Experiment, parse, parse_several
from labkit.host import machine
from labkit.host.files import StrPath
from labkit.host.machine import Machine
from labkit.launch import command, limits
from labkit.launch.supervise import Control, supervise
from labkit.records import folders
from labkit.records.run import Purpose, Run

Plan = list[tuple[Experiment, int]]  # Each experiment with the number of its repeat.
_last = Results()


def last_results() -> Results:
    """What the latest `run`, `sweep` or `run_together` measured, even if it was interrupted."""
    return _last


def given(experiment: Experiment | None) -> Experiment:
    if experiment is not None and not isinstance(experiment, Experiment):
        raise InvalidType(f"Expected a labkit.Experiment(...), not {experiment!r}.")
    return experiment or Experiment()


def plan(experiment: Experiment, repeats: int, values: dict[str, Any]) -> Plan:
    try:
        repeats = parse("epochs", repeats)
    except ValueError:
        raise InvalidValue(
            f"repeats={repeats!r} is not valid. Use a whole number from 1."
        ) from None
    axes = {name: parse_several(name, several) for name, several in values.items()}
    size = repeats
    for choices in axes.values():
        size *= len(choices)
    limits.check_count("sweep_runs", size)
    grid = [
        experiment.replace(**dict(zip(axes, combination, strict=True)))
        for combination in itertools.product(*axes.values())
    ]
    return [(one, repeat) for repeat in range(repeats) for one in grid]


def execute(
    steps: Sequence[tuple[Experiment, int]],
    out: StrPath | None,
    control: Control,
    *,
    resume: bool = False,
    on_run: Callable[[Run], Any] = lambda _: None,
) -> list[Run]:
    """Check every step, then run them in turn. A failed run does not stop the rest."""
    for experiment in dict.fromkeys(experiment for experiment, _ in steps):
        limits.check(experiment)
    folder = folders.claim(out) if out is not None else None
    before = _saved_runs(folder) if resume and folder else []
    saved = {_slot(run.meta, run.meta["machine"]): run for run in before}
    runs = []
    try:
        for experiment, repeat in steps:
            job = command.job_for(experiment)
            job.purpose["repeat"] = repeat
            earlier = saved.get(_slot(job.purpose, machine.describe()))
            if earlier is not None and earlier.meta["status"] == "ok":
                runs.append(earlier)
            else:
                runs.append(supervise(job, folder, control))
                if folder and earlier is not None and runs[-1].meta["status"] != "cancelled":
                    shutil.rmtree(folder / earlier.id, ignore_errors=True)
            on_run(runs[-1])
            if control.interrupted or control.cancel.is_set():
                break
    except KeyboardInterrupt:
        control.interrupted = True
    except OSError as error:
        if not runs:
            raise
        warnings.warn(f"The sweep stopped early. {error}", StoppedEarly, stacklevel=2)
    if folder is not None:
        write_summary(folder)
    return runs


def _saved_runs(folder: Path) -> list[Run]:
    """Successful runs last, so that they are the ones that count for a step."""
    runs = [folders.read(found) for found in folders.find(folder, depth=1)]
    return sorted((run for run in runs if not run.watched), key=lambda r: r.meta["status"] == "ok")


def _slot(purpose: Purpose, made_on: Machine) -> str:
    """Which step of a sweep a run is. A longer timeout does not make it another step."""
    settings = {name: value for name, value in purpose["settings"].items() if name != "timeout_s"}
    same = [purpose.get("dataset_digest"), purpose.get("repeat"), purpose.get("jobs_at_once")]
    return json.dumps([settings, *same, made_on], sort_keys=True)


def conclude(work: Callable[[Control], list[Run]]) -> Results:
    global _last
    control = Control()
    _last = results = Results(work(control))
    if control.interrupted:
        raise KeyboardInterrupt("Stopped. labkit.last_results() has the measurements so far.")
    failed = results.summary[results.summary["status"] != "ok"]
    messages = [
        f"A run ended with status {status!r}: {error.splitlines()[-1]} (see summary.error)"
        for status, error in zip(failed["status"], failed["error"], strict=True)
    ]
    for message in dict.fromkeys(messages + results.spread_warnings()):
        warnings.warn(message, RunWarning, stacklevel=3)
    return results
