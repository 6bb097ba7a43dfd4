"""Findings about which rank and worker read which sample."""

import itertools
from collections.abc import Iterator

import pandas as pd

from labkit.analysis.findings import needs
from labkit.analysis.findings.check import Found, finding
from labkit.analysis.findings.evidence import FEW_BATCHES, Evidence, grouped
from labkit.analysis.tables.rows import (
    Epoch,
    Loader,
    Reader,
)

LESSON = "04_splitting_data"
# "Repeated augmentation" in timm and torchvision gives one sample to several ranks.
_REPEATING = {"RepeatAugSampler", "RASampler"}


def _same_dataset(evidence: Evidence, copies: list[Loader]) -> bool:
    """Whether an index means the same sample on every rank. A dataset cut by hand does not."""
    if copies[0].own_ids:
        return True
    if len({copy.length for copy in copies}) > 1:
        return False
    readers = [reader for reader in evidence.of(copies[0], Reader) if reader.first_indices]
    for same in grouped(readers, lambda reader: (reader.epoch, reader.first_indices)):
        alike = len({tuple(reader.fingerprints) for reader in same}) == 1
        varied = len(set(same[0].fingerprints)) > 1
        if len({reader.rank for reader in same}) > 1 and alike and varied:
            return True
    return len({copy.digest for copy in copies}) == 1 and not copies[0].reads_rank


def _reads(evidence: Evidence, loader: Loader) -> Iterator[tuple[list[Epoch], pd.DataFrame, int]]:
    """Per epoch: each rank's counts, the ids that all of them kept, and the stride of those."""
    samples = evidence.samples
    for number, read in samples[samples["loader"] == loader.loader].groupby("epoch"):
        stride = int(read["stride"].max())
        ranks = [epoch for epoch in evidence.of(loader, Epoch) if epoch.epoch == number]
        yield ranks, read[read["sample_id"] % stride == 0], stride


def _whole(ranks: list[Epoch], loader: Loader) -> bool:
    return len(ranks) == loader.world_size and all(rank.complete for rank in ranks)


@finding(
    "duplicate-samples",
    lesson=LESSON,
    needs=[needs.several_readers, needs.all_reading, needs.ranks_in_step],
    fix="Give the loader sampler=DistributedSampler(dataset), in place of any shuffle=True. "
    "DDP does not split the data.",
)
def duplicate_samples(evidence: Evidence) -> Iterator[Found]:
    for copies in evidence.loaders():
        if copies[0].role == "rank":
            yield from (_in_streams if copies[0].stream else _in_indices)(evidence, copies)


def _ranks_should_differ(evidence: Evidence, loader: Loader) -> bool:
    """Ranks that share a model between them are given the same samples on purpose."""
    meant = loader.replicas is not None and loader.replicas < loader.world_size
    meant = meant or bool(_REPEATING & set(loader.samplers or ()))
    return evidence.trains(loader) and not meant


def _in_indices(evidence: Evidence, copies: list[Loader]) -> Iterator[Found]:
    loader = copies[0]
    if len(copies) < 2 or not _same_dataset(evidence, copies):
        return
    for ranks, read, stride in _reads(evidence, loader):
        if all(rank.ended and not rank.complete and rank.batches < FEW_BATCHES for rank in ranks):
            continue  # The script only looked at a batch or two.
        independent = len({rank.order for rank in ranks}) == len(ranks)
        if independent and loader.draws:
            continue  # Sampling with replacement repeats by design.
        if not loader.expected_batches and not _whole(ranks, loader):
            read = _first_round(read, ranks, loader)
        readers = read.groupby("sample_id")["rank"].nunique()
        shared = int((readers > 1).sum())
        # Different epochs of a correct split overlap too, but two ranks' never in more than a part.
        least = 0.01 if evidence.in_step(loader) else 0.9
        if shared >= max(loader.world_size, least * len(readers)):
            about = "About " if stride > 1 else ""
            fix = "Give every rank's DistributedSampler the same seed and epoch, and its own rank."
            yield Found(
                f"{about}{shared * stride:,} of the {len(readers) * stride:,} samples read in "
                f"epoch {ranks[0].epoch} went to more than one rank.",
                loader.where,
                problem=_ranks_should_differ(evidence, loader),
                fix=fix if loader.replicas else None,
                weight=shared * stride,
            )
            return


def _first_round(read: pd.DataFrame, ranks: list[Epoch], loader: Loader) -> pd.DataFrame:
    """A sampler that never ends goes on to its next epoch, where the ranks rightly swap samples."""
    share = (loader.split_length or loader.length or 0) // loader.world_size
    batch = max(round(rank.samples / max(rank.batches, 1)) for rank in ranks) or 1
    stride = int(read["stride"].max())
    count = share // batch * batch if stride == 1 else share // stride // 2
    return read.groupby("rank").head(count) if share else read


