"""What watching costs a script, and two ranks beside one.

python benchmarks/watching.py [overhead] [peers] [ddp] [bounds] [ranks]
"""

import json
import math
import re
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median, quantiles

from targets import row

import labkit
from labkit.measure.launch.recorder import MAX_BYTES
from labkit.probe.channels import LOG_LIMIT_BYTES

SCRIPT = [sys.executable, str(Path(__file__).with_name("steady_steps.py"))]


WATCH = [sys.executable, "-m", "labkit", "watch", "--"]
TRACEML = "from traceml_ai.launcher.cli import main; main()"
PAIRS = 15


def figures(command, folder=None):
    """What the script prints of itself, among whatever its watcher prints."""
    done = subprocess.run(command, capture_output=True, text=True, cwd=folder)
    found = re.search(r'\{"steps_per_s".*\}', done.stdout)
    assert found, done.stdout + done.stderr
    return json.loads(found[0])


def pair(*arguments):
    """The script's own figures, alone and watched."""
    return [figures([*prefix, *SCRIPT, *arguments]) for prefix in ([], WATCH)]


def lost(what, pairs, limit=None):
    """Print the median loss of throughput, with the range of the middle half of the pairs."""
    losses = [1 - watched["steps_per_s"] / alone["steps_per_s"] for alone, watched in pairs]
    low, middle, high = quantiles(losses)
    target = f"at most {limit:.1%}" if limit else ""
    row(what, f"{middle:.1%} ({low:.1%} to {high:.1%})", target, limit and middle <= limit)


def peers():
    """Both cores are in use: the worker computes for 4 ms of each step of 5."""
    job = [*SCRIPT, "64000", "64", "0.005", "2", "0.004"]
    with tempfile.TemporaryDirectory() as folder:
        # The peers go in a folder of their own. TraceML runs in the script's process.
        install = [sys.executable, "-m", "pip", "install", "--quiet", "--target", folder]
        subprocess.run([*install, "py-spy==0.4.4", "pyyaml"], check=True)
        subprocess.run([*install, "--no-deps", "traceml-ai==0.5.0"], check=True)
        traceml = ["env", f"PYTHONPATH={folder}", sys.executable, "-c", TRACEML]
        commands = {
            "alone": job,
            "labkit": [*WATCH, *job],
            "py-spy": [
                f"{folder}/bin/py-spy",
                "record",
                "--subprocesses",
                "-o",
                "spy.svg",
                "--",
                *job,
            ],
            "TraceML": [*traceml, "run", job[1], "--args", *job[2:]],
        }
        rounds = [
            {name: figures(on_loopback(command), folder) for name, command in commands.items()}
            for _ in range(PAIRS)
        ]
    for name in list(commands)[1:]:
        pairs = [(one["alone"], one[name]) for one in rounds]
        lost(f"Throughput lost with both cores in use, {name}", pairs, 0.015 * (name == "labkit"))


def on_loopback(command):
    """The command in a network that has only loopback, since torchrun listens on every interface."""
    return [
        "unshare",
        "--map-root-user",
        "--net",
        "sh",
        "-c",
        f"ip link set lo up && exec {shlex.join(command)}",
    ]


def ddp():
    job = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", SCRIPT[1]]
    job += ["64000", "64", "0.005", "1"]
    pairs = [
        [figures(on_loopback([*prefix, *job])) for prefix in ([], WATCH)] for _ in range(PAIRS)
    ]
    lost("Throughput lost by two ranks under DDP", pairs)


def overhead():
    pairs = [pair("64000", "64", "0.005", "2") for _ in range(PAIRS)]
    lost("Throughput lost beside an idle worker", pairs, 0.02)
    for spot, name in enumerate(("rank", "worker")):
        added = median(watched["uss"][spot] - alone["uss"][spot] for alone, watched in pairs)
        row(f"USS added to the {name}", f"{added:+.1f} MiB", "at most 3 MiB", added <= 3)


def bounds():
    alone, watched = pair("10000000", "1000", "0", "1")
    added = watched["uss"][0] - alone["uss"][0]
    row(
        "USS added to the rank after 10 million samples",
        f"{added:+.1f} MiB",
        "at most 3 MiB",
        added <= 3,
    )
    with tempfile.TemporaryDirectory() as out:
        run = labkit.watch([*SCRIPT, "6400", "64", "0.005", "20"], out=out).runs[0]
        sizes = {file.name: file.stat().st_size for file in Path(out).glob("*/*")}
    day = 86_400 / run.meta["wall_s"]
    # Samples are at least 1% of the run's age apart, so their number grows with its logarithm.
    samples = len(run.memory) + 100 * math.log(day)
    total = min(LOG_LIMIT_BYTES, sizes["events.jsonl"] * day)
    total += min(MAX_BYTES, sizes["memory.jsonl"] / len(run.memory) * (samples + 20 * day))
    figure = f"{total / 1e6:.0f} MB, projected from {run.meta['wall_s']:.0f} s"
    row("A day's folder, with new workers every 100 steps", figure, "under 50 MB", total < 50e6)


def ranks():
    heavy = labkit.Experiment(
        launcher="warm", num_workers=0, dataset="flat", samples=81_920, model_width=768
    )
    results = labkit.sweep(heavy, ranks=[1, 2], repeats=5, progress=False)
    for name, column in (("Time per step", "step_s"), ("Samples per second", "samples_per_s")):
        ratio = results.where(ranks=2).value(column) / results.where(ranks=1).value(column)
        row(f"{name}, two ranks over one", f"{ratio:.2f}", "above 1", ratio > 1)


for part in (overhead, peers, ddp, bounds, ranks):
    if part.__name__ in sys.argv or len(sys.argv) == 1:
        part()
