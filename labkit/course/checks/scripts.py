"""Watches a learner's script for a check, and collects the batches that it got."""

import pickle
import tempfile
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from labkit.course import launchers
from labkit.course.checks.verdict import TIMEOUT_S, NotYet, succeeded
from labkit.lab.results import Results
from labkit.measure.tables.rows import Finding

_RUNNER = Path(__file__).with_name("tapped.py")


@dataclass
class Watched:
    run: Results
    passes: list[list[Any]]
    """The batches of each pass over a loader, from all ranks. A batch is a list of its parts."""
    locked: set[str]
    """What lesson 10's library did while it held its lock."""

    def problem(self, code: str) -> Finding | None:
        found = (finding for finding in self.run.rows(Finding) if finding.severity == "problem")
        return next((finding for finding in found if finding.code == code), None)


def watch(answer: Any, exercise: str, *other_files: str) -> Watched:
    for name in (str(answer), *other_files):
        if not Path(name).exists():
            raise NotYet(f"Run the cell that writes `{name}` first.")
    with tempfile.TemporaryDirectory() as folder:
        arguments = str(_RUNNER), str(answer), folder, exercise
        run = launchers.watch(*arguments, seconds=TIMEOUT_S, stop_if_silent=True)
        locked = {file.name.removeprefix("locked-") for file in Path(folder).glob("locked-*")}
        watched = Watched(run, _passes(Path(folder)), locked)
    if watched.problem("hang") is None:
        succeeded(run)
    return watched


def _passes(folder: Path) -> list[list[Any]]:
    passes = defaultdict(list)
    for file in folder.glob("batches-*"):
        with file.open("rb") as batches:
            while batches.peek():
                number, batch = pickle.load(batches)
                passes[number].append(batch)
    return [passes[number] for number in sorted(passes)]
