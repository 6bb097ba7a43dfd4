"""How a run's costs grow with its ranks and workers, and the forecast from that one run."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from labkit.analysis.findings.startup import PIPE_BYTES
from labkit.analysis.results import Results
from labkit.analysis.tables.rows import Loader
from labkit.errors import InvalidValue
from labkit.launch.limits import batches_in_flight
from labkit.text import counted


def parts(run: Results) -> "np.ndarray":
    """MiB held once per machine, by each rank, and by each worker."""
    processes = run.processes[run.processes["in_total"]]
    ranks, workers = run.value("ranks"), run.value("num_workers")
    worker = run.value("worker_private_anon_mib") if workers else 0
    family = processes.loc[processes["rank"].notna(), "heap_pss_mib"].sum()
    return np.array(
        [run.value("total_pss_mib") - family, family / ranks - workers * worker, worker]
    )


def total_memory(sizes: Iterable[float], ranks: int, workers: int, seen: Results) -> dict[str, Any]:
    """From sizes like those of `parts`. The range widens with the distance from what was `seen`."""
    shared, rank, worker = sizes
    total = shared + ranks * (rank + workers * worker)
    spread = 0.05 * total + 0.2 * abs(total - seen.value("total_pss_mib"))
    return {
        "total_pss_mib": total,
        "total_pss_low_mib": total - spread,
        "total_pss_high_mib": total + spread,
        "memory_formula": f"= {shared:,.0f} once + {ranks} ranks × "
        f"({rank:,.0f} + {workers} workers × {worker:,.0f}) MiB",
    }


def turns(method: str, cores: int, ranks: float, workers: float, pickle_bytes: float) -> float:
    """How many starts follow one another: because of the pipe, or for want of cores."""
    if method == "fork" or pickle_bytes > PIPE_BYTES:
        return workers * max(1, ranks / cores)
    return max(1, ranks * workers / cores)


def from_run(results: Results, changes: dict[str, int]) -> dict[str, Any]:
    """The figures of a forecast, for the last run with other ranks, workers or prefetch."""
    judged = results.judged() if len(results) else None
    loaders = judged.evidence.all(Loader) if judged else []
    main = [one for one in loaders if judged and judged.evidence.is_main(one)]
    if not (judged and main) or len(judged.evidence.trace.run.machines) > 1:
        raise InvalidValue(
            "A forecast needs a whole run of one machine, in which a DataLoader was read. Give the "
            "results of labkit.watch, or those of labkit.load for one node's folder."
        )
    run, loader, trace = results[-1], main[0], judged.evidence.trace
    ranks = changes.get("ranks", int(run.value("ranks")))
    workers = changes.get("num_workers", loader.num_workers)
    depth = changes.get("prefetch_factor", loader.prefetch_factor or 2)
    if workers and not loader.num_workers:
        raise InvalidValue(
            "That run had no workers, so what one costs is unknown. Watch it with num_workers=2."
        )
    shared, rank, worker = parts(run)
    shared -= sum(max(0, s.get("queued", 0) - s.get("unmapped", 0)) for s in trace.summary_samples)
    memory = total_memory((shared, rank, worker), ranks, workers, run)
    total = memory["total_pss_mib"]
    batches = min(batches_in_flight(workers, depth), loader.expected_batches or np.inf)
    queued = np.nan if loader.batch_mib is None else ranks * batches * loader.batch_mib
    seconds, time_formula = _first_batch(run, loader, ranks, workers)
    notes = [
        f"From one run of {counted(int(run.value('ranks')), 'rank')} with "
        f"{counted(loader.num_workers, 'worker')} each. It takes each rank and worker to cost what "
        f"it did there, on {counted(loader.cores, 'core')}."
    ]
    memory_mib, limit = judged.evidence.memory_limit()
    if not np.isnan(queued):
        fits = "fits" if total + queued <= memory_mib else "does not fit"
        notes.append(f"Its peak {fits} in {limit}.")
    return {
        **memory,
        "queued_mib": queued,
        "peak_mib": total + queued,
        "first_batch_s": seconds,
        "first_batch_low_s": max(0, seconds - max(0.2, seconds / 2)),
        "first_batch_high_s": seconds + max(0.2, seconds / 2),
        "time_formula": time_formula,
        "extrapolated": " ".join([*notes, *run.notes]),
    }


def _first_batch(run: Results, loader: Loader, ranks: int, workers: int) -> tuple[float, str]:
    measured, own = run.value("first_batch_s"), run.workers[run.workers["loader"] == loader.loader]
    if own.empty:
        return measured, "= that run's time to read one batch"
    fetch = np.nan_to_num(own["first_fetch_s"].min())
    method, size = own["start_method"].iloc[0], own["pickle_bytes"].fillna(0).iloc[0]
    then = turns(method, loader.cores, run.value("ranks"), loader.num_workers, size)
    count = turns(method, loader.cores, ranks, workers, size) if workers else 0
    start = max(0, measured - fetch) / then
    formula = f"= {count:g} starts in a row × {start:.2f} s + {fetch:.2f} s to read a batch"
    return count * start + fetch, formula
