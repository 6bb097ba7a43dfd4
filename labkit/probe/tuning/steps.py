"""Times a script's steps, and imitates them: as long, and with as much work for the cores."""

from __future__ import annotations

import statistics
import sys
import time
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

from .. import events
from ..walk import is_tensor, walk

WARM_UP, ENOUGH = 3, 4  # Steps that are left out, and the fewest that are timed.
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


def usual(gaps: list[Gap]) -> events.Step | None:
    """Return the usual step. Warm-up is left out, and so are pauses, such as an evaluation."""
    count = burst(gaps) or 1
    if count > 1:
        chosen, per_step = gaps[-count:], 1
    else:
        chosen = gaps[WARM_UP:] or gaps[-1:]
        longest_s = 5 * statistics.median([gap.wall_s for gap in chosen] or [0])
        chosen = [gap for gap in chosen if gap.wall_s <= longest_s]
        per_step = len(chosen)
    if not chosen:
        return None
    wall_s, cpu_s = sum(gap.wall_s for gap in chosen), sum(gap.cpu_s for gap in chosen)
    if wall_s < NO_STEP_S * per_step and not chosen[-1].trained:
        wall_s, cpu_s = 1e-6, 0.0  # That time is the probe's own.
    return events.Step(burst=count, wall_s=wall_s / per_step, cpu_s=cpu_s / per_step)


class _Work:
    """A fixed amount of computing. Like a real step, it takes longer when workers take its cores."""

    def __init__(self, operation: Callable[[], Any], seconds: float) -> None:
        times = []
        for _ in range(60 if seconds > 0 else 0):
            began = time.perf_counter()
            operation()
            times.append(time.perf_counter() - began)
        self.operation, self.count = operation, round(seconds / statistics.median(times or [1]))

    def __call__(self) -> None:
        for _ in range(self.count):
            self.operation()


class Imitation:
    """A step in three parts: work on all of torch's threads, work on one, and sleep."""

    def __init__(self, step: events.Step, on_gpu: bool) -> None:
        torch = sys.modules["torch"]
        wall_s, cpu_s, threads = step["wall_s"], step["cpu_s"], torch.get_num_threads()
        self.burst, self.on_gpu, self.wall_s = step["burst"], on_gpu, wall_s
        self.first_copies: list[float] = []  # With the script's own settings. Its step has one.
        parallel_s = 0.0
        if threads > 1 and cpu_s > wall_s:
            parallel_s = min(wall_s, (cpu_s - wall_s) / (threads - 1))
        serial_s = min(cpu_s, wall_s) - parallel_s
        self.sleep_s = wall_s - parallel_s - serial_s
        side = round(200 * threads ** (1 / 3))
        matrix, block = torch.ones(side, side, device="cpu"), bytes(2**14)
        self.parallel = _Work(lambda: matrix @ matrix, parallel_s)
        self.serial = _Work(lambda: zlib.crc32(block), serial_s)

    def __call__(self, batch: Any) -> None:
        if self.on_gpu:
            return self._on_a_gpu(batch)
        self.parallel()
        self.serial()
        if self.sleep_s > 0.0001:
            time.sleep(self.sleep_s)

    def _on_a_gpu(self, batch: Any) -> None:
        """Copy the batch for real, which pinning makes quicker. Then wait as CUDA does, by spinning."""
        began = time.perf_counter()
        for node in walk({"": batch}, budget=200):
            if node.pickled and is_tensor(node.value):
                node.value.cuda()
        copied = time.perf_counter()
        self.first_copies = [*self.first_copies, copied - began][:ENOUGH]
        until = copied + self.wall_s - statistics.median(self.first_copies)
        while time.perf_counter() < until:
            self.serial.operation()
