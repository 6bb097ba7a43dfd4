"""Measure what PyTorch's DDP ranks and DataLoader workers really cost.

Names load on first use. Spawned workers import this package, and pandas or matplotlib in a worker
would spoil the figure being measured.
"""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"
__path__.append(os.path.join(__path__[0], "_old"))  # Import paths of earlier releases.
__all__ = [
    *("Experiment", "Results", "SharedList", "plot"),
    *(
        "run",
        "sweep",
        "run_together",
        "last_results",
        "watch",
        "tune",
        "forecast",
        "load",
        "report",
    ),
    *("explorer", "doctor", "lesson", "recorded"),
    *("LabkitError", "RunWarning", "SharedListError", "Unavailable"),
]

_HOMES = {
    "Experiment": "experiment",
    "Results": "analysis.results",
    "SharedList": "shared_list",
    "run": "api.run",
    "sweep": "api.sweep",
    "run_together": "api.run",
    "last_results": "api.steps",
    "watch": "api.watch",
    "tune": "tuning.tune",
    "forecast": "api.forecast",
    "load": "analysis.results",
    "report": "api.report",
    "explorer": "widgets.explorer",
    "doctor": "api.doctor",
    "lesson": "course.lessons",
    "recorded": "course.recordings",
    "LabkitError": "errors",
    "RunWarning": "errors",
    "SharedListError": "errors",
    "Unavailable": "errors",
}

if TYPE_CHECKING:
    from labkit import plot as plot
    from labkit.analysis.results import Results as Results
    from labkit.analysis.results import load as load
    from labkit.api.doctor import doctor as doctor
    from labkit.api.forecast import forecast as forecast
    from labkit.api.report import report as report
    from labkit.api.run import run as run
    from labkit.api.run import run_together as run_together
    from labkit.api.steps import last_results as last_results
    from labkit.api.sweep import sweep as sweep
    from labkit.api.watch import watch as watch
    from labkit.course.lessons import lesson as lesson
    from labkit.course.recordings import recorded as recorded
    from labkit.errors import LabkitError as LabkitError
    from labkit.errors import RunWarning as RunWarning
    from labkit.errors import SharedListError as SharedListError
    from labkit.errors import Unavailable as Unavailable
    from labkit.experiment import Experiment as Experiment
    from labkit.shared_list import SharedList as SharedList
    from labkit.tuning.tune import tune as tune
    from labkit.widgets.explorer import explorer as explorer
else:

    def __getattr__(name: str) -> Any:
        if name in ("plot", "runner"):
            return import_module(f"labkit.{name}")
        if name not in _HOMES:
            raise AttributeError(f"labkit has no {name!r}. It has: {', '.join(sorted(__all__))}.")
        return getattr(import_module(f"labkit.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted(__all__)


def load_ipython_extension(shell: Any) -> None:
    """`%load_ext labkit` adds the `%%dataset` cell magic."""
    from labkit.course.magic import dataset

    shell.register_magic_function(dataset, "cell")
