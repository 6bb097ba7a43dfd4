"""Checks about waiting for data, for lesson 9."""

import itertools
import math
import random
import time
from collections.abc import Iterator
from typing import Any

import labkit
from labkit.course.checks import originals
from labkit.course.checks.verdict import (
    Criterion,
    NotYet,
    a_number,
    call,
    in_every_case,
    measure,
    succeeded,
)
from labkit.experiment import Experiment
from labkit.probe.walk import is_a
from labkit.text import counted


def workers_needed(answer: Any) -> Iterator[Criterion]:
    advice = "Divide the time of a read by that of a step, and round up."
    cases = {(0.5, 0.125): 4, (0.45, 0.1): 5, (0.01, 0.1): 1}
    given = {times: a_number(answer, *times) for times in cases}
    for (read_s, step_s), needed in cases.items():
        what, yours = f"A read of {read_s} s and a step of {step_s} s", given[read_s, step_s]
        yield Criterion(what, yours, str(needed), yours == needed, advice)
    if given != cases:
        return
    others = itertools.product((0.03, 0.7, 1.3, 9.1), (0.06, 0.25, 2.0))
    yield in_every_case(answer, lambda read_s, step_s: math.ceil(read_s / step_s), others)
    workers = int(a_number(answer, 0.55, 0.2))
    job = Experiment(launcher="warm", ranks=1, dataset="photos", samples=20, batch_size=1)
    run = measure(job.replace(latency_s=0.5, sleep_s=0.2, num_workers=min(workers, 8)))
    what, share = (
        f"Wait share of a real job with your {counted(workers, 'worker')}",
        run.value("wait_share"),
    )
    yield Criterion(what, share, "under 0.25", share < 0.25, advice)


def slow_line(answer: Any) -> Iterator[Criterion]:
    if not is_a(answer, "torch.utils.data", "DataLoader"):
        raise NotYet(
            "`loader` must be a `DataLoader`. Run the cell that defines it, then this one."
        )
    original = originals.Reviews()
    indices, began = random.sample(range(len(original)), 20), time.perf_counter()
    read = [call(answer.dataset.__getitem__, index) for index in indices]
    if time.perf_counter() - began < 0.002 * len(indices):  # A sleep is never shorter than asked.
        raise NotYet(
            "The wait for storage is gone. You cannot change that, so put the `sleep` back."
        )
    same = [[*map(int, one)] for one in read] == [original[index].tolist() for index in indices]
    advice = "The samples have changed. Find the same numbers, in a quicker way."
    yield Criterion("Samples", "unchanged" if same else "changed", "unchanged", same, advice)
    yours, before = (
        succeeded(labkit.run(type(answer)(data, 16), read_s=2)).value("samples_per_s")
        for data in (answer.dataset, original)
    )
    advice = "Reading a sample is not much quicker yet. Change the first line of the table."
    times = yours / before
    yield Criterion("Speed, divided by the original's", times, "at least 2", times >= 2, advice)
