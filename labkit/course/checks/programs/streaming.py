"""Reads a learner's `Stream` through real loaders."""

import itertools
from typing import Any

from torch.utils.data import DataLoader

SHARDS = 12


def read(stream: Any, workers: int, batches: int | None = None, notes: bool = False) -> list[int]:
    """Return the samples of an epoch, or of its first batches. With `notes`, tell the stream of each."""
    samples = []
    for batch in itertools.islice(DataLoader(stream, 4, num_workers=workers), batches):
        if notes:
            stream.trained_on(batch)
        samples += (batch["sample"] if notes else batch).tolist()
    return samples


def epochs(make: Any) -> list[dict[str, Any]]:
    """Return what each rank reads in each epoch, for two sizes of job."""
    shards = [range(10 * number, 10 * number + 10) for number in range(SHARDS)]
    found = []
    for ranks, workers, numbers in ((2, 2, (0, 1)), (3, 1, (0,))):
        for epoch in numbers:
            streams = [make(list(shards), rank, ranks) for rank in range(ranks)]
            for stream in streams:
                stream.set_epoch(epoch)
            samples = [read(stream, workers) for stream in streams]
            found.append({"ranks": ranks, "workers": workers, "epoch": epoch, "samples": samples})
    return found


def restarts(make: Any) -> dict[str, list[int]]:
    """Return an epoch that is stopped twice, and the next. Only `done` is kept over a stop."""
    shards = [range(100 * number, 100 * number + 7 + number) for number in range(4)]
    samples = []
    done: dict[int, int] = {}
    for batches in (3, 2, None):
        stream = make(shards)
        stream.done.update(done)
        samples += read(stream, 2, batches, notes=True)
        done = dict(stream.done)
    stream.set_epoch(1)
    whole = [sample for shard in shards for sample in shard]
    return {"whole": whole, "stopped": samples, "next": read(stream, 2, notes=True)}


def main(learners: Any, exercise: str) -> Any:
    return epochs(learners.Stream) if exercise == "deal" else restarts(learners.Stream)
