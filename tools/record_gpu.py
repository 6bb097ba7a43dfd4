"""Records the steps that the lessons show from a machine with a GPU. It needs no Jupyter.

python tools/record_gpu.py [LESSON ...]
"""

import contextlib
import os
import re
import sys
import tempfile
from pathlib import Path
from unittest import mock

import write_recording
from matplotlib import pyplot

import labkit
from labkit.course import recordings
from labkit.course.lessons import Lesson
from labkit.course.names import LESSONS, lesson_name
from labkit.measure.host import gpu

SOURCES = Path(__file__).parents[1] / "notebooks" / "source"


def requests(name: str) -> dict:
    """The sweeps that a lesson shows from a GPU machine, by step. Nothing is run to find them."""
    found = {}

    def note(lab, experiment, *, step, **values):
        found[step] = experiment, values
        raise LookupError

    source = (SOURCES / f"{LESSONS[name]}.py").read_text(encoding="utf-8")
    # Exercises and the explorer have tags. A cell that shows a recording is run up to that call.
    cells = [cell for cell in re.split(r"^# %%(?= |$)", source, flags=re.M) if cell[:1] == "\n"]
    wanted = [spot for spot, cell in enumerate(cells) if "lab.from_gpu_machine(" in cell]
    pyplot.switch_backend("agg")
    names: dict = {}
    with (
        tempfile.TemporaryDirectory() as scratch,
        contextlib.chdir(scratch),
        contextlib.redirect_stdout(None),
        mock.patch.dict(os.environ, LABKIT_RECORDED="1"),
        mock.patch.object(Lesson, "from_gpu_machine", note),
    ):
        for cell in cells[: max(wanted, default=-1) + 1]:
            with contextlib.suppress(LookupError, NameError):  # Later cells lack its result.
                exec(cell, names)
    pyplot.close("all")
    if len(found) != len(wanted):
        raise RuntimeError(
            f"{name} has {len(wanted)} such cells, but only {list(found)} were reached."
        )
    return found


def record(name: str, folder: Path) -> None:
    for step, (experiment, values) in requests(name).items():
        results = labkit.sweep(experiment, **values)
        for run in results.runs:
            run.meta["step"] = step
        write_recording.record(results, folder / name / "gpu" / f"{step}.zip")


if __name__ == "__main__":
    if reason := gpu.why_no_cuda():
        sys.exit(f"There is nothing to record on: {reason}.")
    for lesson in map(lesson_name, sys.argv[1:] or LESSONS):
        record(lesson, recordings.FOLDER)
