"""Checks about streams, and about reading in threads."""

import threading
import time
from collections.abc import Iterator
from typing import Any

from labkit.course.checks import scripts
from labkit.course.checks.verdict import Criterion, call, exactly
from labkit.text import counted


def _each_once(what: str, read: list[int], whole: list[int], advice: str) -> Criterion:
    yours = f"{len(set(whole) - set(read))} lost, {len(read) - len(set(read))} repeated"
    return Criterion(what, yours, "0 lost, 0 repeated", sorted(read) == sorted(whole), advice)


def deal_shards(answer: Any) -> Iterator[Criterion]:
    (epochs,) = scripts.try_out("streaming", answer, "deal")
    advice = (
        "Every reader must shuffle the shards in the same way, so seed with the epoch alone. Then each "
        "takes a share of its own, by rank and by worker."
    )
    for epoch in epochs:
        what = f"{epoch['ranks']} ranks × {counted(epoch['workers'], 'worker')}, epoch {epoch['epoch']}"
        yield _each_once(what, sum(epoch["samples"], []), list(range(120)), advice)
    first, second, _ = (epoch["samples"] for epoch in epochs)
    advice = "Deal the shards out in turn, so that no rank runs out before the others."
    yield exactly(
        "Samples on each of 2 ranks", [len(samples) for samples in first], [60, 60], advice
    )
    advice = (
        "Rank 0 gets the same shards in both epochs. Shuffle them with the epoch before you deal."
    )
    yield exactly("A new epoch deals other shards", set(first[0]) != set(second[0]), True, advice)


def resume(answer: Any) -> Iterator[Criterion]:
    (read,) = scripts.try_out("streaming", answer, "resume")
    advice = (
        "In `trained_on`, add the batch's samples to its worker's count. In `__iter__`, skip as many of "
        "this worker's samples, over all its shards together."
    )
    yield _each_once("An epoch that was stopped twice", read["stopped"], read["whole"], advice)
    advice = "The counts are those of the epoch before. Clear them in `set_epoch`."
    yield _each_once("The epoch after it", read["next"], read["whole"], advice)


def read_in_threads(answer: Any) -> Iterator[Criterion]:
    for threads in (2, 4):
        yield from _in_threads(answer, threads)


def _in_threads(answer: Any, threads: int) -> Iterator[Criterion]:
    """Yield the criteria for one number of threads, on 40 items of which the first few must meet."""
    meeting = threading.Barrier(threads)
    drawn = []
    ahead = []

    def items() -> Iterator[int]:
        for item in range(40):
            drawn.append(item)
            yield item

    def load(item: int) -> int:
        if item < threads and not meeting.broken:
            try:
                meeting.wait(timeout=3)
            except threading.BrokenBarrierError:
                return -item
        time.sleep(0.004 * (item % 2))  # Later items overtake.
        return -item

    def read_all() -> list[int]:
        results = []
        for result in answer(load, items(), threads):
            results.append(result)
            ahead.append(len(drawn) - len(results))
        return results

    results = call(read_all)
    advice = "Yield each item's result once, in the order of the items, also the last few."
    in_order = results == [-item for item in range(40)]
    yield exactly(f"With {threads} threads: all results, in order", in_order, True, advice)
    advice = (
        "Only one item is loaded at a time. Submit several before you wait for the first result."
    )
    yield exactly(f"{threads} items are loaded at once", not meeting.broken, True, advice)
    most = max(ahead, default=0)
    advice = "A stream may never end, so do not submit all of it, as `pool.map` does."
    yield Criterion("Items read ahead", most, f"at most {2 * threads}", most <= 2 * threads, advice)
