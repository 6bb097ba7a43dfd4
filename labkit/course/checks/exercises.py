"""Which check belongs to which exercise."""

import warnings
from typing import Any

from labkit.course.checks import data, gpu, memory, speed, startup, waiting, workers
from labkit.course.checks.verdict import Judge, NotYet, Verdict
from labkit.errors import RunWarning, Unavailable
from labkit.text import check_choice

EXERCISES: dict[str, Judge] = {
    "six-workers": startup.six_workers,
    "quick-second-epoch": startup.quick_second_epoch,
    "small-pickle": startup.small_pickle,
    "job-cost": memory.job_cost,
    "one-more-worker": memory.one_more_worker,
    "no-copy-per-worker": memory.no_copy_per_worker,
    "no-copy-per-rank": memory.no_copy_per_rank,
    "validation-share": data.validation_share,
    "split-a-stream": data.split_a_stream,
    "quiet-import": gpu.quiet_import,
    "cpu-attribute": gpu.cpu_attribute,
    "producer-off-the-gpus": gpu.producer_off_the_gpus,
    "throughput": speed.throughput,
    "fair-threads": speed.fair_threads,
    "no-workers": speed.no_workers,
    "script-start-up": data.script_start_up,
    "script-all-clear": data.script_all_clear,
    "workers-needed": waiting.workers_needed,
    "slow-line": waiting.slow_line,
    "end-the-deadlock": workers.end_the_deadlock,
    "fresh-workers": workers.fresh_workers,
}


def check(exercise: str, answer: Any) -> Verdict:
    check_choice("exercise", exercise, EXERCISES)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", RunWarning)
            return Verdict(list(EXERCISES[exercise](answer)))
    except NotYet as error:
        return Verdict([], str(error))
    except Unavailable as error:
        return Verdict([], f"{error} Compare your answer with the solution below.", checked=False)
