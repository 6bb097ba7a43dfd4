"""Samples that more than one rank or worker reads."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

import pandas as pd

from labkit.diagnose.findings import Found, finding, fixes, needs, stream_fixes
from labkit.diagnose.findings.evidence import FEW_BATCHES, Evidence, grouped
from labkit.diagnose.findings.shares import LESSON, all_whole, draws_random, reads, same_dataset
from labkit.measure.tables.rows import Epoch, Loader, Reader
from labkit.probe import events

MIN_LABELS = 16
# "Repeated augmentation" in timm and torchvision gives one sample to several ranks.
_REPEATING = {"RepeatAugSampler", "RASampler"}
_MAY_SHARE_A_MODEL = (
    " That is right if these ranks hold parts of one model, as under tensor or pipeline parallelism. "
    "No DDP or FSDP was seen, so apply the fix only if each has a whole copy."
)


def _comparable(evidence: Evidence) -> str | None:
    """Return why the readers of a loader could have the same samples without its showing."""
    if len({event.salt_id for event in evidence.trace.all(events.JoinedGroup)}) > 1:
        return "the nodes' samples cannot be compared"
    for loader in evidence.judged():
        copies = evidence.copies(loader)
        if loader.stream and (len(copies) > 1 or loader.num_workers > 1):
            if why := _stream_may_hide_them(evidence, loader):
                return why
        elif len(copies) > 1 and not same_dataset(evidence, loader):
            return "the ranks' datasets differ, so their indices cannot be compared"
    return None


def _stream_may_hide_them(evidence: Evidence, loader: Loader) -> str | None:
    """Return why a stream's fingerprints cannot rule out duplicates, or None if they can."""
    readers = _fed_readers(evidence, loader)
    if draws_random(loader, readers):
        return "a stream draws random numbers, which can make copies of a sample look different"
    if not all(map(_is_varied, readers)):
        return "a stream's samples cannot be told apart"
    for same_epoch in grouped(readers, lambda reader: reader.epoch):
        marks = [mark for reader in same_epoch for mark in reader.fingerprints]
        if len(set(marks)) < 0.98 * len(marks):
            return "a stream's readers share a few samples, which may simply be equal"
    return None


@finding(
    "duplicate-samples",
    lesson=LESSON,
    needs=[
        needs.several_readers,
        needs.all_reading,
        needs.ranks_in_step,
        needs.whole_numbers,
        _comparable,
    ],
    fix="Give each rank and worker its own share of the data.",
)
def duplicate_samples(evidence: Evidence) -> Iterator[Found]:
    for loader in evidence.loaders:
        if loader.role == "rank":
            find = _in_streams if loader.stream else _in_indices
            yield from find(evidence, loader)


def _groups(evidence: Evidence) -> dict[int | None, int]:
    """Return each rank's data-parallel group. Ranks of different ones may share a model, and a batch."""
    found: dict[int | None, int] = {}
    for event in evidence.trace.all(events.DataParallel):
        rank = evidence.trace.who(event.pid).rank
        found[rank] = min(event.first_rank, found.get(rank, event.first_rank))
    return found


def _may_share_a_model(evidence: Evidence) -> bool:
    """Return whether the ranks train a model, with nothing to show that each has a copy of it."""
    trace = evidence.trace
    if _groups(evidence) or trace.all(events.WrappedModel):
        return False
    weights = {
        event.pid: event.weights for event in trace.all(events.IterReturned) if event.weights
    }
    if len(weights) > 1 and len(set(weights.values())) == 1:
        return False
    return any(state.built_graph for state in trace.all(events.EpochState))


def _between_ranks(evidence: Evidence, loader: Loader, text: str, fix: str) -> Found:
    meant = loader.replicas is not None and loader.replicas < loader.world_size
    meant = meant or bool(_REPEATING & set(loader.samplers or ()))
    if _may_share_a_model(evidence):
        text += _MAY_SHARE_A_MODEL
        meant = True
    return Found(text, loader.where, problem=evidence.trains(loader) and not meant, fix=fix)


def _in_indices(evidence: Evidence, loader: Loader) -> Iterator[Found]:
    """Yield a finding for the first epoch in which ranks were given the same indices."""
    groups = _groups(evidence)
    if len(evidence.copies(loader)) < 2 or not same_dataset(evidence, loader):
        return
    for ranks, read, stride in reads(evidence, loader):
        if all(rank.ended and not rank.complete and rank.batches < FEW_BATCHES for rank in ranks):
            continue  # The script only looked at a batch or two.
        if not loader.expected_batches and not all_whole(ranks, loader):
            read = _first_round(read, ranks, loader)
        for group in grouped(ranks, lambda rank: groups.get(rank.rank)):
            independent = len({rank.order for rank in group}) == len(group)
            if independent and loader.draws:
                continue  # Sampling with replacement repeats by design.
            in_group = read[read["rank"].isin([rank.rank for rank in group])]
            readers = in_group.groupby("sample_id")["rank"].nunique()
            shared = int((readers > 1).sum())
            # Different epochs of a correct split overlap too, but two ranks' only in a part.
            least = 0.01 if evidence.in_step(loader) else 0.9
            if shared >= max(loader.world_size, least * len(readers)):
                text = (
                    f"{'About ' if stride > 1 else ''}{shared * stride:,} of the "
                    f"{len(readers) * stride:,} samples read in epoch {ranks[0].epoch} went to more "
                    "than one rank."
                )
                fix = fixes.split_indices(loader, evidence.trains(loader))
                if len(set(groups.values())) > 1:
                    fix += " Count ranks within the data-parallel group, not in the whole job."
                yield replace(_between_ranks(evidence, loader, text, fix), weight=shared * stride)
                return


