"""How lessons and checks start their experiments and scripts."""

import sys

import labkit
from labkit import host
from labkit.analysis.results import Results
from labkit.experiment import Experiment
from labkit.launch.supervise import Control
from labkit.probe import events
from labkit.records.run import Run


def adapt(experiment: Experiment, ranks_may_change: bool = False) -> Experiment:
    """The same experiment with a launcher that exists here. Not every system has the warm one."""
    if experiment.launcher != "warm" or host.system.can_warm:
        return experiment
    alone = experiment.ranks == 1 and not ranks_may_change
    return experiment.replace(launcher="python" if alone else "spawn")


def watch(*script: str, seconds: float = 120, stop_if_silent: bool = False) -> Results:
    """A script and its arguments. `stop_if_silent` stops it once labkit has said that no batch comes."""
    control = Control()
    follow = control.on_update

    def look(run: Run) -> None:
        follow(run)
        if stop_if_silent and any(event["event"] == events.Silence.NAME for event in run.events):
            control.cancel.set()

    control.on_update = look
    return labkit.watch([sys.executable, *script], seconds=seconds, control=control)
