"""Samples that no rank reads, and the order and number of each rank's batches."""

from collections import defaultdict
from collections.abc import Iterator

from labkit.diagnose.findings import (
    Evidence,
    Found,
    finding,
    fixes,
    grouped,
    leaks,
    needs,
    stream_fixes,
    streams,
)
from labkit.diagnose.findings.shares import LESSON, all_whole, draws_random, reads, same_dataset
from labkit.measure.tables.rows import Epoch, Loader, Reader
from labkit.probe import events


def _promises_all(loader: Loader) -> bool:
    """Return whether a loader must cover its dataset, as a DistributedSampler over all of it must."""
    return bool(loader.replicas) and not loader.chooses and loader.split_length == loader.length


def _known_coverage(evidence: Evidence) -> str | None:
    """Return why samples could be missing unnoticed: a loader that does not promise all read fewer."""
    for loader in evidence.judged():
        if not _promises_all(loader) and not _reads_all(evidence, loader):
            return "without a DistributedSampler, it is not known which samples should be read"
    return None


def _reads_all(evidence: Evidence, loader: Loader) -> bool:
    """Return whether the ranks together read nearly all samples in some epoch."""
    for ranks, read, stride in reads(evidence, loader):
        if same_dataset(evidence, loader):
            count = read["sample_id"].nunique() * stride
            whole = loader.length
        else:
            count = sum(rank.samples for rank in ranks)
            whole = loader.subset_of["length"] if loader.subset_of else None
        if whole and count >= 0.98 * whole:
            return True
    return False


@finding(
    "missing-samples",
    lesson=LESSON,
    needs=[
        needs.all_of_several_ranks,
        needs.indices,
        needs.a_whole_epoch,
        needs.ranks_in_step,
        _known_coverage,
    ],
    fix="Split once, and alike on every rank. A DistributedSampler already gives each "
    "rank its share, so remove any slice or wrapper that splits again.",
)
def missing_samples(evidence: Evidence) -> Iterator[Found]:
    """Find loaders whose ranks together leave part of the dataset unread."""
    for loader in evidence.loaders:
        copies = evidence.copies(loader)
        if loader.stream and loader.framework == "accelerate":
            yield from [*_sharded_twice(evidence)] or [
                *_dealt_out_by_one_rank(evidence, loader),
                *_differs_before_the_split(evidence, loader),
            ]
        if not _promises_all(loader):
            continue
        if loader.world_size == 1 or loader.role != "rank" or loader.length is None:
            continue
        if not evidence.in_step(loader):
            continue
        subsets = [copy.subset_of for copy in copies if copy.subset_of]
        together = sum(copy.length or 0 for copy in copies)
        cut_by_hand = len({subset["indices"] for subset in subsets}) == loader.world_size and (
            together <= (subsets[0]["length"] or 0)
        )
        cut_by_hand = cut_by_hand and not leaks.overlap_between_ranks(evidence, loader)
        expected = together if cut_by_hand else loader.length
        for ranks, read, stride in reads(evidence, loader):
            count = sum(rank.samples for rank in ranks)
            if stride == 1 and not cut_by_hand:
                count = read["sample_id"].nunique()
            batch = max(rank.samples / max(rank.batches, 1) for rank in ranks)
            dropped = loader.world_size * (batch + 1) if loader.drops_last else 0
            if all_whole(ranks, loader) and expected - count > max(dropped, expected / 50):
                yield Found(
                    f"The ranks together read {count:,} of {expected:,} samples in epoch "
                    f"{ranks[0].epoch}; {expected - count:,} were read by none.",
                    loader.where,
                    weight=expected - count,
                )
                break


def _sharded_twice(evidence: Evidence) -> Iterator[Found]:
    """Find a Hugging Face stream that every rank shards by hand, before Accelerate splits it again."""
    streams_read = [loader for loader in evidence.loaders if loader.stream]
    if any(loader.framework != "accelerate" for loader in streams_read):
        return  # The stream that was sharded may be one that Accelerate never gets.
    ranks = streams_read[0].world_size
    for same in grouped(evidence.trace.all(events.ShardedByRank), lambda event: event.where):
        if len({event.pid for event in same}) == ranks:
            yield Found(
                f"Each rank takes its share of the stream here, and then Accelerate's prepare splits "
                f"that share again. Only 1 sample in {ranks} is ever trained on.",
                same[0].where,
                fix=stream_fixes.NOT_BY_RANK,
            )


def _differs_before_the_split(evidence: Evidence, loader: Loader) -> Iterator[Found]:
    """Find a stream of which Accelerate keeps a part on each rank, though each rank has its own."""
    if draws_random(loader, evidence.of(loader, Reader)):
        return
    by_rank: dict[int | None, set[str | None]] = {}
    for event in evidence.trace.all(events.FirstSamples):
        who = evidence.trace.who(event.pid)
        number = who.loader if event.loader is None else event.loader
        if event.unsplit and number == loader.loader and not who.worker:
            by_rank.setdefault(who.rank, set(event.unsplit))
    if len(by_rank) > 1 and not set.intersection(*by_rank.values()):
        yield Found(
            "Each rank's stream has samples of its own, and Accelerate's prepare splits that share "
            f"again. Only 1 sample in {loader.world_size} is ever trained on.",
            loader.where,
            fix=stream_fixes.NOT_BY_RANK,
        )


