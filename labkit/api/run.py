"""`run` and `run_together`."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from labkit.analysis import folder_summary
from labkit.analysis.results import Results
from labkit.api.steps import Subject, changed, conclude, execute, given, subject
from labkit.errors import InvalidValue
from labkit.experiment import Experiment
from labkit.host.files import StrPath
from labkit.launch import command, limits
from labkit.launch.supervise import Control, supervise
from labkit.records import folders
from labkit.records.run import Run


def run(experiment: Subject = None, *, out: StrPath | None = None, **changes: Any) -> Results:
    """Run one experiment, or your own DataLoader. Keywords change its settings.

    `out` is a folder to add the run to. A run that fails comes back too, with its `status`
    and `error`.
    """
    with subject(experiment) as start:
        steps = [(changed(start, changes), 0)]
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
        jobs = [command.job_for(one) for one in several]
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
        if folder is not None:
            folder_summary.update(folder, runs)
        return runs

    return conclude(together)
