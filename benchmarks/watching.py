"""What watching costs a script, and two ranks beside one.

python benchmarks/watching.py [overhead] [bounds] [ranks]
"""

import json
import math
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

from targets import row

import labkit
from labkit.measure.launch.recorder import MAX_BYTES
from labkit.probe.channels import LOG_LIMIT_BYTES

SCRIPT = [sys.executable, str(Path(__file__).with_name("steady_steps.py"))]


def pair(*arguments):
    """The script's own figures, alone and watched."""
    prefixes = ([], [sys.executable, "-m", "labkit", "watch", "--"])
    done = [
        subprocess.run([*p, *SCRIPT, *arguments], capture_output=True, check=True) for p in prefixes
    ]
    return [json.loads(one.stdout) for one in done]


def overhead():
    pairs = [pair("64000", "64", "0.005", "2") for _ in range(15)]
    lost = median(1 - watched["steps_per_s"] / alone["steps_per_s"] for alone, watched in pairs)
    row("Throughput lost at 5 ms steps", f"{lost:.1%}", "at most 2%", lost <= 0.02)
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


for part in (overhead, bounds, ranks):
    if part.__name__ in sys.argv or len(sys.argv) == 1:
        part()