def _first_round(read: pd.DataFrame, ranks: list[Epoch], loader: Loader) -> pd.DataFrame:
    """Return the samples that each rank read before it had been through its share once.

    A sampler that never ends goes on to its next epoch, where the ranks rightly swap samples.
    """
    stride = int(read["stride"].max())
    length = loader.split_length or read["sample_id"].nunique() * stride
    share = length // loader.world_size
    batch = max(round(rank.samples / max(rank.batches, 1)) for rank in ranks) or 1
    count = share // batch * batch if stride == 1 else share // stride // 2
    return read.groupby("rank").head(count) if share else read


def _fed_readers(evidence: Evidence, loader: Loader) -> list[Reader]:
    """Return the readers whose rank got batches in that epoch.

    Accelerate reads a stream on rank 0 and deals it out. What the others prefetch is never used.
    """
    fed = {(epoch.rank, epoch.epoch) for epoch in evidence.of(loader, Epoch) if epoch.batches}
    return [reader for reader in evidence.of(loader, Reader) if (reader.rank, reader.epoch) in fed]


def _is_varied(reader: Reader) -> bool:
    """Return whether a reader's samples differ from each other. If not, a match proves nothing."""
    return len({*reader.fingerprints} - {None}) >= max(4, 0.98 * len(reader.fingerprints))


def _matches(first: Reader, other: Reader) -> tuple[int, int]:
    """Return how many of two readers' first samples are the same, and how many were compared."""
    shared = len(set(first.fingerprints) & set(other.fingerprints))
    return shared, min(len(first.fingerprints), len(other.fingerprints))


def _same_keys(first: Reader, other: Reader) -> int:
    """Return with how many equal keys and labels two readers begin, or 0 if they differ.

    Augmentation leaves those alone. Classes repeat by themselves, so each sample's must be its own.
    """
    seen = min(len(first.labels), len(other.labels))
    shared = set(first.labels[:seen]) & set(other.labels[:seen]) - {None}
    return seen if len(shared) == seen >= MIN_LABELS else 0


def _ignores_workers(evidence: Evidence, loader: Loader) -> bool:
    """Return whether a stream was seen to give its first batch without asking which worker it is in."""
    trace = evidence.trace
    firsts = (e for e in trace.all(events.FirstSamples) if trace.who(e.pid).loader == loader.loader)
    return {first.knows_its_worker for first in firsts} - {None} == {False}


def _in_streams(evidence: Evidence, loader: Loader) -> Iterator[Found]:
    """Yield a finding if two workers or ranks begin a stream with the same samples."""
    groups = _groups(evidence)
    for readers in grouped(_fed_readers(evidence, loader), lambda reader: reader.epoch)[:2]:
        workers = []
        ranks = []
        in_part = []
        may_be_augmented = draws_random(loader, readers) and _ignores_workers(evidence, loader)
        for first, other in itertools.combinations(list(filter(_is_varied, readers))[:64], 2):
            shared, seen = _matches(first, other)
            if may_be_augmented and first.rank == other.rank and (same := _same_keys(first, other)):
                shared = seen = same
            evidence_text = f"replay the same stream: {shared} of their first {seen} samples match."
            if shared > seen / 2 and first.rank == other.rank:
                workers.append(f"Workers {first.worker} and {other.worker} {evidence_text}")
            elif shared > seen / 2 and groups.get(first.rank) == groups.get(other.rank):
                ranks.append(f"Ranks {first.rank} and {other.rank} {evidence_text}")
            elif shared >= max(12, seen / 10) and groups.get(first.rank) == groups.get(other.rank):
                in_part.append((first, other))
        if workers:
            by_rank = bool(ranks) and not _may_share_a_model(evidence)
            yield Found(workers[0], loader.where, fix=stream_fixes.split(loader, True, by_rank))
            return
        if ranks:
            yield _between_ranks(
                evidence, loader, ranks[0], stream_fixes.split(loader, False, True)
            )
            return
        if in_part and not loader.draws:
            yield _overlap_in_part(evidence, loader, *in_part[0])
            return


def _overlap_in_part(evidence: Evidence, loader: Loader, first: Reader, other: Reader) -> Found:
    """Return the finding for two readers that share some samples, though neither repeats any itself."""
    shared, seen = _matches(first, other)
    names = [
        f"rank {reader.rank}"
        if reader.worker is None
        else f"worker {reader.worker} of rank {reader.rank}"
        for reader in (first, other)
    ]
    text = (
        f"{names[0].capitalize()} and {names[1]} share {shared} of their first {seen} samples. That "
        "happens when each reader shuffles the shards in its own way before it takes its share, and "
        "then other shards are not read at all."
    )
    return _between_ranks(evidence, loader, text, stream_fixes.shuffle_alike(loader))
