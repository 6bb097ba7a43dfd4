"""`tune`: tries a loader's settings in the running job, and measures the best beside today's."""

import contextlib
import dataclasses
import inspect
import math
import numbers
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from labkit import host, plot
from labkit.analysis.results import Results, load
from labkit.analysis.tables import errors
from labkit.analysis.tables.summary import describe_machine
from labkit.analysis.tables.trace import Trace
from labkit.analysis.tuning.search import Search
from labkit.analysis.tuning.trial import Trial
from labkit.api import steps, watch
from labkit.api.steering import Steering
from labkit.errors import AlreadyExists, InvalidType, InvalidValue, LaunchError, warn
from labkit.host import machine
from labkit.host.files import StrPath, make_folder, write_bytes, write_text
from labkit.launch import command, limits
from labkit.launch.recorder import Recorder
from labkit.launch.supervise import Control, Job, supervise
from labkit.probe import events
from labkit.records.run import Run
from labkit.views.tuning import Tuning, progress_line

FOR_REAL = (
    "Your command will run for real, and write what it usually writes: logs, checkpoints and all. "
    "It may be started several times. It is stopped with SIGTERM, and has {:g} s to save its work. "
    "Trials begin when it reads a DataLoader with gradients on. Ctrl-C gives the best so far."
)


def tune(
    target: "Sequence[StrPath] | str | steps.Subject",
    *,
    step: float | Callable[[Any], Any] | None = None,
    memory_mib: float | None = None,
    seconds: float | None = None,
    out: StrPath | None = None,
    loader_at: str | None = None,
    grace: float = 30,
    progress: bool = True,
    control: Control | None = None,
) -> Tuning:
    """Find the cheapest settings within 3% of the fastest, for a command, loader or experiment.

    A loader needs `step`: the seconds that a step takes, or a function of a batch. After `seconds`
    or an interrupt, the answer is the best so far. `loader_at` is a place such as "train.py:40".
    """
    for name, value in (("memory_mib", memory_mib), ("seconds", seconds)):
        if value is not None and not (isinstance(value, numbers.Real) and float(value) > 0):
            raise InvalidValue(f"{name}={value!r} is not valid. Use a number above 0.")
    limit_mib, limit = _limit(memory_mib)
    room = host.system.free_shared_memory_mib()

    def begin(loader: events.Tunable) -> Search:
        return Search(loader, host.system.cores(), limit_mib, room)

    def tell(trial: Trial) -> None:
        if progress:
            warn(progress_line(trial, steering.search))

    began, control = time.time(), control or Control()
    steering = Steering(begin, loader_at, tell, began + (seconds or math.inf))
    with _job(target, step, grace) as job:
        folder = None if out is None else _folder(out)
        if job.purpose["mode"] == "watch":
            warn(FOR_REAL.format(grace))
        sys.stdout.flush()
        steering.deadline += time.time() - began  # Packing a loader may have taken a while.
        unfinished, runs = _launches(job, steering, control), control.runs
    if steering.trial and steering.trial.speed and steering.search:
        steering.search.trials.append(steering.trial)
    if not (steering.search and steering.search.speeds(steering.search.today)):
        raise LaunchError(_why_nothing(steering, runs, unfinished))
    meta = runs[0].meta
    about = {
        "run_id": meta["run_id"],
        "command": meta.get("command") or meta["settings"]["dataset"],
        "host": meta["machine"]["host"],
        "machine": describe_machine(meta["machine"], meta["gpu_before"]),
        "default_start_method": host.system.start_methods()[0],
        "recorded": False,
    }
    tuning = Tuning(steering.search, limit, about, time.time() - began, len(runs), unfinished)
    if folder is not None:
        _save(tuning, folder)
    return tuning


def _limit(given: float | None) -> tuple[float, str]:
    if given is not None:
        return given, "as you set it"
    allowed = machine.memory_limit()
    return min([limits.budget(), *([allowed] if allowed else [])])


