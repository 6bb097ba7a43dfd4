"""How a run's costs grow with its ranks and workers, and the forecast from that one run."""

from typing import Any

import numpy as np

from labkit.errors import InvalidValue
from labkit.lab.results import Results
from labkit.measure.footprint import Footprint, queue_mib
from labkit.measure.records.run import total
from labkit.measure.tables.loading import PIPE_BYTES
from labkit.measure.tables.rows import Loader
from labkit.text import counted


def footprint_of(run: Results) -> Footprint:
    """Return what a run held once per machine, in each rank, and in each worker."""
    processes = run.processes[run.processes["in_total"]]
    worker_mib = run.value("worker_private_anon_mib") if run.value("num_workers") else 0
    # The heaps of the ranks and their workers. All else, such as libraries, is held once.
    heaps_mib = processes.loc[processes["rank"].notna(), "heap_pss_mib"].sum()
    rank_mib = heaps_mib / run.value("ranks") - run.value("num_workers") * worker_mib
    return Footprint(run.value("total_pss_mib") - heaps_mib, rank_mib, worker_mib)


def total_memory(sizes: Footprint, ranks: int, workers: int, seen: Results) -> dict[str, Any]:
    """Return a forecast's figures for memory. The range widens with the distance from `seen`."""
    mib = sizes.total_mib(ranks, workers)
    spread = 0.05 * mib + 0.2 * abs(mib - seen.value("total_pss_mib"))
    return {
        "total_pss_mib": mib,
        "total_pss_low_mib": mib - spread,
        "total_pss_high_mib": mib + spread,
        "memory_formula": f"= {sizes.once_mib:,.0f} once + {ranks} ranks × "
        f"({sizes.rank_mib:,.0f} + {workers} workers × {sizes.worker_mib:,.0f}) MiB",
    }


def first_batch(seconds: float, uncertain_share: float, formula: str) -> dict[str, Any]:
    """Return a forecast's figures for the time to the first batch."""
    spread = max(0.2, uncertain_share * seconds)
    return {
        "first_batch_s": seconds,
        "first_batch_low_s": max(0, seconds - spread),
        "first_batch_high_s": seconds + spread,
        "time_formula": formula,
    }


def turns(method: str, cores: int, ranks: float, workers: float, pickle_bytes: float) -> float:
    """Return how many starts follow one another: because of the pipe, or for want of cores."""
    if method == "fork" or pickle_bytes > PIPE_BYTES:
        return workers * max(1, ranks / cores)
    return max(1, ranks * workers / cores)


def from_run(results: Results, changes: dict[str, int]) -> dict[str, Any]:
    """Return the figures of a forecast, for the last run with other ranks, workers or prefetch."""
    run = results[-1:]
    main = {epoch.loader for tables in run._runs for epoch in tables.trace.main_epochs}
    loader = next((loader for loader in run.rows(Loader) if loader.loader in main), None)
    if loader is None or len(run.runs[0].machines) > 1:
        raise InvalidValue(
            "A forecast needs a whole run of one machine, in which a DataLoader was read. Give the "
            "results of labkit.watch, or those of labkit.load for one node's folder."
        )
    ranks = changes.get("ranks", int(run.value("ranks")))
    workers = changes.get("num_workers", loader.num_workers)
    depth = changes.get("prefetch_factor", loader.prefetch_factor or 2)
    if workers and not loader.num_workers:
        raise InvalidValue(
            "That run had no workers, so what one costs is unknown. Watch it with num_workers=2."
        )
    sizes = footprint_of(run)
    samples = map(total, run._runs[0].trace.summary_samples)
    mapped_batches_mib = sum(max(0, sample.queued - sample.unmapped) for sample in samples)
    sizes = sizes._replace(once_mib=sizes.once_mib - mapped_batches_mib)
    memory = total_memory(sizes, ranks, workers, run)
    queued = np.nan
    if loader.batch_mib is not None:
        queued = ranks * queue_mib(
            workers, depth, loader.batch_mib, loader.expected_batches or np.inf
        )
    peak = memory["total_pss_mib"] + queued
    seconds, time_formula = _start_time(run, loader, ranks, workers)
    notes = [
        f"From one run of {counted(int(run.value('ranks')), 'rank')} with "
        f"{counted(loader.num_workers, 'worker')} each. It takes each rank and worker to cost what "
        f"it did there, on {counted(loader.cores, 'core')}."
    ]
    memory_mib, limit = run.runs[0].memory_limit()
    if not np.isnan(queued):
        fits = "fits" if peak <= memory_mib else "does not fit"
        notes.append(f"Its peak {fits} in {limit}.")
    return {
        **memory,
        "queued_mib": queued,
        "peak_mib": peak,
        **first_batch(seconds, 0.5, time_formula),
        "extrapolated": " ".join([*notes, *run.notes]),
    }


def _start_time(run: Results, loader: Loader, ranks: int, workers: int) -> tuple[float, str]:
    """Return the time to the first batch with other ranks and workers, and its formula."""
    measured = run.value("first_batch_s")
    its_workers = run.workers[run.workers["loader"] == loader.loader]
    if its_workers.empty:
        return measured, "= that run's time to read one batch"
    fetch = np.nan_to_num(its_workers["first_fetch_s"].min())
    method = its_workers["start_method"].iloc[0]
    size = its_workers["pickle_bytes"].fillna(0).iloc[0]
    then = turns(method, loader.cores, run.value("ranks"), loader.num_workers, size)
    count = turns(method, loader.cores, ranks, workers, size) if workers else 0
    start = max(0, measured - fetch) / then
    formula = f"= {count:g} starts in a row × {start:.2f} s + {fetch:.2f} s to read a batch"
    return count * start + fetch, formula
