"""What `run`, `sweep` and the explorer share: planning steps, taking them, and concluding."""

import contextlib
import itertools
import json
import shutil
import tempfile
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from labkit.analysis import folder_summary
from labkit.analysis.results import Results
from labkit.errors import (
    Interrupted,
    InvalidType,
    InvalidValue,
    RunWarning,
    StoppedEarly,
    Unreadable,
)
from labkit.experiment import Experiment, parse, parse_several
from labkit.host import machine
from labkit.host.files import StrPath
from labkit.host.machine import Machine
from labkit.launch import command, limits
from labkit.launch.supervise import Control, supervise
from labkit.probe.walk import is_a
from labkit.records import folders
from labkit.records.run import Meta, Purpose, Run

if TYPE_CHECKING:
    from torch.utils.data import DataLoader

Subject: TypeAlias = "Experiment | DataLoader[Any] | None"
Plan = list[tuple[Experiment, int]]  # Each experiment with the number of its repeat.
_last: list[Run] = []


def last_results() -> Results:
    """What the latest `run`, `sweep` or `run_together` measured, even if it was interrupted."""
    return Results(_last)


def remember(control: Control) -> None:
    """From now on `last_results` gives these runs, so that no interrupt can come too early."""
    global _last
    _last = control.runs


def given(experiment: object, other: str = "") -> Experiment:
    if experiment is not None and not isinstance(experiment, Experiment):
        raise InvalidType(f"Expected a labkit.Experiment(...){other}, not {experiment!r:.200}.")
    return experiment or Experiment()


@contextlib.contextmanager
def subject(what: Subject, step: Callable[[Any], Any] | None = None) -> Iterator[Experiment]:
    """An experiment as it is, or the one that reads a DataLoader for as long as this is open."""
    if not is_a(what, "torch.utils.data", "DataLoader"):
        if is_a(what, "torch.utils.data", "Dataset"):
            raise InvalidType(
                "That is a dataset. Wrap it first: DataLoader(dataset, batch_size=...)."
            )
        yield given(what, " or a torch DataLoader")
        return
    from labkit.launch import packing  # It imports torch, which the caller has by now.

    with tempfile.TemporaryDirectory(prefix="labkit-") as folder:
        yield packing.pack(what, Path(folder), step)


def changed(experiment: Experiment, changes: dict[str, Any]) -> Experiment:
    """Your own loader runs in a plain process, until it is given several ranks."""
    if experiment.has_own_loader and experiment.launcher == "python" and "ranks" in changes:
        changes = {"launcher": "spawn", **changes}
    return experiment.replace(**changes)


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
        changed(experiment, dict(zip(axes, combination, strict=True)))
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
    saved = _saved_steps(folder) if resume and folder else {}
    runs = []
    try:
        for experiment, repeat in steps:
            job = command.job_for(experiment)
            job.purpose["repeat"] = repeat
            earlier = saved.get(_slot(job.purpose, machine.describe()))
            if earlier and (run := _whole(*earlier)):
                runs.append(run)
                control.runs.append(run)
            else:
                runs.append(supervise(job, folder, control))
                failed_before = earlier and earlier[1]["status"] != "ok"
                if earlier and failed_before and runs[-1].meta["status"] != "cancelled":
                    shutil.rmtree(earlier[0], ignore_errors=True)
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
        folder_summary.update(folder, runs)
    return runs


def _saved_steps(folder: Path) -> dict[str, tuple[Path, Meta]]:
    """The run that counts for each step: a successful one if there is any, and never a live one."""
    found = sorted(folders.survey(folder), key=lambda pair: pair[1]["status"] == "ok")
    return {
        _slot(meta, meta["machine"]): (place, meta)
        for place, meta in found
        if meta["mode"] == "experiment" and not folders.is_live(meta)
    }


def _whole(place: Path, meta: Meta) -> Run | None:
    """A saved run, unless its step must be run again."""
    try:
        run = folders.read(place) if meta["status"] == "ok" else None
    except Unreadable as error:
        folders.skip(error)
        return None
    return run if run and "incomplete" not in run.meta else None


def _slot(purpose: Purpose, made_on: Machine) -> str:
    """Which step of a sweep a run is. A longer timeout does not make it another step."""
    settings = {name: value for name, value in purpose["settings"].items() if name != "timeout_s"}
    same = [purpose.get("dataset_digest"), purpose.get("repeat"), purpose.get("jobs_at_once")]
    return json.dumps([settings, *same, made_on], sort_keys=True)


def conclude(work: Callable[[Control], list[Run]]) -> Results:
    control = Control()
    remember(control)
    control.runs[:] = work(control)
    results = Results(control.runs)
    if control.interrupted:
        raise Interrupted
    failed = results.summary[results.summary["status"] != "ok"]
    messages = [
        f"A run ended with status {status!r}: {error.splitlines()[-1]} (see summary.error)"
        for status, error in zip(failed["status"], failed["error"], strict=True)
    ]
    for message in dict.fromkeys(messages + results.spread_warnings()):
        warnings.warn(message, RunWarning, stacklevel=3)
    return results
