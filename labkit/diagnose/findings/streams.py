"""Streams that leave workers without data, or that repeat their order."""

from collections.abc import Iterator
from typing import NamedTuple

from labkit.diagnose.findings import CHECKS, Evidence, Found, finding, grouped, needs, stream_fixes
from labkit.measure.tables.rows import Epoch, Loader, Reader
from labkit.probe import events
from labkit.text import counted, numbered, when

LESSON = "11_streams_and_threads"
MIN_CHANGES = 8  # Fewer different samples in a row could be in the same order by chance.


class Idle(NamedTuple):
    """The workers of one rank whose stream ended before its first sample."""

    rank: int | None
    workers: list[int | None]


def idle(evidence: Evidence, loader: Loader) -> list[Idle]:
    """Return, for each rank that has any, the workers that got no sample while another reader did."""
    if not loader.stream:
        return []
    trace = evidence.trace
    fed = {event.pid for event in trace.all(events.FirstSamples)}
    asked = [trace.who(pid) for pid in trace.by_pid(events.FirstFetch)]
    asked = [who for who in asked if who.loader == loader.loader]
    # A worker's first read also ends without a sample if it raises an error.
    failed = {error.cause for error in trace.all(events.Error) if error.from_worker}
    if failed - {"no-shard"} or not (failed or any(who.pid in fed for who in asked)):
        return []
    found = []
    for of_rank in grouped(asked, lambda who: who.rank):
        ever_fed = {who.worker for who in of_rank if who.pid in fed}
        workers = sorted({who.worker or 0 for who in of_rank if who.worker not in ever_fed})
        if workers:
            found.append(Idle(of_rank[0].rank, [*workers]))
    return sorted(found, key=lambda idle: idle.rank or 0)


def _a_stream_with_workers(evidence: Evidence) -> str | None:
    if not any(loader.stream and loader.num_workers for loader in evidence.loaders):
        return "no stream has workers"
    return needs.every_rank(evidence)


@finding(
    "idle-workers",
    lesson=LESSON,
    needs=[_a_stream_with_workers],
    fix="Cut the data into more shards.",
)
def idle_workers(evidence: Evidence) -> Iterator[Found]:
    """Find streams that give some of their workers nothing."""
    for loader in evidence.loaders:
        if not (ranks := idle(evidence, loader)):
            continue
        readers = loader.num_workers * len(evidence.copies(loader))
        count = sum(len(rank.workers) for rank in ranks)
        of_rank = f" of rank {ranks[0].rank}" if loader.world_size > 1 else ""
        which = numbered("worker", ranks[0].workers) + of_rank + when(ranks[1:], ", and others")
        text = (
            f"{count} of {counted(readers, 'worker')} got no sample ({which}). A stream is dealt out "
            "by shards, so this happens when it has fewer shards than readers."
        )
        # A rank that gets nothing at all is `uneven-batches`.
        starves_a_rank = any(len(rank.workers) == loader.num_workers for rank in ranks)
        crashed = evidence.first_error("no-shard") is not None
        matters = evidence.trains(loader) or evidence.is_main(loader)
        has_uneven = starves_a_rank and any(
            e.complete and not e.batches for e in evidence.of(loader, Epoch)
        )
        yield Found(
            text,
            loader.where,
            problem=crashed or (matters and not has_uneven),
            fix=stream_fixes.more_shards(loader),
        )


def _changes(marks: list[str | None]) -> int:
    """Return how often a sample differs from the one before it."""
    return sum(before != after for before, after in zip(marks, marks[1:], strict=False))


def _begin_alike(first: Reader, second: Reader) -> bool:
    """Return whether two passes begin with the same samples in the same order."""
    for one, other in ((first.fingerprints, second.fingerprints), (first.labels, second.labels)):
        count = min(len(one), len(other))
        if one[:count] == other[:count] and _changes(one[:count]) >= MIN_CHANGES:
            return True
    return False


def _passes(evidence: Evidence, loader: Loader) -> list[list[Reader]]:
    """Return the passes of each of the first rank's readers, for each training that has several."""
    trainings = evidence.trainings(loader)
    readers = [reader for reader in evidence.of(loader, Reader) if reader.rank == loader.rank]
    groups = grouped(readers, lambda reader: (reader.worker, trainings.get(reader.epoch or 0)))
    return [passes for passes in groups if len(passes) > 1]


def why_order_is_unknown(evidence: Evidence, loader: Loader) -> str | None:
    """Return why a stream could repeat its order unnoticed."""
    if evidence.run.lacks("collectives"):
        return "a stream has no indices"
    if not loader.shuffles:
        return "no part of a stream was seen to shuffle"
    passes = _passes(evidence, loader)
    if not passes:
        return "it takes two epochs"
    first = passes[0][0]
    is_random = any(reader.generators for reader in passes[0])
    marks = first.labels if is_random else first.fingerprints
    return None if _changes(marks) >= MIN_CHANGES else "a stream's samples cannot be told apart"


def repeats_its_order(evidence: Evidence, loader: Loader) -> Iterator[Found]:
    """Yield a finding if every reader of a stream begins each epoch with the same samples."""
    groups = _passes(evidence, loader)
    same = [all(_begin_alike(passes[0], later) for later in passes[1:]) for passes in groups]
    if not (same and all(same) and evidence.trains(loader)):
        return
    stale = [
        found for found in CHECKS["stale-workers"].run(evidence) if found.severity == "problem"
    ]
    is_a_symptom = loader.persistent and any("epoch" in str(found.where) for found in stale)
    fix = "The workers do not see the new epoch: see stale-workers."
    yield Found(
        f"The stream is meant to shuffle, but each of the {max(map(len, groups))} epochs that were "
        "compared began with the same samples in the same order.",
        loader.where,
        problem=not is_a_symptom,
        fix=fix if is_a_symptom else stream_fixes.reshuffle(loader),
    )