def _dealt_out_by_one_rank(evidence: Evidence, loader: Loader) -> Iterator[Found]:
    """Find a stream that is split by rank under Accelerate.

    Accelerate reads a stream on rank 0 alone. If that is only its share, the rest is never read.
    """
    copies = evidence.copies(loader)
    readers = evidence.of(loader, Reader)
    fed = {epoch.rank for epoch in evidence.of(loader, Epoch) if epoch.batches}
    if len(copies) < 2 or fed != {0}:
        return
    used = {mark for reader in readers if reader.rank == 0 for mark in reader.fingerprints}
    unused = {mark for reader in readers if reader.rank != 0 for mark in reader.fingerprints}
    knows_its_rank = loader.reads_rank or len({copy.digest for copy in copies}) > 1
    if knows_its_rank and used.isdisjoint(unused):
        proven = bool(unused) and not draws_random(loader, readers)
        yield Found(
            f"Accelerate reads this stream on rank 0 and deals its batches out, but the stream "
            f"{'differs' if proven else 'may differ'} between ranks. The shares of the other ranks "
            "are then never trained on.",
            loader.where,
            problem=proven,
            fix=stream_fixes.NOT_BY_RANK,
        )


def _comparable_orders(evidence: Evidence) -> str | None:
    """Return why a loader could repeat its order unnoticed."""
    judged = evidence.judged()
    for loader in judged:
        if loader.stream and (why := streams.why_order_is_unknown(evidence, loader)):
            return why
    if judged and all(loader.stream for loader in judged):
        return None
    return needs.whole_numbers(evidence) or needs.two_whole_epochs(evidence)


@finding(
    "same-order-every-epoch",
    lesson=LESSON,
    needs=[_comparable_orders],
    fix="Seed the random generator once, not before each epoch.",
)
def same_order(evidence: Evidence) -> Iterator[Found]:
    """Find loaders that are meant to shuffle, and give the same order in every epoch."""
    for loader in evidence.loaders:
        if not loader.shuffles:
            continue
        if loader.stream:
            yield from streams.repeats_its_order(evidence, loader)
            continue
        whole = [e for e in evidence.of(loader, Epoch) if e.pid == loader.pid and e.complete]
        epochs = [
            epoch for epoch in whole if epoch.training and epoch.samples >= 12 and epoch.order
        ]
        # Separate trainings, as in a search, may be seeded alike on purpose.
        by_training = defaultdict(list)
        trainings = evidence.trainings(loader)
        for epoch in epochs:
            by_training[trainings.get(epoch.epoch or 0)].append(epoch.order)
        for orders in by_training.values():
            if len(orders) > 1 and len(set(orders)) == 1:
                fix = "Call sampler.set_epoch(epoch) before each epoch."
                yield Found(
                    f"The sampler is meant to shuffle, but all {len(orders)} epochs had the same order.",
                    loader.where,
                    fix=fix if loader.replicas else None,
                )


@finding(
    "uneven-batches",
    lesson=LESSON,
    needs=[needs.all_of_several_ranks, needs.all_reading],
    fix="Give every rank equally many batches, as DistributedSampler does. Under DDP, `with "
    "model.join():` around the loop also ends the hang, but with momentum or Adam the ranks' weights "
    "then drift apart.",
)
def uneven_batches(evidence: Evidence) -> Iterator[Found]:
    """Find epochs in which one rank ran out of batches before another."""
    for loader in evidence.loaders:
        if loader.world_size == 1 or loader.joins:
            continue
        epochs = (epoch for epoch in evidence.of(loader, Epoch) if epoch.role == "rank")
        for ranks in grouped(epochs, lambda epoch: epoch.epoch):
            finished = [rank for rank in ranks if rank.complete]
            most = max(ranks, key=lambda rank: rank.batches)
            fewest = min(finished, key=lambda rank: rank.batches, default=most)
            if most.batches == fewest.batches or not most.training:
                continue
            stuck = evidence.summary.status not in ("ok", "running") and not most.complete
            ran_out = (
                f"ran out after {fewest.batches} batches" if fewest.batches else "got no batch"
            )
            in_stream = f" of the stream {loader.dataset}" if loader.stream else ""
            yield Found(
                f"In epoch {most.epoch}{in_stream}, rank {fewest.rank} {ran_out} "
                f"while rank {most.rank} reached batch {most.batches}. Under DDP, the all-reduce "
                "of the extra step has no partner.",
                loader.where,
                problem=stuck or bool(loader.ddp and most.complete),
                fix=stream_fixes.equal_steps(loader, not fewest.batches) if loader.stream else None,
                weight=most.batches - fewest.batches,
            )
            break


@finding(
    "padded-samples",
    lesson=LESSON,
    needs=[needs.all_of_several_ranks, needs.indices, needs.a_whole_epoch],
    fix=f"Keep the sampler, so that every rank takes equally many steps. {fixes.COUNT_ONCE}",
)
def padded_samples(evidence: Evidence) -> Iterator[Found]:
    """Note that a DistributedSampler repeats a few samples to make the shares equal."""
    for loader in evidence.loaders:
        for ranks in grouped(evidence.of(loader, Epoch), lambda epoch: epoch.epoch)[:1]:
            extra = sum(rank.samples for rank in ranks) - (loader.length or 0)
            if loader.replicas and all_whole(ranks, loader) and 0 < extra < loader.world_size:
                yield Found(
                    f"DistributedSampler repeats {extra} of {loader.length:,} samples so that "
                    "every rank gets equally many. A validation score counts them twice.",
                    loader.where,
                    problem=False,
                )
