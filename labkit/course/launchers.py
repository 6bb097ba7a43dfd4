"""How lessons and checks start their experiments and scripts."""

import dataclasses
import sys
from pathlib import Path

from labkit.diagnose.diagnosis import CHECKS
from labkit.diagnose.findings import Evidence
from labkit.diagnose.watch import job_for, run_job
from labkit.errors import LaunchError, NotFound
from labkit.experiment import Experiment
from labkit.lab.results import Results
from labkit.measure import host
from labkit.measure.launch import limits
from labkit.measure.launch.supervise import Control, Job, supervise
from labkit.measure.records.run import Purpose, Run
from labkit.measure.tables.trace import Trace
from labkit.probe import events


def adapt(experiment: Experiment, ranks_may_change: bool = False) -> Experiment:
    """Return the experiment with a launcher that exists here. Not every system has the warm one."""
    if experiment.launcher != "warm" or host.system.can_warm:
        return experiment
    alone = experiment.ranks == 1 and not ranks_may_change
    return experiment.replace(launcher="python" if alone else "spawn")


def _hangs(run: Run) -> bool:
    """Return whether a run hangs. On a busy machine, a long silence alone does not show that."""
    if not any(event["event"] == events.Silence.NAME for event in run.events):
        return False
    return any(found.severity == "problem" for found in CHECKS["hang"].run(Evidence(Trace(run))))


def watch(
    *script: str, seconds: float = 300, stop_if_silent: bool = False, ranks: int | None = None
) -> Results:
    """Watch a script, with its arguments. With `ranks`, torchrun starts it.

    `stop_if_silent` stops it once labkit has found that it hangs.
    """
    control = Control()
    follow = control.on_update

    def look(run: Run) -> None:
        follow(run)
        if stop_if_silent and _hangs(run):
            control.cancel.set()

    control.on_update = look
    command = _torchrun(ranks, *script) if ranks else [sys.executable, *script]
    # No problem is announced while it runs, since that would give the answer away.
    job = dataclasses.replace(job_for(command, seconds, grace=30), review=None)
    return run_job(job, None, control)


def _torchrun(ranks: int, *script: str) -> list[str]:
    return [sys.executable, "-P", str(Path(__file__).with_name("torchrun.py")), str(ranks), *script]


def run_program(*script: str, ranks: int | None = None, seconds: float = 120) -> Results:
    """Run a script as an experiment is run: its output and errors are kept, and nothing outlives it."""
    command = _torchrun(ranks, *script) if ranks else [sys.executable, *script]
    job = Job(
        prepare=lambda scratch: (command, {"TMPDIR": str(scratch), "PYTHONUNBUFFERED": "1"}),
        purpose=Purpose(mode="experiment", settings={}, command=Path(script[0]).name),
        timeout_s=seconds,
    )
    control = Control()
    run = supervise(job, None, control)
    if control.interrupted:
        raise KeyboardInterrupt
    return Results([run])


def printed_under_torchrun(script: str, ranks: int) -> str:
    """Return what a script's ranks print, or raise their error."""
    limits.check_count("ranks", ranks)
    if not Path(script).is_file():
        raise NotFound(f"{script} does not exist. Run the cell that writes it first.")
    results = run_program(script, ranks=ranks)
    for error in results.summary["error"].dropna():
        raise LaunchError(f"{script} did not finish.\n{error}")
    return results.runs[0].output.strip()
