"""The explorer: pick settings, run, and watch the runs collect in the plots."""

import contextlib
import functools
import inspect
import threading
import time
import traceback
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import ipywidgets as widgets

from labkit import plot
from labkit.errors import LabkitError
from labkit.experiment import Experiment, check_name, parse_several
from labkit.lab import overview
from labkit.lab.results import Results
from labkit.lab.steps import Step, Subject, execute, plan, subject
from labkit.measure import host
from labkit.measure.host import machine
from labkit.measure.launch import limits, warm
from labkit.measure.launch.supervise import Control
from labkit.measure.records.run import Run
from labkit.plot import style
from labkit.plot.sweeps import NUMBERS
from labkit.text import counted
from labkit.views import blocks, html, notebook
from labkit.widgets import keep_in_order
from labkit.widgets.controls import Controls, appearance, row

COMMON = ("num_workers", "start_method", "ranks", "launcher", "dataset", "samples")
FOR_LOADERS = ("num_workers", "start_method", "prefetch_factor", "sleep_s")
Picture = Callable[..., Any]
AUTOMATIC = "what varies"
_working: list["Explorer"] = []  # At most one: two would spoil each other's measurements.
_in_cells: dict[tuple[str | None, str], "Explorer"] = {}  # By cell, and by what it asked for.


def explorer(
    experiment: Subject = None,
    *,
    show: Sequence[str] = COMMON,
    plots: Sequence[Picture] = (plot.memory_per_worker, plot.startup_time),
) -> "Explorer":
    """Return the widget, for an experiment or your own DataLoader. Its runs are `.results`.

    `show` names the settings that are not folded away. A cell that is run again gets the explorer that
    it made before, with its runs and settings.
    """
    for name in show:
        check_name(name)
    if experiment is None:
        experiment = Experiment(launcher=machine.quick_launcher(), samples=20_000)
    stack = contextlib.ExitStack()
    start = stack.enter_context(subject(experiment))
    if start.has_own_loader and show is COMMON:
        show = FOR_LOADERS
    request = _request(start, show, plots)
    earlier = _in_cells.get((notebook.cell_id(), request))
    earlier = earlier or next((busy for busy in _working if busy.request == request), None)
    if earlier is not None and earlier.comm is not None:  # A closed widget cannot be shown again.
        stack.close()
        return earlier
    for busy in _working[:]:
        if notebook.in_kernel():  # Its own cell may be gone, and its Cancel button with it.
            from IPython.display import display

            notebook.show("This explorer is still at work. The new one is below it.", "note")
            display(busy)
    if start.launcher == "warm" and host.system.can_warm:
        threading.Thread(target=warm.start, daemon=True).start()  # While the learner reads.
    made = Explorer(start, show, plots)
    weakref.finalize(made, stack.close)
    if notebook.in_kernel():
        _in_cells[notebook.cell_id(), request] = made
    return made


def _request(experiment: Experiment, show: Sequence[str], plots: Sequence[Picture]) -> str:
    """Return text that is the same for two equal calls. A loader is packed anew for each."""
    settings = dict(vars(experiment))
    if experiment.has_own_loader:
        settings["dataset"] = limits.about_packed(experiment)["digest"]
    pictures = [getattr(picture, "__name__", None) or repr(picture) for picture in plots]
    return repr([settings, list(show), pictures])


