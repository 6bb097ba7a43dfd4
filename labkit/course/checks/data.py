"""Checks for lessons 4 and 8."""

import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from labkit.analysis.results import Results
from labkit.course import launchers
from labkit.course.checks.verdict import Criterion, NotYet, call, own_dataset, succeeded


def validation_share(answer: Any) -> Iterator[Criterion]:
    for samples, ranks in ((10, 4), (101, 2), (2, 3)):
        try:
            shares = [[int(i) for i in call(answer, rank, ranks, samples)] for rank in range(ranks)]
        except (TypeError, ValueError):
            raise NotYet("Return the indices, as a range or a list.") from None
        read = sorted(index for share in shares for index in share)
        yours = f"{len(set(range(samples)) - set(read))} never read, {len(read) - len(set(read))} repeats"
        advice = "Some samples are read twice, or do not exist."
        if len(set(read)) < samples:
            advice = "Some samples are never read. Does your split drop the remainder?"
        what = f"{samples} samples on {ranks} ranks"
        yield Criterion(what, yours, "each sample once", read == list(range(samples)), advice)
        gap = max(map(len, shares)) - min(map(len, shares))
        yield Criterion(
            "Biggest share minus smallest", gap, "at most 1", gap <= 1, "Spread them evenly."
        )


def split_a_stream(answer: Any) -> Iterator[Criterion]:
    run = own_dataset(answer, ranks=2, num_workers=3, samples=120, batch_size=10)
    distinct = len({mark for marks in run.table("readers")["prints"] for mark in marks})
    reads = int(run.epochs["samples"].sum())
    advice = "Samples are still repeated. Split by rank and by worker: there are 2 × 3 readers."
    gaps = "Some samples are never read. Each of the 6 readers needs its own `first`, from 0 to 5."
    yield Criterion("Distinct samples", distinct, "120", distinct == 120, gaps)
    yield Criterion("Samples read in all", reads, "120", reads == 120, advice)


@functools.cache
def _watched(script: str, *_texts: str) -> Results:
    return succeeded(launchers.watch(script))


def _script(answer: Any) -> Results:
    files = [Path(str(answer)), Path(str(answer)).with_name("lesson_data.py")]
    if not all(file.exists() for file in files):
        raise NotYet("Run the cells that write `lesson_train.py` and `lesson_data.py` first.")
    return _watched(str(answer), *(file.read_text().strip() for file in files))


def _gone(run: Results, *codes: str) -> Iterator[Criterion]:
    problems = run.findings[run.findings["severity"] == "problem"]
    for code in codes:
        found = problems[problems["code"] == code]
        advice = " ".join([*found["message"][:1], *found["fix"][:1]])
        yield Criterion(code, "found" if len(found) else "gone", "gone", found.empty, advice)
    workers = int(run.value("num_workers"))
    yield Criterion("Workers per rank", workers, "2", workers == 2, "Keep `num_workers=2`.")


def script_start_up(answer: Any) -> Iterator[Criterion]:
    return _gone(_script(answer), "slow-worker-start")


def script_all_clear(answer: Any) -> Iterator[Criterion]:
    data = ("duplicate-samples", "missing-samples", "same-order-every-epoch", "repeated-randomness")
    yield from _gone(run := _script(answer), "slow-worker-start", *data)
    # Between ranks the finding is only a note. Here the workers of both ranks must differ.
    held = run.table("readers").query("epoch == 0")["generators"].dropna()
    starts = [(path, trail[0]) for generators in held for path, trail in generators.items()]
    repeats = len(starts) - len(set(starts))
    advice = (
        "Two ranks draw the same noise. `worker_id` repeats on every rank, so use `worker.seed`."
    )
    yield Criterion("Workers that repeat another's noise", repeats, "0", not repeats, advice)
