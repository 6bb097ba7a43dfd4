"""Follows one run: reads the probe's events, samples memory, and serves end-of-epoch holds."""

import contextlib
import json
import os
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import psutil

from labkit import host
from labkit.host import gpu, memory
from labkit.host.tree import descendants, kind_of, pid_alive
from labkit.probe import events
from labkit.probe.epoch import PROGRESS
from labkit.probe.log import FULL_BYTES
from labkit.records import folders
from labkit.records.run import Run, Sample, typed

HOLDS_WITH_COMPONENTS = 20
MOST_BYTES = 28 * host.MIB  # With the probe's 17 MiB, a run folder stays under 50 MB.


class Recorder:
    """`readers` is how many processes reach the end of an epoch together, if that is known."""

    def __init__(self, run: Run, folder: Path, scratch: Path, readers: int | None) -> None:
        self.run, self.folder, self.scratch, self.readers = run, folder, scratch, readers
        self.processes: dict[int, psutil.Process] = {}
        self.family: dict[int, psutil.Process] = {}  # Those of the latest sample.
        self.total_mib = 0.0
        self.first_error: float | None = None
        self.reads_gpu = bool(run.meta["gpu_before"]["devices"])
        self._gaps = run.meta["memory_gaps"]
        self._offsets: dict[str, int] = {}
        self._holds: dict[tuple[int, int], list[events.Hold]] = {}
        self._served: set[tuple[int, int]] = set()
        self._ready: set[int] = set()
        self._ranks: set[int] = set()
        self._next_sample = 0.0
        self._bytes = 0

    def step(self, root: psutil.Process) -> None:
        self.read_events()
        for key, arrived in list(self._holds.items()):
            if key in self._served or self._may_measure(arrived):
                if key not in self._served:
                    self._served.add(key)
                    self.sample(root, hold=key)
                for event in self._holds.pop(key):
                    with contextlib.suppress(OSError):
                        (self.scratch / f"hold-{event.pid}").rmdir()
        if time.time() >= self._next_sample:
            self.sample(root)

    def read_events(self) -> None:
        for entry in os.scandir(self.folder):
            file = entry.path
            if not entry.name.startswith("events") or os.stat(file).st_size == self._offsets.get(
                file
            ):
                continue
            with open(file, "rb") as log:
                log.seek(self._offsets.get(file, 0))
                text = log.read()
            whole = text[: text.rfind(b"\n") + 1]
            self._offsets[file] = self._offsets.get(file, 0) + len(whole)
            for line in whole.splitlines():
                with contextlib.suppress(ValueError):  # A full disk cuts a line short.
                    self._note(json.loads(line))

    def sample(self, root: psutil.Process, hold: tuple[int, int] | None = None) -> None:
        """Read every process under `root`, and decide when to do so again."""
        began, cpu_began = time.time(), time.thread_time()
        row: Sample = {"t": began, "processes": {}}
        self.family = {process.pid: process for process in descendants(root)}
        # During a hold the job's cores are idle, and the kernel does most of a reading's work.
        each: Any = _in_threads if hold else map
        readings = each(lambda pid: memory.read(pid, self._gaps), self.family)
        for process, figures in zip(self.family.values(), readings, strict=True):
            if figures is not None:
                row["processes"][str(process.pid)] = figures
            if self.processes.get(process.pid) != process or hold or not self._ready:
                self.processes[process.pid] = process
                with contextlib.suppress(psutil.Error):
                    known = kind_of(process), process.ppid()
                    row.setdefault("kinds", {})[str(process.pid)] = known
        if hold:
            row["hold"] = hold
            if not self._gaps and len(self._served) <= HOLDS_WITH_COMPONENTS:
                parts = each(memory.components, map(int, row["processes"]))
                row["components"] = dict(zip(row["processes"], parts, strict=True))
        if self.reads_gpu:
            row["gpu"] = gpu.read()
        self.total_mib = sum(f[1] or f[2] or f[0] for f in row["processes"].values())
        if self._bytes < MOST_BYTES and row["processes"]:
            self.run.memory.append(row)
            self._bytes += folders.append(self.folder / "memory.jsonl", row)
        # Sampling takes at most 8% of one core (1% for a watched script), and thins out over time.
        cost = time.thread_time() - cpu_began
        age = began - self.run.meta["began"]
        self._next_sample = time.time() + max(0.2, cost * (12 if self.readers else 100), age / 100)

    def finish(self) -> None:
        """Add how far each loader got, which a hung or killed rank could not report itself."""
        for file in self.scratch.glob("progress-*"):
            pid = int(file.name.partition("-")[2])
            for loader, epoch, batches, samples, wait_s, t in PROGRESS.iter_unpack(
                file.read_bytes()
            ):
                if batches:
                    progress = events.Progress(loader, epoch, batches, samples, wait_s)
                    folders.append(self.folder / "events-end.jsonl", progress.record(pid, t))
        self.read_events()
        self.run.meta["log_full"] = max(self._offsets.values(), default=0) > FULL_BYTES

    def _note(self, record: dict[str, Any]) -> None:
        self.run.events.append(record)
        kind = events.KINDS.get(record["event"])
        if kind is events.Hold:
            hold = typed(record, events.Hold, self.folder)
            self._holds.setdefault((hold.loader, hold.epoch), []).append(hold)
        elif kind is events.WorkerReady:
            self._ready.add(record["pid"])
        elif kind is events.JoinedGroup:
            self._ranks.add(record["pid"])
        elif kind is events.Error and self.first_error is None:
            self.first_error = record["t"]

    def _may_measure(self, arrived: list[events.Hold]) -> bool:
        """All ranks have finished and no worker is still importing, or patience has run out."""
        waited = time.time() - arrived[0].t
        together = len(arrived) >= (self.readers or len(self._ranks))
        workers = {pid for event in arrived for pid in event.workers}
        if self.readers is None:
            return together or waited > 0.1
        importing = any(map(pid_alive, workers - self._ready))  # A dead one will never be ready.
        return (together or waited > 2) and (not importing or waited > 240)


def _in_threads(function: Callable[[Any], Any], items: Iterable[Any]) -> list[Any]:
    with ThreadPoolExecutor(4) as pool:
        return list(pool.map(function, items))
