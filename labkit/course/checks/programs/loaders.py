"""Sets a learner's loader beside torch's, and returns what each did.

torch is imported late, so that the learner's spawned workers, which import this file, start quickly.
"""

import importlib
import multiprocessing
import os
import queue
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

BATCHES = [list(range(start, min(start + 3, 59))) for start in range(0, 59, 3)]
BROKEN = 13
PATIENCE_S = 8
Load = Callable[[Any, list[list[int]], int, int], Iterator[Any]]


class Noted:
    """Leaves a file for each sample that is read, which names the reader."""

    def __init__(self, folder: str, trial: str) -> None:
        self.folder = folder
        self.trial = trial

    def __getitem__(self, index: int) -> int:
        if self.trial == "error" and index == BROKEN:
            raise ValueError(f"sample {index} is damaged")
        deadline = time.time() + PATIENCE_S / 2
        while self.trial == "order" and index == 0 and time.time() < deadline:
            if len(os.listdir(self.folder)) > 3:  # Another worker has overtaken this one.
                break
            time.sleep(0.05)
        time.sleep(0.2 if index == 0 else 0)
        Path(self.folder, f"{index}-{os.getpid()}-{time.perf_counter_ns()}").touch()
        return 10 * index


def torchs(dataset: Any, batches: list[list[int]], workers: int, prefetch: int) -> Iterator[Any]:
    from torch.utils.data import DataLoader

    options: dict[str, Any] = {"num_workers": workers, "prefetch_factor": prefetch}
    yield from DataLoader(dataset, batch_sampler=batches, collate_fn=list, **options)


def observe(load: Load, trial: str, workers: int, prefetch: int) -> dict[str, Any]:
    """Return what a loader gave, and what its workers read. In a thread, it cannot hang the check."""
    given: queue.Queue[Any] = queue.Queue()
    resume = threading.Event()

    def consume(folder: str) -> None:
        try:
            for batch in load(Noted(folder, trial), BATCHES, workers, prefetch):
                given.put(batch)
                if trial == "prefetch":
                    resume.wait()
            given.put("the end")
        except Exception as error:
            given.put(traceback.format_exception_only(error)[-1].strip().splitlines()[-1])

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        threading.Thread(target=consume, args=[folder], daemon=True).start()
        seen: dict[str, Any] = {"batches": [], "ending": "it hangs", "ahead": None}
        while len(seen["batches"]) <= len(BATCHES):
            try:
                item = given.get(
                    timeout=PATIENCE_S * (1 if seen["batches"] else 3)
                )  # Workers must start.
            except queue.Empty:
                break
            if isinstance(item, str):
                seen["ending"] = item
                break
            seen["batches"].append(item)
            if trial == "prefetch" and not resume.is_set():
                seen["ahead"] = _settled(folder, 3 * (workers * prefetch + 1)) // 3 - 1
                resume.set()
        reads = [name.split("-") for name in os.listdir(folder)]
        seen["reads"] = len(reads)
        seen["readers"] = len({pid for _, pid, _ in reads} - {str(os.getpid())})
    for child in multiprocessing.active_children():
        child.terminate()  # A SIGKILL would count as a crash, and stop the run.
    return seen


def _settled(folder: str, expected: int) -> int:
    """Return how many samples have been read, once that has stopped growing."""
    deadline = time.time() + PATIENCE_S
    while len(os.listdir(folder)) < expected and time.time() < deadline:
        time.sleep(0.05)
    time.sleep(0.5)
    return len(os.listdir(folder))


def main(module: Any, trial: str) -> Any:
    theirs = module.load

    def learners(dataset: Any, batches: Any, workers: int, prefetch: int) -> Iterator[Any]:
        return theirs(dataset, batches, workers, *([] if trial == "order" else [prefetch]))

    importlib.import_module("torch")  # Not in the thread, where it would count as a wait.
    cases = [(2, 2), (3, 1)] if trial == "prefetch" else [(2, 2)]
    return [
        [case, observe(learners, trial, *case), observe(torchs, trial, *case)] for case in cases
    ]