class Explorer(widgets.VBox):
    def __init__(
        self, experiment: Experiment, show: Sequence[str], plots: Sequence[Picture]
    ) -> None:
        self.results = Results()
        self.controls = Controls(experiment)
        self.began_with = experiment
        self.request = _request(experiment, show, plots)
        self.sweep_workers = widgets.Text(value="0, 1, 2", **appearance("sweep workers"))
        self.sweep_methods = widgets.Text(
            value=", ".join(host.system.start_methods()), **appearance("sweep methods")
        )
        self.buttons = {
            "Run": widgets.Button(description="Run", button_style="primary"),
            "Sweep": widgets.Button(description="Sweep"),
            "Cancel": widgets.Button(description="Cancel", disabled=True),
            "Clear": widgets.Button(description="Clear"),
        }
        self.status, self.call, self.live, self.table = (widgets.HTML() for _ in range(4))
        self.images = {picture: widgets.HTML() for picture in plots}
        self.x_axis = widgets.Dropdown(options=[AUTOMATIC, *NUMBERS], **appearance("x axis"))
        self.x_axis.layout.display = None if any(map(_takes_x, plots)) else "none"
        self.x_axis.observe(lambda _: self._show(self.results), "value")
        self._showing = threading.RLock()
        self._control = Control()
        self._thread: threading.Thread | None = None
        self._drawn = 0.0
        self.status.add_class("labkit-status")
        self.status.value = (
            "Pick settings, then press Run. Sweep tries every combination in the two sweep boxes."
        )
        self.buttons["Run"].on_click(lambda _: self._start(sweeping=False))
        self.buttons["Sweep"].on_click(lambda _: self._start(sweeping=True))
        self.buttons["Cancel"].on_click(lambda _: self._control.cancel.set())
        self.buttons["Clear"].on_click(lambda _: self._show(Results()))
        super().__init__(
            [
                self.controls.view(show),
                row([self.sweep_workers, self.sweep_methods, self.x_axis]),
                row(list(self.buttons.values())),
                self.status,
                self.call,
                row(list(self.images.values())),
                self.live,
                self.table,
            ]
        )
        self.add_class("labkit-explorer")
        keep_in_order(self)

    def __repr__(self) -> str:
        return "The labkit explorer. Run this cell in JupyterLab to use it."

    def wait(self) -> Results:
        """Block until the current run or sweep has ended, and return all runs so far."""
        if self._thread is not None:
            self._thread.join()
        return self.results

    def _start(self, sweeping: bool) -> None:
        """Plan a run or a sweep from the controls, show it as a call, and start it in a thread."""
        if self.buttons["Run"].disabled:
            return
        if _working:
            self.status.value = "Another explorer is at work. Wait for it, or press its Cancel."
            return
        try:
            experiment = self.controls.experiment()
            boxes = {"num_workers": self.sweep_workers, "start_method": self.sweep_methods}
            axes = {name: parse_several(name, box.value) for name, box in boxes.items() if sweeping}
            steps = plan(experiment, 1, axes)
        except LabkitError as error:
            self.status.value = html.part("error", str(error))
            return
        first = f"labkit.{experiment!r}"
        named = dict(axes)
        if experiment.has_own_loader:
            was = vars(self.began_with)
            first = "loader"
            named = {k: v for k, v in vars(experiment).items() if v != was[k]} | axes
        arguments = ", ".join([first, *(f"{k}={v!r}" for k, v in named.items())])
        self.call.value = html.part("pre", f"labkit.{'sweep' if sweeping else 'run'}({arguments})")
        self._control = Control(on_update=self._show_live)
        self._set_busy(True)
        self._thread = threading.Thread(target=self._work, args=(steps,), daemon=True)
        self._thread.start()

    def _work(self, steps: list[Step]) -> None:
        """Run the steps, and show each run as it ends."""
        done: list[Run] = []
        running = (
            f"Running {{}} of {len(steps)}… Cancel stops it. Interrupting the kernel does not."
        )

        def add(run: Run) -> None:
            done.append(run)
            with self._showing:
                self._show(self.results + Results([run]))
            self.status.value = running.format(min(len(done) + 1, len(steps)))

        try:
            self.status.value = running.format(1)
            execute(steps, None, self._control, on_run=add)
            good = sum(run.meta["status"] == "ok" for run in done)
            word = "Cancelled" if self._control.cancel.is_set() else "Done"
            self.status.value = f"{word}: {good} of {counted(len(steps), 'run')} succeeded."
        except (LabkitError, OSError) as error:
            self.status.value = html.part("error", str(error))
        except Exception:  # A thread's traceback would be lost: show it here.
            self.status.value = html.part("error", traceback.format_exc())
        finally:
            self._set_busy(False)

    def _set_busy(self, busy: bool) -> None:
        _working[:] = [self] if busy else []
        for name, button in self.buttons.items():
            button.disabled = busy != (name == "Cancel")

    def _show_live(self, run: Run) -> None:
        if time.time() > self._drawn + 0.5:
            heading = f"Live, {time.time() - run.meta['began']:.0f} s after the launch:"
            self.live.value = html.part("tree", f"{heading}\n{overview.live_tree(run)}")
            self._drawn = time.time()

    def _show(self, results: Results) -> None:
        """Show these results. A cancelled run has its row in the table, and changes nothing else."""
        with self._showing:
            self.results = results
            kept = sum((r for r in results if r.runs[0].meta["status"] != "cancelled"), Results())
            self.live.value = html.part("tree", overview.tree(kept[-1])) if len(kept) else ""
            parts = [overview.table_of(results)] if len(results) else []
            parts += overview.remarks(kept) if len(kept) else []
            self.table.value = html.render("explorer_table", overview=blocks.as_html(parts))
            for picture, image in self.images.items():
                draw = functools.partial(picture, x=self._x(kept)) if _takes_x(picture) else picture
                image.value = style.block(draw, kept, (6.6, 4.4), 460).html() if len(kept) else ""

    def _x(self, results: Results) -> str:
        """Return the setting for the x axis: the chosen one, or else the number with the most values."""
        if self.x_axis.value != AUTOMATIC:
            return self.x_axis.value
        return max(["num_workers", *NUMBERS], key=lambda name: results.summary[name].nunique())


def _takes_x(picture: Picture) -> bool:
    return "x" in inspect.signature(picture).parameters