def _in_streams(evidence: Evidence, copies: list[Loader]) -> Iterator[Found]:
    """Compares fingerprints of the first samples. Samples that repeat anyway prove nothing."""
    loader = copies[0]
    # Accelerate reads a stream on rank 0 and deals it out. What the others prefetch is never used.
    fed = {(epoch.rank, epoch.epoch) for epoch in evidence.of(loader, Epoch) if epoch.batches}
    used = [reader for reader in evidence.of(loader, Reader) if (reader.rank, reader.epoch) in fed]
    for readers in grouped(used, lambda reader: reader.epoch)[:2]:
        varied = [
            r
            for r in readers
            if len({*r.fingerprints} - {None}) >= max(4, 0.98 * len(r.fingerprints))
        ]
        pairs = sorted(itertools.combinations(varied[:64], 2), key=lambda p: p[0].rank != p[1].rank)
        for one, other in pairs:
            shared = len(set(one.fingerprints) & set(other.fingerprints))
            seen = min(len(one.fingerprints), len(other.fingerprints))
            if shared > seen / 2:
                who = f"Ranks {one.rank} and {other.rank}"
                if one.rank == other.rank:
                    who = f"Workers {one.worker} and {other.worker}"
                yield Found(
                    f"{who} replay the same stream: {shared} of their first {seen} samples match.",
                    loader.where,
                    problem=one.rank == other.rank or _ranks_should_differ(evidence, loader),
                    fix="In __iter__, let each reader keep its own share: by worker with "
                    "torch.utils.data.get_worker_info(), and by rank with dist.get_rank().",
                )
                return


@finding(
    "missing-samples",
    lesson=LESSON,
    needs=[needs.all_of_several_ranks, needs.indices, needs.a_whole_epoch, needs.ranks_in_step],
    fix="Split once, and alike on every rank. A DistributedSampler already gives each "
    "rank its share, so remove any slice or wrapper that splits again.",
)
def missing_samples(evidence: Evidence) -> Iterator[Found]:
    for copies in evidence.loaders():
        loader = copies[0]
        if not loader.replicas or loader.chooses or loader.split_length != loader.length:
            continue  # Only a DistributedSampler over the whole dataset promises to cover it.
        if loader.world_size == 1 or loader.role != "rank" or loader.length is None:
            continue
        if not evidence.in_step(loader):
            continue
        subsets = [copy.subset_of for copy in copies if copy.subset_of]
        together = sum(copy.length or 0 for copy in copies)
        cut_by_hand = len({subset["indices"] for subset in subsets}) == loader.world_size and (
            together <= (subsets[0]["length"] or 0)
        )
        expected = together if cut_by_hand else loader.length
        for ranks, read, stride in _reads(evidence, loader):
            count = sum(rank.samples for rank in ranks)
            if stride == 1 and not cut_by_hand:
                count = read["sample_id"].nunique()
            batch = max(rank.samples / max(rank.batches, 1) for rank in ranks)
            dropped = loader.world_size * (batch + 1) if loader.drops_last else 0
            if _whole(ranks, loader) and expected - count > max(dropped, expected / 50):
                yield Found(
                    f"The ranks together read {count:,} of {expected:,} samples in epoch "
                    f"{ranks[0].epoch}; {expected - count:,} were read by none.",
                    loader.where,
                    weight=expected - count,
                )
                break


@finding(
    "same-order-every-epoch",
    lesson=LESSON,
    needs=[needs.indices, needs.two_whole_epochs],
    fix="Seed the random generator once, not before each epoch.",
)
def same_order(evidence: Evidence) -> Iterator[Found]:
    for loader, *_ in evidence.loaders():
        own = [e for e in evidence.of(loader, Epoch) if e.pid == loader.pid and e.complete]
        epochs = [epoch for epoch in own if epoch.training and epoch.samples >= 12 and epoch.order]
        if loader.shuffles and len(epochs) > 1 and len({epoch.order for epoch in epochs}) == 1:
            yield Found(
                f"The sampler is meant to shuffle, but all {len(epochs)} epochs had the same order.",
                loader.where,
                fix="Call sampler.set_epoch(epoch) before each epoch." if loader.replicas else None,
            )


@finding(
    "uneven-batches",
    lesson=LESSON,
    needs=[needs.all_of_several_ranks, needs.all_reading],
    fix="Give every rank equally many batches, as DistributedSampler does. `with model.join():` "
    "around the loop also ends the hang, but with momentum or Adam the ranks' weights then drift "
    "apart.",
)
def uneven_batches(evidence: Evidence) -> Iterator[Found]:
    for loader, *_ in evidence.loaders():
        if loader.world_size == 1 or loader.joins:
            continue
        epochs = (epoch for epoch in evidence.of(loader, Epoch) if epoch.role == "rank")
        for ranks in grouped(epochs, lambda epoch: epoch.epoch):
            finished = [rank for rank in ranks if rank.complete]
            most = max(ranks, key=lambda rank: rank.batches)
            fewest = min(finished, key=lambda rank: rank.batches, default=most)
            if most.batches == fewest.batches or not most.training:
                continue
            stuck = evidence.summary.status != "ok" and not most.complete
            yield Found(
                f"In epoch {most.epoch}, rank {fewest.rank} ran out after {fewest.batches} batches "
                f"while rank {most.rank} reached batch {most.batches}. Under DDP, the all-reduce "
                "of the extra step has no partner.",
                loader.where,
                problem=stuck or bool(loader.ddp and most.complete),
                weight=most.batches - fewest.batches,
            )
            break


@finding(
    "padded-samples",
    lesson=LESSON,
    needs=[needs.all_of_several_ranks, needs.indices, needs.a_whole_epoch],
    fix="For validation, use sampler=range(rank, len(dataset), world_size), and "
    "all-reduce the sum and the count.",
)
def padded_samples(evidence: Evidence) -> Iterator[Found]:
    for loader, *_ in evidence.loaders():
        for ranks in grouped(evidence.of(loader, Epoch), lambda epoch: epoch.epoch)[:1]:
            extra = sum(rank.samples for rank in ranks) - (loader.length or 0)
            if loader.replicas and _whole(ranks, loader) and 0 < extra < loader.world_size:
                yield Found(
                    f"DistributedSampler repeats {extra} of {loader.length:,} samples so that "
                    "every rank gets equally many. A validation score counts them twice.",
                    loader.where,
                    problem=False,
                )
