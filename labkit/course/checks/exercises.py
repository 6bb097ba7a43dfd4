"""Which check belongs to which exercise."""

import warnings
from typing import TYPE_CHECKING, Any

from labkit.course.checks import (
    data,
    ddp,
    gpu,
    loader,
    memory,
    ranks,
    speed,
    startup,
    streams,
    waiting,
    workers,
)
from labkit.course.checks.verdict import Judge, NotYet, Verdict
from labkit.errors import RunWarning, Unavailable
from labkit.text import check_choice

if TYPE_CHECKING:
    from labkit.course.mystery.job import Mystery

# These are judged by the learner's own mystery job.
OF_A_MYSTERY = ("diagnose-a-mystery", "fix-a-mystery")
EXERCISES: dict[str, Judge] = {
    "six-workers": startup.six_workers,
    "first-change": startup.first_change,
    "make-batches": loader.make_batches,
    "a-worker": loader.a_worker,
    "in-order": loader.in_order,
    "read-ahead": loader.read_ahead,
    "pass-errors-on": loader.pass_errors_on,
    "wait-timer": waiting.wait_timer,
    "two-ranks": ddp.two_ranks,
    "average-by-hand": ddp.average_by_hand,
    "own-sampler": ddp.own_sampler,
    "start-once": startup.start_once,
    "read-smaps": memory.read_smaps,
    "bytes-and-offsets": memory.bytes_and_offsets,
    "job-throughput": ddp.job_throughput,
    "upload-aside": ranks.upload_aside,
    "accumulate": ranks.accumulate,
    "deal-shards": streams.deal_shards,
    "resume-a-stream": streams.resume,
    "read-in-threads": streams.read_in_threads,
    "flip-a-batch": speed.flip_a_batch,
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
    "workers-needed": waiting.workers_needed,
    "slow-line": waiting.slow_line,
    "end-the-deadlock": workers.end_the_deadlock,
    "fresh-workers": workers.fresh_workers,
}
# No lesson has these, but a learner's own copy of a released notebook may.
RETIRED: dict[str, Judge] = {
    "quick-second-epoch": startup.quick_second_epoch,
    "no-workers": speed.no_workers,
    "script-start-up": data.script_start_up,
    "script-all-clear": data.script_all_clear,
}


def check(exercise: str, answer: Any, mystery: "Mystery | None" = None) -> Verdict:
    """Judge an answer. The last lesson's exercises need the learner's `mystery`."""
    judges = EXERCISES | RETIRED
    check_choice("exercise", exercise, [*judges, *OF_A_MYSTERY])
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", RunWarning)
            if exercise in judges:
                return Verdict(list(judges[exercise](answer)))
            if mystery is None:
                raise NotYet("Run the lesson's first cell, which makes your job.")
            if exercise == "fix-a-mystery":
                return mystery.score(answer)
            return Verdict(list(mystery.diagnosis(answer)))
    except NotYet as error:
        return Verdict([], str(error))
    except Unavailable as error:
        return Verdict([], f"{error} Compare your answer with the solution below.", checked=False)
