"""Runs a version of a mystery job, and works out what it did from the batches that its ranks got."""

import functools
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from labkit.course.checks import scripts
from labkit.course.checks.verdict import NotYet, evidence_of
from labkit.course.mystery.case import Case
from labkit.diagnose.findings import Evidence
from labkit.lab.results import Results

NOT_THE_SAMPLES = (
    "The batches no longer hold this job's samples. Keep the data, and what each sample is."
)


@dataclass
class Trial:
    run: Results
    reads: list[int]
    """In each epoch, over both ranks."""
    distinct: list[int]
    orders: int
    repeated_noise: float
    """The share of samples whose noise another sample had too."""
    largest_noise: list[float]
    trains: bool
    """Whether the weights are those that these batches give."""
    keeps_the_waits: bool
    uploads_in_the_loop: bool
    sync_shares: list[float]
    """By rank."""
    workers_started: int
    later_start_s: float
    read_cpu_ms: float
    """For one sample."""
    memory_mib: float
    seconds: float
    """From the first batch to the last step."""


_done: dict[tuple[Case, Path, bytes], Trial] = {}


def run(case: Case, file: Path, title: str) -> Trial:
    """Run a version of this job, with a title above its output. The same text is run only once."""
    if not file.is_file():
        raise NotYet(f"{file} does not exist. Run the lesson's first cell, which writes it.")
    key = case, file, file.read_bytes()
    if key not in _done:
        print(f"Running {title}:", flush=True)
        _done[key] = _run(case, file)
    return _done[key]


def _run(case: Case, file: Path) -> Trial:
    watched = scripts.watch(file, "mystery")
    if hang := watched.problem("hang"):
        raise NotYet(f"The job hangs. {hang.message}")
    if len(watched.ranks) != 2 or len(watched.passes) != case.epochs:
        raise NotYet(
            f"Keep the two ranks, and the loop over a DataLoader for {case.epochs} epochs."
        )
    epochs = [_identify(case, batches) for batches in watched.passes]
    noise = np.concatenate([noise / max(noise.max(), 1e-9) for _, noise in epochs])
    watched.run.runs[0].meta["command"] = f"python {file.name}"  # Not the program that tapped it.
    results = Results(watched.run.runs)
    evidence = evidence_of(results)
    effort = evidence.effort(evidence.loaders[0])
    spans = [
        (e.state.first_batch, e.state.t)
        for e in evidence.trace.epochs
        if e.state and e.state.first_batch
    ]
    return Trial(
        run=results,
        reads=[len(ids) for ids, _ in epochs],
        distinct=[len(set(ids)) for ids, _ in epochs],
        orders=len({tuple(ids) for ids, _ in epochs}),
        repeated_noise=_repeated_share(noise),
        largest_noise=[round(float(noise.max()), 2) for _, noise in epochs],
        trains=_trains(case, watched),
        keeps_the_waits=_keeps_the_waits(case, watched),
        uploads_in_the_loop=watched.slept_s["upload", "main thread"] > 0,
        sync_shares=_sync_shares(evidence),
        workers_started=len(results.workers),
        later_start_s=results.value("later_first_batch_s"),
        read_cpu_ms=1000 * effort.cpu_s / effort.batches / case.batch_size if effort else 0,
        memory_mib=results.value(results.nearest_figure("total_pss_mib")),
        seconds=max(end for _, end in spans) - min(first for first, _ in spans),
    )


def _sync_shares(evidence: Evidence) -> list[float]:
    timed = evidence.syncing
    if timed is None:
        return []
    pids = sorted(timed.meetings[0].calls, key=lambda pid: evidence.trace.who(pid).rank or 0)
    return [timed.share(pid) for pid in pids]


@functools.cache
def _clean_samples(case: Case) -> tuple[np.ndarray, np.ndarray]:
    """Return every sample's inputs without their noise, and its target."""
    signals = np.random.default_rng(case.seed).random((case.samples, case.length), np.float32)
    points = signals[:, :: case.length // case.features]
    return points - signals.mean(), points.mean(axis=1)


def _identify(case: Case, batches: list[Any]) -> tuple[list[int], np.ndarray]:
    """Return which sample each row of an epoch's batches is, and the noise that it got."""
    clean, targets = _clean_samples(case)
    try:
        inputs = np.concatenate([inputs for inputs, _ in batches]).reshape(-1, case.features)
        given = np.concatenate([targets for _, targets in batches]).reshape(len(inputs))
    except ValueError:
        raise NotYet(NOT_THE_SAMPLES) from None
    ids = [int(np.abs(clean - row).max(axis=1).argmin()) for row in inputs]
    noise = inputs - clean[ids]
    if np.abs(noise).max() > 0.05 or not np.allclose(given, targets[ids], atol=1e-4):
        raise NotYet(NOT_THE_SAMPLES)
    return ids, noise


def _repeated_share(noise: np.ndarray) -> float:
    """Return the share of rows that are like another. Their scale is left out, as it is the epoch's."""
    ranks_within_a_row = np.argsort(noise, axis=1)
    flat = np.ptp(noise, axis=1) < 0.05  # Without noise, rounding errors would look like some.
    distinct = len(np.unique(ranks_within_a_row[~flat], axis=0))
    return 1 - distinct / len(noise)


def _trains(case: Case, watched: scripts.Watched) -> bool:
    """Return whether each rank ends with the weights that DDP and SGD give on the ranks' batches."""
    if len(watched.weights) != 2 or len(set(map(len, watched.ranks))) != 1:
        return False
    weights = np.array(watched.first_weights)
    if weights.shape != (case.features + 1,):
        return False
    for batches in zip(*watched.ranks, strict=True):
        gradients = []
        for inputs, targets in batches:
            with_bias = np.column_stack([inputs, np.ones(len(inputs))])
            errors = with_bias @ weights - np.ravel(targets)
            gradients.append(2 * errors @ with_bias / len(errors))
        weights = weights - case.learning_rate * np.mean(gradients, axis=0)
    return all(np.allclose(weights, theirs, atol=1e-4) for theirs in watched.weights)


def _keeps_the_waits(case: Case, watched: scripts.Watched) -> bool:
    """Return whether the stand-ins for the disk, the GPU and the network were all waited for."""
    steps = case.epochs * case.samples // case.batch_size
    calls = {
        "wait_for_storage": case.epochs * case.samples,
        "wait_for_gpu": steps,
        "upload": steps // 2,
    }
    for name, count in calls.items():
        slept_s = watched.slept_s[name, "main thread"]
        if name != "wait_for_gpu":  # A step must wait for its GPU.
            slept_s += watched.slept_s[name, "another thread"]
        if slept_s < 0.999 * count * case.waits_s[name]:
            return False
    return True
