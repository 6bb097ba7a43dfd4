"""Checks about workers that hang or miss a change, for lesson 10."""

import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from labkit.analysis.results import Results
from labkit.analysis.tables.rows import Finding, Loader, Reader
from labkit.course import launchers
from labkit.course.checks.verdict import Criterion, NotYet, succeeded
from labkit.probe.survey import fingerprint


def _watched(answer: Any, *others: str, through: tuple[str, ...] = ()) -> Results:
    for name in (str(answer), *others):
        if not Path(name).exists():
            raise NotYet(f"Run the cell that writes `{name}` first.")
    run = launchers.watch(*through, str(answer), stop_if_silent=True)
    return run if _message(run, "hang") else succeeded(run)


def _message(run: Results, code: str) -> str | None:
    return next((found.message for found in run.rows(Finding) if found.code == code), None)


def _two_workers(run: Results) -> Criterion:
    workers = max((loader.num_workers for loader in run.rows(Loader)), default=0)
    return Criterion("Workers", workers, "2", workers == 2, "Keep `num_workers=2`.")


def end_the_deadlock(answer: Any) -> Iterator[Criterion]:
    run = _watched(
        answer, "lesson_catalogue.py", through=(str(Path(__file__).with_name("unlucky.py")),)
    )
    if re.search(r"\bLOCK\b|class Catalogue|__getitem__", Path(answer).read_text(encoding="utf-8")):
        raise NotYet("Leave the library's class and its lock alone. Change how the workers start.")
    hang = _message(run, "hang")
    yield Criterion(
        "hang", "found" if hang else "gone", "gone", not hang, f"It still hangs. {hang}"
    )
    yield _two_workers(run)
    own = {one.loader for one in run.rows(Loader) if one.dataset == "Catalogue" and one.num_workers}
    read = int(run.epochs.loc[run.epochs["loader"].isin(own), "samples"].sum())
    advice = "Let the workers read all of `Catalogue()`, once."
    yield Criterion("Samples that workers read", read, "400", read == 400, advice)


def fresh_workers(answer: Any) -> Iterator[Criterion]:
    # Other lengths than the script's, which an answer could simply list.
    script, lengths_asked = Path(str(answer)), (10, 25, 15)
    text = script.read_text(encoding="utf-8") if script.exists() else ""
    if "in (10, 20, 30)" not in text:
        raise NotYet(f"Run the cell that writes `{answer}`, with its loop as it was.")
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, script.name)
        copy.write_text(text.replace("in (10, 20, 30)", f"in {lengths_asked}"), encoding="utf-8")
        run = _watched(copy)
    yield _two_workers(run)
    kept = len(run.workers) == 2
    advice = "New workers would see the change, but each epoch would wait for them. Keep them persistent."
    yield Criterion("Workers started in all", len(run.workers), "2", kept, advice)
    firsts = {
        r.epoch: r.fingerprints[0] for r in run.rows(Reader) if r.worker == 0 and r.fingerprints
    }
    text = "Text 0 goes on and on and on and on."
    lengths = {fingerprint(text[:letters]): letters for letters in range(len(text) + 1)}
    got = [lengths.get(firsts.get(epoch), "?") for epoch in range(3)]
    advice = "Return the same texts, cut to each epoch's length."
    if got == [10] * 3:
        advice = (
            "The workers still have the first length. It takes two things: the value must lie in shared "
            "memory, and `set_longest` must change it in place. An `=` replaces it in the rank alone."
        )
    yours = ", ".join(map(str, got))
    yield Criterion("Letters in each epoch", yours, "10, 25, 15", got == [*lengths_asked], advice)
