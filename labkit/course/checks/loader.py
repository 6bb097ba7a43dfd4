"""Checks for the loader that a learner builds. Each sets it beside torch's."""

import queue
import threading
from collections.abc import Iterator
from typing import Any

from labkit.course.checks import scripts
from labkit.course.checks.verdict import Criterion, NotYet, call, exactly


def make_batches(answer: Any) -> Iterator[Criterion]:
    from torch.utils.data import BatchSampler

    for indices, size in (([4, 0, 5, 1, 3, 2], 2), ([6, 2, 0, 5, 1, 4, 3], 3), ([1, 0], 8)):
        torchs = list(BatchSampler(indices, size, drop_last=False))
        advice = "Keep the order, and keep the last batch even if it is short."
        yours = call(lambda *given: [list(batch) for batch in answer(*given)], indices[:], size)
        yield exactly(f"{indices} in batches of {size}", yours, torchs, advice)


def a_worker(answer: Any) -> Iterator[Criterion]:
    tasks: queue.Queue[Any] = queue.Queue()
    results: queue.Queue[Any] = queue.Queue()
    for task in ((0, [2, 0]), (2, [1]), (4, [3, 3]), None, (6, [0])):
        tasks.put(task)
    failures = []

    def work() -> None:
        try:
            call(lambda: [answer("abcd", tasks, results)])
        except NotYet as error:
            failures.append(error)

    worker = threading.Thread(target=work, daemon=True)
    worker.start()
    worker.join(5)
    if failures:
        raise failures[0]
    wanted = [(0, ["c", "a"]), (2, ["b"]), (4, ["d", "d"])]
    advice = "For each task, put one pair in `results`: its number, and the list of its samples."
    yield exactly('Results for the dataset "abcd"', list(results.queue), wanted, advice)
    advice = "The worker must return when it gets `None`, and no sooner."
    yield exactly("Tasks left after `None`", tasks.qsize(), 1, advice)


def _firsts(seen: dict[str, Any]) -> str:
    """Return the start of a loader's batches, as text."""
    return " ".join(map(str, seen["batches"][:3])) + " ..."


def _same_batches(yours: dict[str, Any], torchs: dict[str, Any], advice: str) -> Criterion:
    same = yours["batches"] == torchs["batches"]
    shown = [f"{len(seen['batches'])} batches: {_firsts(seen)}" for seen in (yours, torchs)]
    return Criterion("Batches, beside torch's", shown[0], shown[1], same, advice)


def _read_by_workers(yours: dict[str, Any], torchs: dict[str, Any]) -> Iterator[Criterion]:
    advice = "Let each worker read its share of the batches, and each sample once."
    yield exactly("Processes that read", yours["readers"], torchs["readers"], advice)
    yield exactly("Samples read", yours["reads"], torchs["reads"], advice)


def in_order(answer: Any) -> Iterator[Criterion]:
    (((_, yours, torchs),),) = scripts.try_out("loaders", answer, "order")
    yield exactly(
        "How it ended", yours["ending"], "the end", "Wait only for batches that will come."
    )
    advice = (
        "Batch 0 is slow here, and another overtakes it. Keep early batches until it is their turn."
    )
    yield _same_batches(yours, torchs, advice)
    yield from _read_by_workers(yours, torchs)


def read_ahead(answer: Any) -> Iterator[Criterion]:
    (pairs,) = scripts.try_out("loaders", answer, "prefetch")
    for (workers, prefetch), yours, torchs in pairs:
        yield exactly("How it ended", yours["ending"], "the end", "Every batch must be sent once.")
        what = f"Batches read ahead during a step, with {workers} workers and prefetch_factor={prefetch}"
        advice = (
            "Send `num_workers * prefetch_factor` batches at the start, and then one more just "
            "before each `yield`."
        )
        yield exactly(what, yours["ahead"], torchs["ahead"], advice)
        yield _same_batches(yours, torchs, "Keep the batches, and their order.")
        yield from _read_by_workers(yours, torchs)


def pass_errors_on(answer: Any) -> Iterator[Criterion]:
    advice = "Catch the error in the worker, send it in place of the batch, and raise it in `load`."
    try:
        (((_, yours, torchs),),) = scripts.try_out("loaders", answer, "error")
    except NotYet as failure:  # A run is stopped as soon as one of its processes crashes.
        if "is damaged" not in str(failure):
            raise
        yield exactly("A worker that meets an error", "dies", "passes it on", advice)
        return
    yield exactly("How it ended", yours["ending"], torchs["ending"], advice)
    yield _same_batches(yours, torchs, "Give the batches that come before the damaged one first.")
