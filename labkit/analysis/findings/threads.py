"""Findings about threads and cores."""

from collections.abc import Iterator

from labkit.analysis.findings.check import Found, finding
from labkit.analysis.findings.evidence import Evidence, grouped
from labkit.analysis.tables.rows import Loader
from labkit.text import counted


@finding(
    "threads-oversubscribed",
    lesson="07_sharing_a_machine",
    needs=[],
    fix="Call torch.set_num_threads in each rank, with its share of the cores.",
)
def threads_oversubscribed(evidence: Evidence) -> Iterator[Found]:
    yield from _in_workers(evidence)
    ranks = {(row.host, row.pid): row for row in evidence.all(Loader) if row.role == "rank"}
    jobs = evidence.summary.jobs_at_once
    for together in grouped(ranks.values(), lambda rank: rank.host):
        threads, cores = jobs * sum(rank.threads for rank in together), together[0].cores
        if threads > cores and together[0].threads > 1:
            count = jobs * len(together)
            yield Found(
                f"{counted(count, 'rank')} run {threads} compute threads on {cores} cores. Threads "
                "that wait for a core can slow every step; that slowdown was not measured here.",
                together[0].host,
                problem=False,
                fix=f"Call torch.set_num_threads({max(1, cores // count)}) in each rank.",
            )


def _in_workers(evidence: Evidence) -> Iterator[Found]:
    """torch limits its own threads in a worker, but not those of NumPy or OpenCV."""
    for copies in evidence.loaders():
        loader, pace, effort = copies[0], evidence.pace(copies[0]), evidence.effort(copies[0])
        each = max((e.threads or 1 for e in evidence.fetches.get(loader.loader, ())), default=1)
        count = loader.num_workers * sum(copy.host == loader.host for copy in copies)
        if effort and each > 1 and count * each > loader.cores:
            queued = min(1, (effort.queued_s or 0) / effort.seconds)
            waits = pace is not None and pace.wait_share > 0.25
            yield Found(
                f"Each of {counted(count, 'worker')} runs a library's pool of {each} threads, which is "
                f"{count * each} on {loader.cores} cores. They waited for a core {queued:.0%} of the "
                "time that they read.",
                loader.where,
                problem=queued > 0.25 and waits and not evidence.crowded,
                fix="Limit the pools in worker_init_fn, with threadpoolctl.threadpool_limits(1) or "
                "cv2.setNumThreads(1). Or start the script with OMP_NUM_THREADS=1.",
            )
