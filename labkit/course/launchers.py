"""Lessons and checks are written for the warm launcher, which not every system has."""

from labkit import host
from labkit.experiment import Experiment


def adapt(experiment: Experiment) -> Experiment:
    """The same experiment with a launcher that exists here."""
    warm_here = experiment.launcher != "warm" or host.system.can_warm
    return experiment if warm_here else experiment.replace(launcher="spawn")
