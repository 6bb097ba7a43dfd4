"""Findings about starting workers."""

import math
import statistics
from collections.abc import Iterator
from itertools import pairwise

from labkit.diagnose.findings import Evidence, Found, Saving, finding, grouped, needs
from labkit.measure.records.run import NODE
from labkit.measure.tables.loading import PIPE_BYTES
from labkit.measure.tables.rows import Loader, Startup, Worker
from labkit.probe import events
from labkit.text import counted
from labkit.views.labels import size as written

LESSON = "05_start_methods"
SLOW_S = 0.5
VERY_SLOW_S = 10.0
PERSISTENT = (
    "Set persistent_workers=True, to pay this once. Such workers never see a later change to the "
    "dataset, as by its own set_epoch."
)
OTHER_METHOD = (
    'On Linux, "forkserver" with torch preloaded skips the imports. "fork" skips pickling too, but '
    "can hang beside NCCL or other threads."
)


@finding(
    "missing-main-guard",
    lesson="12_when_workers_go_wrong",
    needs=[needs.workers],
    fix='Move the code that trains under `if __name__ == "__main__":`.',
)
def missing_main_guard(evidence: Evidence) -> Iterator[Found]:
    if error := evidence.first_error("main-guard"):
        yield Found(
            "A new process imported the script again and tried to start processes of its own.",
            error.where,
        )


@finding(
    "unpicklable",
    lesson=LESSON,
    needs=[needs.workers],
    fix="Define functions and classes at the top level of a module. Make files, locks and "
    "connections in the worker, on first use.",
)
def unpicklable(evidence: Evidence) -> Iterator[Found]:
    """Find what could not be sent to a worker, imported in it, or sent back from it."""
    if error := evidence.first_error(None, during="pickling"):
        culprit = f"{error.path} ({error.culprit})" if error.path else "Something in the loader"
        yield Found(
            f"{culprit} cannot be pickled, so it cannot reach a worker that is not forked.",
            error.defined or error.path or error.where,
        )
    if error := evidence.first_error("not-importable"):
        yield Found(
            f"A worker that is not forked must import {error.culprit} by its name, and cannot. A new "
            'process lacks what is defined in a notebook, or under `if __name__ == "__main__":`.',
            next(
                (loader.where for loader in evidence.all(Loader)[::-1] if loader.num_workers), None
            ),
            fix=f"Define {error.culprit} at the top level of a .py file on the path, and import it.",
        )
    error = evidence.first_error(None, during="sending")
    if error and error.role == "worker":
        yield Found(
            f"Worker {error.worker} could not pickle a batch, and its rank waits for it in vain.",
            "collate_fn",
            fix="Return only tensors, arrays and plain Python values from the dataset and collate_fn.",
        )


@finding(
    "slow-worker-start",
    lesson=LESSON,
    needs=[needs.workers, needs.a_second_start],
    fix="Make worker_init_fn quicker.",
)
def slow_worker_start(evidence: Evidence) -> Iterator[Found]:
    """Find loaders whose workers take long to start, and say where that time goes."""
    for loader in evidence.loaders:
        starts = [start for start in evidence.of(loader, Startup) if start.workers_started]
        starts = [start for start in starts if start.epoch is not None] or starts
        epochs = [max(ranks, key=_start_s) for ranks in grouped(starts, lambda s: s.epoch)]
        # A forkserver's first start is paid once, so later epochs are the ones to judge.
        judged = epochs[1:] or epochs
        if not judged or (seconds := statistics.median(map(_start_s, judged))) < SLOW_S:
            continue
        start = judged[0]
        # A fork is slow only on a crowded machine, unless worker_init_fn takes the time.
        if start.start_method == "fork" and (start.phases.init_s or 0) < SLOW_S:
            continue
        origin = loader.method_origin
        origin = "the loader's own setting" if origin == "multiprocessing_context" else origin
        size = f" Its pickle is {written(start.pickle_bytes)}." if start.pickle_bytes else ""
        repeated = len(epochs) > 1
        costly = repeated or (seconds > VERY_SLOW_S and not loader.persistent)
        unsure = evidence.crowded and _alone_s(evidence, judged) < (
            SLOW_S if repeated else VERY_SLOW_S
        )
        fixes = [] if loader.persistent else [PERSISTENT]
        if start.start_method != "fork":
            fixes.append(OTHER_METHOD)
        if (start.pickle_bytes or 0) > 2**20:
            fixes.append("A dataset kept in a labkit.SharedList pickles to a few hundred bytes.")
        yield Found(
            f"Starting {counted(start.workers_started, 'worker')} took {seconds:.1f} s"
            f"{', again in every epoch' if repeated else ''}. The start method is "
            f"{start.start_method}: {origin}. A worker spent {_spent(start)}.{size}"
            f"{_in_turn(evidence, start)}",
            loader.where,
            problem=costly and not unsure,
            fix=" ".join(fixes),
            weight=seconds,
            saves=Saving(seconds=seconds * max(1, len(epochs) - 1)),
        )


def _start_s(start: Startup) -> float:
    """Return the wait for the first batch, less the time that reading it took."""
    return (start.first_batch_s or start.iter_s) - (start.phases.first_fetch_s or 0)


def _alone_s(evidence: Evidence, starts: list[Startup]) -> float:
    """Return what the usual worker's start took, less the time that it waited for a core."""
    trace = evidence.trace
    wanted = {(start.loader, start.epoch) for start in starts}
    queued = {
        (trace.identity(pid)["host"], pid % NODE): ready.queued_s
        for pid, ready in trace.by_pid(events.WorkerReady).items()
    }
    times = []
    for worker in evidence.all(Worker):
        phases = worker.phases
        queued_s = queued.get((worker.host, worker.pid))
        if queued_s is None:  # It was not measured. A fork is then slow for want of a core.
            queued_s = math.inf if worker.start_method == "fork" else 0
        if (worker.loader, worker.epoch) in wanted:
            phases_s = (phases.import_s, phases.unpickle_s, phases.init_s, phases.interpreter_s)
            times.append(sum(filter(None, phases_s)) - queued_s)
    return statistics.median(times or [0])


def _in_turn(evidence: Evidence, start: Startup) -> str:
    """Return a sentence if each worker's start waited for the imports of the one before, else ""."""
    same = (start.host, start.rank, start.loader, start.epoch)
    workers = [w for w in evidence.all(Worker) if (w.host, w.rank, w.loader, w.epoch) == same]
    gaps = [(b.began_s - a.began_s, a.phases.import_s or 0) for a, b in pairwise(workers)]
    if (start.pickle_bytes or 0) <= PIPE_BYTES or not gaps:
        return ""
    if not all(gap > max(0.1, import_s / 2) for gap, import_s in gaps):
        return ""
    return (
        f" The workers start one after another, {statistics.median(gap for gap, _ in gaps):.1f} s "
        "apart: a pickle above 64 KiB makes the rank wait for each."
    )


def _spent(start: Startup) -> str:
    """Return the phases of a start that took noticeable time, as text."""
    phases = [
        (start.phases.pickle_s, "pickling"),
        ((start.phases.interpreter_s or 0) + (start.phases.import_s or 0), "importing"),
        (start.phases.unpickle_s, "unpickling"),
        (start.phases.init_s, "in worker_init_fn"),
    ]
    return ", ".join(f"{s:.1f} s {name}" for s, name in phases if s and s >= 0.05) or "it waiting"
