"""Checks for a first DDP script, and for a sampler that splits data among ranks."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from labkit.course.checks import scripts
from labkit.course.checks.verdict import Criterion, call, evidence_of, exactly
from labkit.probe import events

SAMPLES = 64
EPOCHS = 3


def _first_weights(weights: list[float]) -> str:
    return ", ".join(f"{weight:.4f}" for weight in weights[:3]) + ", ..."


def two_ranks(answer: Any) -> Iterator[Criterion]:
    watched = scripts.watch(answer, "two-ranks", ranks=2)
    if hang := watched.problem("hang"):
        yield exactly("hang", "found", "none", hang.message)
        return
    run = watched.run
    joined = len(evidence_of(run).trace.all(events.JoinedGroup))
    advice = "The two processes do not know of each other yet. Call `dist.init_process_group`."
    yield exactly("Ranks in the process group", joined, 2, advice)
    read = run.samples.query("epoch == 0")["sample_id"]
    advice = "Each rank must read its own half. Give the loader a `DistributedSampler`."
    yours = f"{len(read)}, of which {read.nunique()} differ"
    yield exactly("Samples in an epoch", yours, f"{SAMPLES}, of which {SAMPLES} differ", advice)
    yield exactly("Epochs", run.epochs["epoch"].nunique(), EPOCHS, "Keep the training loop.")
    yield exactly("Ranks that trained", len(watched.weights), 2, "Keep the training loop.")
    if len(watched.weights) == 2:
        first, second = watched.weights
        advice = (
            "The ranks train two different models. Wrap the model in `DistributedDataParallel`."
        )
        what = "Rank 1's weights at the end, beside rank 0's"
        yield Criterion(
            what, _first_weights(second), _first_weights(first), first == second, advice
        )
    orders = run.samples.query("rank == 0").groupby("epoch")["sample_id"].agg(tuple).nunique()
    advice = "Every epoch has the same order. Tell the sampler the epoch, with `set_epoch`."
    yield exactly("Different orders", orders, EPOCHS, advice)


def average_by_hand(answer: Any) -> Iterator[Criterion]:
    ranks = scripts.try_out("averaging", answer, ranks=3)
    moments = {
        "at the start": "The ranks begin with different weights. Broadcast each parameter from rank 0.",
        "after 5 steps": "An all-reduce gives the sum. Divide each gradient by the number of ranks.",
    }
    for position, (moment, advice) in enumerate(moments.items()):
        pairs = [weights[position] for weights in ranks]
        same = all(np.allclose(yours, ddps, atol=1e-5) for yours, ddps in pairs)
        yours, ddps = map(_first_weights, pairs[-1])
        yield Criterion(f"Rank 2's weights {moment}, beside DDP's", yours, ddps, same, advice)


def job_throughput(answer: Any) -> Iterator[Criterion]:
    ranks = scripts.try_out("throughput", answer, ranks=2)
    advice = "Divide the samples of all ranks together by the time of the slowest."
    for calls in zip(*ranks, strict=True):
        samples, seconds, answers = zip(*calls, strict=True)
        right = sum(samples) / max(seconds)
        what = f"On each rank, for {samples} samples in {seconds} seconds"
        yours = ", ".join(f"{value:.1f}" for value in answers)
        yield Criterion(
            what, yours, f"{right:.1f}, {right:.1f}", np.allclose(answers, right), advice
        )


def own_sampler(answer: Any) -> Iterator[Criterion]:
    shown = [(8, 0, 2, 0), (8, 1, 2, 0), (8, 1, 2, 1), (7, 2, 3, 0)]
    yield from (_share(answer, *case) for case in shown)
    cases = itertools.product((4, 11, 40), (1, 3, 4), (0, 5))
    others = (
        _share(answer, n, rank, ranks, epoch) for n, ranks, epoch in cases for rank in range(ranks)
    )
    yield from itertools.islice((criterion for criterion in others if not criterion.met), 1)


def _share(answer: Any, length: int, rank: int, ranks: int, epoch: int) -> Criterion:
    """Return the criterion that a rank's indices are those that torch gives it."""
    from torch.utils.data import DistributedSampler

    sampler: Any = DistributedSampler(range(length), ranks, rank)  # type: ignore[arg-type]
    sampler.set_epoch(epoch)
    yours = call(lambda: [int(index) for index in answer(length, rank, ranks, epoch)])
    advice = "Seed the shuffle with the epoch alone, and then deal the indices out in turn."
    if length % ranks:
        advice = "Before you deal, repeat the first indices until every rank can get equally many."
    what = f"Rank {rank} of {ranks}, {length} samples, epoch {epoch}"
    return exactly(what, yours, list(sampler), advice)
