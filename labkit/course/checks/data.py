"""Checks for lessons 4 and 8."""

import functools
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from labkit.analysis.results import Results
from labkit.analysis.tables.rows import Reader
from labkit.course import launchers
from labkit.course.checks.verdict import Criterion, NotYet, call, own_dataset, succeeded
from labkit.probe.survey import fingerprint
from labkit.text import counted


def validation_share(answer: Any) -> Iterator[Criterion]:
    for samples, ranks in ((10, 4), (101, 2), (2, 3)):
        yield from _shares(answer, samples, ranks)
    others = (
        c
        for samples in range(1, 30)
        for ranks in (1, 3, 8)
        for c in _shares(answer, samples, ranks)
    )
    yield from itertools.islice((criterion for criterion in others if not criterion.met), 1)


def _shares(answer: Any, samples: int, ranks: int) -> Iterator[Criterion]:
    try:
        shares = [[int(i) for i in call(answer, rank, ranks, samples)] for rank in range(ranks)]
    except (TypeError, ValueError):
        raise NotYet("Return the indices, as a range or a list.") from None
    read = sorted(index for share in shares for index in share)
    yours = (
        f"{len(set(range(samples)) - set(read))} never read, {len(read) - len(set(read))} repeats"
    )
    advice = "Some samples are read twice, or do not exist."
    if len(set(read)) < samples:
        advice = "Some samples are never read. Does your split drop the remainder?"
    what = f"{counted(samples, 'sample')} on {counted(ranks, 'rank')}"
    yield Criterion(what, yours, "each sample once", read == list(range(samples)), advice)
    gap = max(map(len, shares)) - min(map(len, shares))
    yield Criterion(
        "Biggest share minus smallest", gap, "at most 1", gap <= 1, "Spread them evenly."
    )


def split_a_stream(answer: Any) -> Iterator[Criterion]:
    wanted = {fingerprint(f"event {number}") for number in range(120)}
    for ranks, workers in ((2, 3), (3, 1)):
        run = own_dataset(answer, ranks=ranks, num_workers=workers, samples=120, batch_size=10)
        readers, count = run.rows(Reader), ranks * workers
        found = len(wanted & {mark for reader in readers for mark in reader.fingerprints})
        reads, most = run.epochs["samples"].sum(), max(len(one.fingerprints) for one in readers)
        job = f"{ranks} ranks × {counted(workers, 'worker')}"
        gaps = f"Some events are never read. Each of the {count} readers needs its own `first`, from 0."
        again = (
            f"Events are still repeated. Split by rank and by worker: there are {count} readers."
        )
        even, uneven = 120 // count, "One reader does the work of others. Give each an equal share."
        criteria = [
            Criterion(f"{job}: distinct events", found, "120", found == 120, gaps),
            Criterion("Events read in all", int(reads), "120", reads == 120, again),
            Criterion("Most events for one reader", most, str(even), most == even, uneven),
        ]
        yield from criteria
        if not all(criterion.met for criterion in criteria):
            return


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
    whole = run.epochs["complete"].sum() == 4 and set(run.table("loaders")["length"]) == {2000}
    advice = "Keep the 2,000 rows, and the training loop with its two epochs."
    yield Criterion("Data and epochs", "kept" if whole else "changed", "kept", whole, advice)


def script_start_up(answer: Any) -> Iterator[Criterion]:
    return _gone(_script(answer), "slow-worker-start")


def script_all_clear(answer: Any) -> Iterator[Criterion]:
    data = ("duplicate-samples", "missing-samples", "same-order-every-epoch", "repeated-randomness")
    yield from _gone(run := _script(answer), "slow-worker-start", *data)
    orders = run.samples.query("rank == 0").groupby("epoch")["sample_id"].agg(tuple).nunique()
    advice = "Both epochs have the same order. Let the sampler shuffle, and tell it the epoch."
    yield Criterion("Different orders in 2 epochs", orders, "2", orders == 2, advice)
    # Between ranks the finding is only a note. Here the workers of both ranks must differ.
    held = run.table("readers").query("epoch == 0")["generators"].dropna()
    noisy = sum(map(bool, held))
    yield Criterion(
        "Workers that draw noise", noisy, "4", noisy == 4, "Keep the noise in each sample."
    )
    starts = [(path, trail[0]) for generators in held for path, trail in generators.items()]
    repeats = len(starts) - len(set(starts))
    advice = (
        "Two ranks draw the same noise. `worker_id` repeats on every rank, so use `worker.seed`."
    )
    yield Criterion("Workers that repeat another's noise", repeats, "0", not repeats, advice)
