"""`run` and `run_together`."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from labkit.errors import InvalidValue
from labkit.experiment import Experiment
from labkit.lab.results import Results
from labkit.lab.steps import (
    Step,
    Subject,
    changed,
    conclude,
    execute,
    given,
    subject,
    update_summary,
)
from labkit.measure.host.files import StrPath
from labkit.measure.launch import command, limits
from labkit.measure.launch.supervise import Control, supervise
from labkit.measure.records import folders
from labkit.measure.records.run import Run


def run(experiment: Subject = None, *, out: StrPath | None = None, **changes: Any) -> Results:
    """Run one experiment, or your own DataLoader. Keywords change its settings.

    `out` is a folder to add the run to. A run that fails comes back too, with its `status`
    and `error`.
    """
    with subject(experiment) as start:
        steps = [Step(changed(start, changes))]
        return conclude(lambda control: execute(steps, out, control))


def run_together(experiments: Iterable[Experiment], *, out: StrPath | None = None) -> Results:
    """Run several experiments at the same time, to see what they cost each other."""
    several = [given(experiment) for experiment in experiments]
    if not several:
        raise InvalidValue("There is nothing to run. Give a list of experiments.")
    for experiment in several:
        limits.check(experiment)
    limits.check_count("ranks", sum(experiment.world_size for experiment in several))
    limits.check_memory(several)
    folder = folders.claim(out) if out is not None else None

    def together(control: Control) -> list[Run]:
        jobs = [command.job_for(experiment) for experiment in several]
        for job in jobs:
            job.purpose["jobs_at_once"] = len(jobs)
        with ThreadPoolExecutor(len(jobs)) as pool:
            futures = [pool.submit(supervise, job, folder, control) for job in jobs]
            try:
                runs = [future.result() for future in futures]
            except KeyboardInterrupt:
                control.interrupted = True
                control.cancel.set()
                runs = [future.result() for future in futures]
            finally:
                control.cancel.set()
        update_summary(folder, runs)
        return runs

    return conclude(together)
