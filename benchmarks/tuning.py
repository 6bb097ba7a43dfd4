"""`tune` beside a grid by hand, the slowest line beside py-spy's, and a loader beside its script.

python benchmarks/tuning.py [photos remote table clips short stream ranks] [lines] [own]
"""

import collections
import contextlib
import itertools
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

import loaders
import psutil
from targets import row, timed, within
from torch.utils.data import DataLoader

import labkit

POINT_S, LIMIT_MIB = 8, 1000
WORKERS = (0, 1, 2, 4, 8, 16)


@contextlib.contextmanager
def command(job, seconds, settings):
    arguments = [loaders.__file__, job.replace("ranks", "photos"), str(seconds)]
    arguments += [f"{name}={value}" for name, value in settings.items()]
    with tempfile.TemporaryDirectory() as folder:
        torchrun = [
            *("env", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1", f"STORE={folder}/store"),
            *(sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"),
            *("--rdzv-backend=c10d", "--rdzv-conf=store_type=file", "--local-addr=127.0.0.1"),
            f"--rdzv-endpoint={folder}/rendezvous",
        ]
        yield [*(torchrun if job == "ranks" else [sys.executable]), *arguments]


def by_hand(job, settings):
    """Samples per second without labkit, and the most memory that the machine lost meanwhile."""
    with command(job, POINT_S, settings) as argv:
        before = least = psutil.virtual_memory().available
        script = subprocess.Popen(argv, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
        while script.poll() is None:
            least = min(least, psutil.virtual_memory().available)
            with contextlib.suppress(subprocess.TimeoutExpired):
                script.wait(0.05)
    return json.loads(script.stdout.read()), (before - least) / 2**20


def grid(job):
    """Six counts of workers, each twice: with persistent workers or not, or at two depths."""
    name, values = (
        ("persistent_workers", (False, True)) if job == "short" else ("prefetch_factor", (2, 4))
    )
    values = (1, 2) if job == "clips" else values
    counts = (0, 1, 2, 4, 6, 8) if job in ("short", "clips") else WORKERS
    for workers, value in itertools.product(counts, values):
        yield {"num_workers": workers, name: value} if workers else {"num_workers": 0}


def against_a_grid(job):
    limit = LIMIT_MIB if job == "clips" else None
    grid_s, points = timed(lambda: [(settings, *by_hand(job, settings)) for settings in grid(job)])
    print(points, file=sys.stderr)
    fitting = [(settings, rate) for settings, rate, mib in points if mib <= (limit or mib)]
    best, fastest = max(fitting, key=lambda point: point[1])
    needed = min(settings["num_workers"] for settings, rate in fitting if rate >= 0.95 * fastest)
    with command(job, 3600, {}) as argv:
        tune_s, tuning = timed(labkit.tune, argv, memory_mib=limit, progress=False)
    print(tuning, file=sys.stderr)
    # The best of twelve noisy points is partly luck, so all three are run again, in turn.
    three = {json.dumps(one): [] for one in (tuning.best, best, {"num_workers": 1})}
    for _, (text, rates) in itertools.product(range(1 if job == "short" else 2), three.items()):
        rates.append(by_hand(job, json.loads(text))[0])
    ours, theirs, today = (
        median(three[json.dumps(one)]) for one in (tuning.best, best, {"num_workers": 1})
    )
    workers = tuning.best["num_workers"]
    figures = {
        f"{ours / theirs:.2f}": ours >= 0.95 * theirs,
        f"{workers} against {needed}": workers <= 1.5 * needed,
        f"{tune_s:.0f} / {grid_s:.0f} s = {tune_s / grid_s:.2f}": tune_s <= 0.2 * grid_s,
        f"{tuning.gain:.2f} against {ours / today:.2f}": abs(tuning.gain * today / ours - 1)
        <= 0.15,
    }
    cells = [text if met else f"{text} **missed**" for text, met in figures.items()]
    chosen = ", ".join(f"{name}={value}" for name, value in tuning.best.items())
    print(f"| {job} | `{chosen}` | {' | '.join(cells)} |", flush=True)
    for settings, gain, _ in tuning.further.itertuples(index=False):
        if "multiprocessing_context" not in settings:  # The job sets that itself.
            rate = by_hand(job, settings)[0]
            named = ", ".join(f"{name}={value}" for name, value in settings.items())
            cells = [f"{rate / theirs:.2f}", "", "", f"{gain:.2f} against {rate / today:.2f}"]
            print(f"| {job}, in `further` | `{named}` | {' | '.join(cells)} |", flush=True)


def lines():
    """It needs `pip install py-spy`, and the right to trace a child process."""
    spy = Path(sys.executable).with_name("py-spy")
    cases = Path(__file__).parents[1] / "tests/cases"
    scripts = [[loaders.__file__, job, "5"] for job in ("photos", "remote")]
    for script in [*scripts, [cases / "slow_transform.py"], [cases / "rare_giants.py"]]:
        with tempfile.TemporaryDirectory() as folder:
            options = ["-s", "-i", "-r", "50", "-f", "raw", "-o", f"{folder}/stacks"]
            subprocess.run(
                [spy, "record", *options, "--", sys.executable, *script], capture_output=True
            )
            stacks = Path(folder, "stacks").read_text().splitlines()
        name, counts = os.path.basename(script[0]), collections.Counter()
        for stack in (stack for stack in stacks if "fetch.py" in stack):
            for line in re.findall(rf"{name}:(\d+)", stack.partition("fetch.py")[2])[-1:]:
                counts[line] += int(stack.rpartition(" ")[2])
        ((theirs, count),) = counts.most_common(1)
        ours = labkit.watch([sys.executable, *script]).lines.iloc[0]
        line = ours["where"].rpartition(":")[2]
        figure = (
            f"line {line} ({ours['share']:.0%}) against {theirs} ({count / counts.total():.0%})"
        )
        row(f"Slowest line, {' '.join([name, *script[1:2]])}", figure, "py-spy's", line == theirs)


def own():
    for job, method in (("clips", "fork"), ("photos", "fork"), ("short", "spawn")):
        dataset = getattr(loaders, job.title())()
        loader = DataLoader(
            dataset, 16, shuffle=True, num_workers=2, multiprocessing_context=method
        )
        ours, theirs = labkit.Results(), labkit.Results()
        for _ in range(3):
            ours += labkit.run(loader, sleep_s=dataset.step_s)
            with command(job, 5, {"num_workers": 2}) as argv:
                theirs += labkit.watch(argv)
        for column, unit, share, floor in (
            ("peak_mib", "MiB", 0.1, 0),
            ("first_batch_s", "s", 0.25, 0.1),
        ):
            within(
                f"`{column}`, {job}", ours.value(column), theirs.value(column), unit, share, floor
            )


if __name__ == "__main__":
    jobs = ["photos", "remote", "table", "clips", "short", "stream", "ranks"]
    for part in sys.argv[1:] or [*jobs, "lines", "own"]:
        against_a_grid(part) if part in jobs else {"lines": lines, "own": own}[part]()
