"""Times a script's steps, and imitates them: as long, and with as much work for the cores."""

from __future__ import annotations

import functools
import hashlib
import statistics
import sys
import time
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

from ..core.background import start_thread
from ..core.walk import BATCH, is_tensor, walk
from . import messages

WARM_UP = 3  # The first steps, which are left out.
ENOUGH = 4  # The fewest steps that are timed.
NO_STEP_S = 0.0002
WORK_S = 0.005  # Where no model trains, a gap of this length counts as a step.


class Gap(NamedTuple):
    """The time from one batch's arrival to the script's asking for the next."""

    wall_s: float
    cpu_s: float
    trained: bool


def burst(gaps: list[Gap]) -> int | None:
    """Return how many batches the script takes for each step, or None if that does not show yet."""
    trains = any(gap.trained for gap in gaps)
    steps = [n for n, gap in enumerate(gaps) if (gap.trained if trains else gap.wall_s > WORK_S)]
    if len(steps) < 2:
        return None
    earlier, before, last = [-1, *steps][-3:]
    return last - before if abs((last - before) - (before - earlier)) <= 1 else None


def usual(gaps: list[Gap], crowded: list[Gap]) -> messages.Step | None:
    """Return the usual step. Warm-up is left out, and so are pauses, such as an evaluation."""
    count = burst(gaps) or 1
    if count > 1:
        chosen = gaps[-count:]
        per_step = 1
    else:
        chosen = gaps[WARM_UP:] or gaps[-1:]
        longest_s = 5 * statistics.median([gap.wall_s for gap in chosen] or [0])
        chosen = [gap for gap in chosen if gap.wall_s <= longest_s]
        per_step = len(chosen)
    if not chosen:
        return None
    wall_s = sum(gap.wall_s for gap in chosen)
    cpu_s = sum(gap.cpu_s for gap in chosen)
    if wall_s < NO_STEP_S * per_step and not chosen[-1].trained:
        wall_s = 1e-6 * per_step  # That time is the probe's own.
        cpu_s = 0
    crowded_s = statistics.median(gap.wall_s for gap in crowded) if crowded else None
    return messages.Step(
        burst=count, wall_s=wall_s / per_step, cpu_s=cpu_s / per_step, crowded_s=crowded_s
    )


class Crowd:
    """Keeps a core busy for each of torch's threads, as workers would, until it is stopped."""

    def __init__(self, at_most_s: float) -> None:
        self.until = time.perf_counter() + at_most_s
        for _ in range(sys.modules["torch"].get_num_threads()):
            start_thread(self._compute)

    def _compute(self) -> None:
        while time.perf_counter() < self.until:
            hashlib.pbkdf2_hmac("sha256", b"", b"", 50_000)  # It needs no GIL.

    def stop(self) -> None:
        self.until = 0


def _seconds(work: Callable[[], Any], repeats: int) -> float:
    times = []
    for _ in range(repeats):
        began = time.perf_counter()
        work()
        times.append(time.perf_counter() - began)
    return statistics.median(times)


class Imitation:
    """A step as a fixed amount of computing, and then sleep. It slows down when workers take its cores.

    Threads that work together slow down far more than one does, as each waits for the last. So a
    step gets the share of such work that makes it as slow in a crowd as the real one was.
    """

    def __init__(self, step: messages.Step, on_gpu: bool) -> None:
        torch = sys.modules["torch"]
        self.burst = step["burst"]
        self.on_gpu = on_gpu
        self.wall_s = step["wall_s"]
        self.first_copies: list[float] = []  # With the script's own settings. Its step has one.
        self.busy_s = min(step["cpu_s"], step["wall_s"])
        self.parallel_share = 0.0
        self.serial = functools.partial(zlib.crc32, bytes(2**14))
        self.serial_s = _seconds(self.serial, 200)
        if step["crowded_s"] is None:
            return
        side = round(200 * torch.get_num_threads() ** (1 / 3))
        self.parallel = functools.partial(torch.mm, *torch.ones(2, side, side, device="cpu"))
        self.parallel_s = _seconds(self.parallel, 100)
        crowd = Crowd(at_most_s=60)
        least, most = (_seconds(functools.partial(self._compute, 0.1, n), 3) / 0.1 for n in (0, 1))
        crowd.stop()
        share = (step["crowded_s"] / step["wall_s"] - least) / max(0.1, most - least)
        self.parallel_share = min(1, max(0, share))

    def __call__(self, batch: Any) -> None:
        if self.on_gpu:
            return self._on_a_gpu(batch)
        self._compute(self.busy_s, self.parallel_share)
        if self.wall_s > self.busy_s + 0.0001:
            time.sleep(self.wall_s - self.busy_s)

    def _compute(self, seconds: float, parallel_share: float) -> None:
        """Compute for so many seconds, a share of them on all of torch's threads."""
        turns = round(seconds * parallel_share / self.parallel_s) if parallel_share else 0
        serial = round(seconds * (1 - parallel_share) / self.serial_s / max(1, turns))
        for _ in range(max(1, turns)):
            if turns:
                self.parallel()
            for _ in range(serial):
                self.serial()

    def _on_a_gpu(self, batch: Any) -> None:
        """Copy the batch for real, which pinning makes quicker. Then wait as CUDA does, by spinning."""
        began = time.perf_counter()
        for node in walk({"": batch}, BATCH):
            if node.pickled and is_tensor(node.value):
                node.value.cuda()
        copied = time.perf_counter()
        self.first_copies = [*self.first_copies, copied - began][:ENOUGH]
        until = copied + self.wall_s - statistics.median(self.first_copies)
        while time.perf_counter() < until:
            self.serial()
