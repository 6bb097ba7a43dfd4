"""Checks for lessons 2 and 3."""

import functools
from collections.abc import Iterator
from typing import Any

from labkit.analysis.results import Results
from labkit.course.checks.verdict import (
    Criterion,
    a_number,
    measure,
    need_sharing,
    own_dataset,
    same_samples,
)
from labkit.experiment import Experiment


@functools.cache
def _job(workers: int) -> Results:
    need_sharing()
    job = Experiment(launcher="python", dataset="flat", samples=20_000, batch_size=100)
    return measure(job.replace(start_method="fork", num_workers=workers))


def job_cost(answer: Any) -> Iterator[Criterion]:
    job = _job(4)
    yours, cost = a_number(answer, job.processes.copy()), job.value("total_pss_mib")
    advice = (
        "That counts shared pages several times."
        if yours > cost
        else "That leaves the shared pages out."
    )
    advice += " Which column gives each process its share of them?"
    yield Criterion(
        "Cost of another, smaller job (MiB)",
        yours,
        f"{cost:,.0f}",
        abs(yours / cost - 1) < 0.02,
        advice,
    )


def one_more_worker(answer: Any) -> Iterator[Criterion]:
    yours = a_number(answer, _job(4).processes.copy())
    # Workers add no libraries, and the job's share of those moves with other people's programs.
    four, eight = (_job(workers).processes["heap_pss_mib"].sum() for workers in (4, 8))
    added = (eight - four) / 4
    advice = "A new worker adds only the pages that it alone holds. Look at the workers' rows only."
    target = f"{added:.0f}, within a factor of 2 (measured with 4 more workers)"
    yield Criterion("One more worker (MiB)", yours, target, 0.5 < yours / added < 2, advice)


def no_copy_per_worker(answer: Any) -> Iterator[Criterion]:
    need_sharing()
    job = {"ranks": 1, "num_workers": 2, "start_method": "fork", "samples": 120_000}
    job["garbage"] = "freeze"  # A chance garbage collection would look like a copy.
    run = own_dataset(answer, **job)
    floor = measure(Experiment(launcher="warm", dataset="flat").replace(**job))
    times = run.value("worker_private_anon_mib") / floor.value("worker_private_anon_mib")
    advice = (
        "The workers still read a Python object for each record. Use a layout with a few in all."
    )
    yield Criterion(
        "A worker's private memory, divided by that with the flat layout",
        times,
        "under 1.5",
        times < 1.5,
        advice,
    )
    yield same_samples(run, "Records")


def no_copy_per_rank(answer: Any) -> Iterator[Criterion]:
    need_sharing()
    run = own_dataset(answer, ranks=2, num_workers=0, samples=20_000)
    held = run.table("holders")
    mapped = run.components.query("kind in ('mapped files', 'shared memory')")
    mib = held["object_mib"].sum() + held["buffer_mib"].sum() + mapped["pss_mib"].sum()
    copies = mib / (20_000 * 1000 * 4 / 2**20)
    advice = "Each rank still makes a copy of its own. Map the one file instead, and keep the map."
    yield Criterion("Copies of the array", round(copies, 1), "at most 1", copies < 1.2, advice)
    yield same_samples(run, "Features")
