"""Watches a learner's script for a check, and collects the batches that it got."""

import importlib.util
import json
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
    """What the library with the lock did while it held it."""
    weights: list[list[float]]
    """Each process's weights after its last step, if the exercise is about those."""
    first_weights: list[float]
    ranks: list[list[Any]]
    """The same batches as in `passes`, by rank."""
    slept_s: dict[tuple[str, str], float]
    """By the script's function, and by "main thread" or "another thread"."""

    def problem(self, code: str) -> Finding | None:
        found = (finding for finding in self.run.rows(Finding) if finding.severity == "problem")
        return next((finding for finding in found if finding.code == code), None)


def _must_exist(*files: str) -> None:
    for name in files:
        if not Path(name).exists():
            raise NotYet(f"Run the cell that writes `{name}` first.")
        # Python would reuse the compiled file after an edit of the same length in the same second.
        Path(importlib.util.cache_from_source(name)).unlink(missing_ok=True)


def try_out(program: str, answer: Any, *arguments: str, ranks: int | None = None) -> list[Any]:
    """Run a file of `programs/` on a learner's module, and return the results that it wrote."""
    _must_exist(str(answer))
    with tempfile.TemporaryDirectory() as folder:
        start = Path(__file__).with_name("programs") / "start.py"
        words = str(start), program, str(answer), folder, str(ranks or 0), *arguments
        succeeded(launchers.run_program(*words, ranks=ranks))
        return [json.loads(result.read_bytes()) for result in sorted(Path(folder).iterdir())]


def watch(answer: Any, exercise: str, *other_files: str, ranks: int | None = None) -> Watched:
    _must_exist(str(answer), *other_files)
    with tempfile.TemporaryDirectory() as folder:
        arguments = str(_RUNNER), str(answer), folder, exercise
        run = launchers.watch(*arguments, seconds=TIMEOUT_S, stop_if_silent=True, ranks=ranks)
        locked = {file.name.removeprefix("locked-") for file in Path(folder).glob("locked-*")}
        weights = [json.loads(file.read_bytes()) for file in sorted(Path(folder).glob("weights-*"))]
        firsts = (json.loads(file.read_bytes()) for file in Path(folder).glob("first-*"))
        passes, by_rank = _batches(Path(folder))
        slept_s = _slept_s(Path(folder))
        watched = Watched(run, passes, locked, weights, next(firsts, []), by_rank, slept_s)
        errors = {file.read_text("utf-8").strip() for file in Path(folder).glob("error-*")}
    if watched.problem("hang") is None:
        try:
            succeeded(run)
        except NotYet as failure:
            raise NotYet("\n".join([str(failure), *sorted(errors)])) from None
    return watched


def _batches(folder: Path) -> tuple[list[list[Any]], list[list[Any]]]:
    """Return the batches by pass, and by rank."""
    passes = defaultdict(list)
    ranks = defaultdict(list)
    for file in sorted(folder.glob("batches-*")):
        with file.open("rb") as batches:
            while batches.peek():
                number, batch = pickle.load(batches)
                passes[number].append(batch)
                ranks[file].append(batch)
    return [passes[number] for number in sorted(passes)], list(ranks.values())


def _slept_s(folder: Path) -> dict[tuple[str, str], float]:
    slept_s: defaultdict[tuple[str, str], float] = defaultdict(float)
    for file in folder.glob("sleeps-*"):
        for function, thread, seconds in map(json.loads, file.read_bytes().splitlines()):
            slept_s[function, thread] += seconds
    return slept_s
