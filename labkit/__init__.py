"""Measure what PyTorch's DDP ranks and DataLoader workers really cost.

Names load on first use. Spawned workers import this package, and pandas or matplotlib in a worker
would spoil the figure being measured.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

_NAMES = {
    "experiment": "Experiment",
    "shared_list": "SharedList",
    "errors": "LabkitError RunWarning SharedListError Unavailable",
    "lab.results": "Results",
    "lab.run": "run run_together",
    "lab.sweep": "sweep",
    "lab.steps": "last_results",
    "lab.load": "load",
    "lab.forecast": "forecast",
    "lab.doctor": "doctor",
    "widgets.explorer": "explorer",
    "diagnose.watch": "watch",
    "diagnose.report": "report",
    "tuning.tune": "tune",
    "course.lessons": "lesson",
    "course.recordings": "recorded",
}
_MODULES = {name: module for module, names in _NAMES.items() for name in names.split()}
__all__ = [*_MODULES, "plot"]

if TYPE_CHECKING:
    from labkit import plot as plot
    from labkit.course.lessons import lesson as lesson
    from labkit.course.recordings import recorded as recorded
    from labkit.diagnose.report import report as report
    from labkit.diagnose.watch import watch as watch
    from labkit.errors import LabkitError as LabkitError
    from labkit.errors import RunWarning as RunWarning
    from labkit.errors import SharedListError as SharedListError
    from labkit.errors import Unavailable as Unavailable
    from labkit.experiment import Experiment as Experiment
    from labkit.lab.doctor import doctor as doctor
    from labkit.lab.forecast import forecast as forecast
    from labkit.lab.load import load as load
    from labkit.lab.results import Results as Results
    from labkit.lab.run import run as run
    from labkit.lab.run import run_together as run_together
    from labkit.lab.steps import last_results as last_results
    from labkit.lab.sweep import sweep as sweep
    from labkit.shared_list import SharedList as SharedList
    from labkit.tuning.tune import tune as tune
    from labkit.widgets.explorer import explorer as explorer
else:

    def __getattr__(name: str) -> Any:
        if name == "plot":
            return import_module("labkit.plot")
        if name not in _MODULES:
            raise AttributeError(f"labkit has no {name!r}. It has: {', '.join(sorted(__all__))}.")
        return getattr(import_module(f"labkit.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return sorted(__all__)


def load_ipython_extension(shell: Any) -> None:
    """Add the `%%dataset` cell magic. IPython calls this for `%load_ext labkit`."""
    shell.register_magic_function(import_module("labkit.course.magic").dataset, "cell")
