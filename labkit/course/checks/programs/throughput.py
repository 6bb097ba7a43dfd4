"""Calls a learner's `job_throughput` on each rank."""

from typing import Any

import torch.distributed as dist


def main(learners: Any) -> Any:
    function = learners.job_throughput
    rank = dist.get_rank()
    given = [(1000 + 200 * rank, 4.0 + rank), (640 - 64 * rank, 2.5 - rank)]
    return [[samples, seconds, float(function(samples, seconds))] for samples, seconds in given]
