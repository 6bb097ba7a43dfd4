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
