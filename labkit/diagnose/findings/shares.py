"""Each rank's share of a loader's samples, as the findings about splitting data need it."""

from collections.abc import Iterator

import pandas as pd

from labkit.diagnose.findings.evidence import Evidence, grouped
from labkit.measure.tables.rows import Epoch, Loader, Reader

LESSON = "04_splitting_data"


def same_dataset(evidence: Evidence, loader: Loader) -> bool:
    """Return whether an index means the same sample on every rank. A dataset cut by hand does not."""
    copies = evidence.copies(loader)
    if loader.own_ids:
        return True
    if len({copy.length for copy in copies}) > 1:
        return False
    readers = [reader for reader in evidence.of(loader, Reader) if reader.first_indices]
    for same in grouped(readers, lambda reader: (reader.epoch, reader.first_indices)):
        alike = len({tuple(reader.fingerprints) for reader in same}) == 1
        varied = len(set(same[0].fingerprints)) > 1
        if len({reader.rank for reader in same}) > 1 and alike and varied:
            return True
    # A dataset that asks for its rank may cut itself, unless a sampler does that.
    cuts_itself = loader.reads_rank and not loader.replicas
    return len({copy.digest for copy in copies}) == 1 and not cuts_itself


def reads(evidence: Evidence, loader: Loader) -> Iterator[tuple[list[Epoch], pd.DataFrame, int]]:
    """Yield, for each epoch, each rank's counts, the ids that all of them kept, and their stride."""
    samples = evidence.samples
    for number, read in samples[samples["loader"] == loader.loader].groupby("epoch"):
        stride = int(read["stride"].max())
        ranks = [epoch for epoch in evidence.of(loader, Epoch) if epoch.epoch == number]
        yield ranks, read[read["sample_id"] % stride == 0], stride


def all_whole(ranks: list[Epoch], loader: Loader) -> bool:
    return len(ranks) == loader.world_size and all(rank.complete for rank in ranks)


def draws_random(stream: Loader, readers: list[Reader]) -> bool:
    """Return whether a stream's code speaks of random numbers, or its readers were seen to draw any."""
    return stream.may_be_random or any(reader.generators for reader in readers)
