"""Accuracy, speed and footprint beside the plain script, and lesson 1's question at full size.

python benchmarks/experiments.py [accuracy] [speed] [sweep] [footprint] [question] [growth]
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

from targets import at_most, row, timed, within

import labkit

PLAIN = [sys.executable, str(Path(__file__).with_name("plain_ddp.py"))]
LABKIT = [sys.executable, "-m", "labkit"]
METHODS = ("fork", "spawn", "forkserver")


def plain(method, workers=2, prefix=()):
    command = [*prefix, *PLAIN, f"--start-method={method}", f"--workers={workers}"]
    return json.loads(subprocess.run(command, check=True, capture_output=True).stdout)


def accuracy():
    for method in METHODS:
        theirs, ours = [], labkit.Results()
        for _ in range(3):
            theirs.append(plain(method))
            ours += labkit.sweep(start_method=method, launcher=["spawn", "warm"], progress=False)
        for launcher in ("spawn", "warm"):
            for name, column, tolerance in (
                ("Worker USS", "worker_uss_mib", ("MiB", 0.05, 10)),
                ("First batch", "first_batch_s", ("s", 0.25, 0.1)),
            ):
                figures = (
                    ours.where(launcher=launcher).value(column),
                    median(t[column] for t in theirs),
                )
                within(f"{name}, {method} workers, {launcher} launcher", *figures, *tolerance)


def speed():
    experiment = labkit.Experiment(launcher="warm", start_method="fork")
    labkit.run(experiment)
    pairs = [(timed(labkit.run, experiment)[0], timed(plain, "fork")[0]) for _ in range(5)]
    at_most("A warm fork experiment", *map(median, zip(*pairs, strict=True)), "s", 0.15)


def sweep():
    with tempfile.TemporaryDirectory() as out:
        ours, _ = timed(
            subprocess.run, [*LABKIT, "sweep", "--out", out], check=True, capture_output=True
        )
    distinct = [("fork", 0), *((method, workers) for workers in (1, 2, 4) for method in METHODS)]
    theirs = sum(timed(plain, *setting)[0] for setting in distinct)
    at_most("The standard sweep, over its ten distinct settings", ours, theirs, "s", 0.55)


def footprint():
    """The plain script reads its own workers' USS, with and without the probe in them."""
    for method in METHODS[:2]:
        sizes = [
            [plain(method, prefix=p)["worker_uss_mib"] for p in ([], [*LABKIT, "watch", "--"])]
            for _ in range(3)
        ]
        added = median(watched - alone for alone, watched in sizes)
        row(f"Added to a {method} worker", f"{added:+.1f} MiB", "at most 3 MiB", added <= 3)


def question():
    corpus = labkit.Experiment(samples=300_000, num_workers=6)
    alone = labkit.run(corpus, launcher="python").value("iter_s")
    two, four, six = (labkit.run(corpus, num_workers=n).value("iter_s") for n in (2, 4, 6))
    figure = f"{six:.1f} / {alone:.3f} s = {six / alone:.0f}"
    row("`iter()`, spawn launcher over one process", figure, "at least 50", six >= 50 * alone)
    figure = f"{two:.1f}, {four:.1f}, {six:.1f} s"
    row(
        "`iter()` with 2, 4 and 6 workers",
        figure,
        "linear, within 25%",
        abs(six / two / 3 - 1) < 0.25,
    )


def growth():
    tiny = labkit.Experiment(launcher="warm", samples=100, num_workers=1)
    labkit.run(tiny)
    seconds = []
    for runs in (12, 120):
        with tempfile.TemporaryDirectory() as out:
            seconds.append(
                timed(labkit.sweep, tiny, repeats=runs, out=out, progress=False)[0] / runs
            )
    at_most("Time per run in a sweep of 120, over one of 12", seconds[1], seconds[0], "s", 1.1)


for part in (accuracy, speed, sweep, footprint, question, growth):
    if part.__name__ in sys.argv or len(sys.argv) == 1:
        part()
