"""How lessons and checks start their experiments and scripts."""

import sys

import labkit
from labkit.diagnose.diagnosis import CHECKS
from labkit.diagnose.findings import Evidence
from labkit.experiment import Experiment
from labkit.lab.results import Results
from labkit.measure import host
from labkit.measure.launch.supervise import Control
from labkit.measure.records.run import Run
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


def watch(*script: str, seconds: float = 300, stop_if_silent: bool = False) -> Results:
    """Watch a script, with its arguments. `stop_if_silent` stops it once labkit has found that it hangs."""
    control = Control()
    follow = control.on_update

    def look(run: Run) -> None:
        follow(run)
        if stop_if_silent and _hangs(run):
            control.cancel.set()

    control.on_update = look
    return labkit.watch([sys.executable, *script], seconds=seconds, control=control)