@contextlib.contextmanager
def _job(target: Any, step: Any, grace: float) -> Iterator[Job]:
    if isinstance(target, str | Sequence | Path):
        if step is not None:
            raise InvalidType(
                "step= is for a DataLoader. A script has its own steps: leave it out."
            )
        yield watch.job_for([target] if isinstance(target, Path) else target, None, grace)
        return
    if inspect.isfunction(step):
        try:
            inspect.signature(step).bind(None)
        except TypeError:
            raise InvalidType(
                f"{step.__name__} is called with one argument, the batch. Unpack that inside it."
            ) from None
    with steps.subject(target, step if callable(step) else None) as experiment:
        if step is None and experiment.has_own_loader:
            raise InvalidType(
                "How many workers a loader needs depends on how long a training step takes. Add "
                "step=0.05 for that many seconds, or give a function that takes a batch."
            )
        if step is not None and not callable(step):
            if not (isinstance(step, numbers.Real) and 0 <= float(step) < math.inf):
                raise InvalidValue(
                    f"step={step!r} is not valid. Use seconds from 0, or a function."
                )
            experiment = experiment.replace(sleep_s=step)
        elif step is not None and not experiment.has_own_loader:
            raise InvalidType("Only a DataLoader takes a function as step=. Give seconds instead.")
        endless = experiment.replace(epochs=10**9, read_s=0)
        limits.check(endless)
        yield dataclasses.replace(command.job_for(endless), timeout_s=None, readers=None)


def _launches(job: Job, steering: Steering, control: Control) -> str | None:
    """Start the job as often as the search needs. Returns why it ended early, if it did."""

    def prepare(scratch: Path) -> tuple[list[str], dict[str, str]]:
        argv, variables = job.prepare(scratch)
        steering.launch(scratch)
        return argv, {**variables, "LABKIT_TUNE": "1"}

    def steer(recorder: Recorder) -> bool:
        if (stop := steering.step(recorder)) and job.purpose["mode"] == "watch":
            warn(f"Stopping the command{'' if steering.finished else ' for now'}. It may complain.")
        return stop

    steered = dataclasses.replace(job, prepare=prepare, steer=steer)
    while not steering.finished:
        if time.time() > steering.deadline:
            return "its time was up"
        try:
            run = supervise(steered, None, control)
        except KeyboardInterrupt:
            return "it was interrupted"
        if steering.finished:
            break
        if control.interrupted or control.cancel.is_set() or control.asked_to_stop:
            return "it was interrupted"
        if reason := run.meta.get("incomplete"):
            return reason
        failure = errors.failure(Trace(run))
        goes_on = steering.stopped or steering.ended(failure and failure.splitlines()[-1])
        if not goes_on and not steering.finished:
            return "the job failed" if failure else "the job ended"
    return None


def _why_nothing(steering: Steering, runs: list[Run], unfinished: str | None) -> str:
    loaders = list(steering.loaders.values())
    for run in (run for run in runs[-1:] if run.meta["status"] == "failed"):
        return f"The job failed before its loader could be timed.\n{errors.failure(Trace(run))}"
    for loader in (one for one in loaders if one.refusal):
        return f"The loader at {loader.where} cannot be tuned: {loader.refusal}."
    places = ", ".join(dict.fromkeys(str(one.where) for one in loaders))
    if steering.loader_at and loaders and not steering.search:
        return f"No loader at {steering.loader_at} was read. There are loaders at {places}."
    if not loaders:
        seen = "no torch DataLoader had been read with gradients on"
    else:
        seen = f"the loader at {places} had given too few batches to be timed"
    return f"Nothing was tuned: when {unfinished}, {seen}. `labkit watch` shows what the job does."


def _folder(out: StrPath) -> Path:
    folder = Path(out).expanduser().absolute()
    if folder.is_file() or (any(folder.glob("[!.]*")) and not (folder / "tuning.txt").exists()):
        raise AlreadyExists(f"{out} holds other files. Give a new folder for the tuning.")
    make_folder(folder)
    return folder


def _save(tuning: Tuning, folder: Path) -> None:
    """Earlier tunings stay in the text and the table."""
    text, table = folder / "tuning.txt", folder / "summary.csv"
    try:
        make_folder(folder)
        earlier = text.read_text(encoding="utf-8") + "\n\n" if text.exists() else ""
        write_text(text, f"{earlier}{tuning!r}\n")
        ((load(table) if table.exists() else Results()) + tuning.results).to_csv(table)
        write_bytes(folder / "tuning.png", plot.png(plot.tuning, tuning))
    except (OSError, ValueError) as error:
        warn(f"The tuning could not be saved in {folder}: {error}")
