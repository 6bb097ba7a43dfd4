"""Follows one run: reads the probe's events, samples memory, and serves end-of-epoch holds."""

import contextlib
import errno
import json
import os
import shutil
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, BinaryIO

import psutil

from labkit import host
from labkit.errors import warn
from labkit.host import gpu, memory
from labkit.host.tree import GONE, descendants, kind_of, pid_alive
from labkit.launch import own_memory
from labkit.launch.mailbox import Mailbox
from labkit.launch.silence import Counts, Listener, Look
from labkit.probe import events, progress
from labkit.probe.log import FULL_BYTES
from labkit.records import folders
from labkit.records.run import Run, Sample, taken_mib, typed

LAST_EVENTS = "events-end.jsonl"  # The recorder's own, which it need not read back.
HOLDS_WITH_COMPONENTS = 20
MOST_BYTES = 28 * host.MIB  # With the probe's 17 MiB, a run folder stays under 50 MB.
HoldKey = tuple[int, int, bool]  # Loader, epoch, and whether its workers are about to end.


class Recorder:
    """`readers` is how many processes reach the end of an epoch together, if that is known."""

    def __init__(self, run: Run, folder: Path, mailbox: Mailbox, readers: int | None) -> None:
        self.run, self.folder, self.mailbox, self.readers = run, folder, mailbox, readers
        self.scratch = mailbox.path.parent
        self.processes: dict[int, psutil.Process] = {}
        self.family: dict[int, psutil.Process] = {}  # Those of the latest sample.
        self.workers: set[int] = set()
        self.total_mib = 0.0
        self.rest = 12 if readers else 100  # The pause after a reading, over what that took.
        self.first_error: float | None = None
        self.reads_gpu = bool(run.meta["gpu_before"]["devices"])
        self.strangers: set[str] = set()  # The pids that NVML listed before the run began.
        self._gaps = run.meta["memory_gaps"]
        self._offsets: dict[str, int] = {}
        self._holds: dict[HoldKey, list[events.Hold]] = {}
        self._served: set[HoldKey] = set()
        self._ready: set[int] = set()
        self._ranks: set[int] = set()
        self._next_sample = 0.0
        self._under_way = False
        self._progress: dict[int, BinaryIO] = {}
        self._bytes = 0
        self._least_free = host.system.free_shared_memory_mib() or 0
        self.listener, self.listens = Listener(self.scratch, self._keep_look), True
        self._kills = host.system.kills_for_memory()
        self._kills_by_pid: dict[int, int] = {}  # That count, when each process was last seen.

    def step(self, root: psutil.Process) -> None:
        if "incomplete" in self.run.meta:
            with contextlib.suppress(OSError):  # Nothing is read, so no rank need wait.
                for ticket in self.scratch.glob("hold-*"):
                    ticket.rmdir()
            return
        with self._carefully():
            self._read_events()
            self._serve_holds(root)
            if self.listens and (self._progress or self._ranks):
                self.listener.tick(root, self._counts)
            if time.time() >= self._next_sample or self._queues_grew():
                self._sample(root)
                self._collect_progress([pid for pid in self._progress if not pid_alive(pid)])

    def hurry(self) -> None:
        """Read the job's memory at the next step."""
        self._next_sample = 0

    def last_look(self, root: psutil.Process) -> None:
        """Read the job in full before it is stopped."""
        if "incomplete" not in self.run.meta:
            with self._carefully():
                self._read_events()
                self.listener.stopping()
                self._sample(root, detailed=True)

    def finish(self) -> None:
        """Add how far each loader got, which a hung or killed rank could not report itself."""
        with self._carefully():
            self._read_events()
        with self._carefully():
            if self.run.meta.get("exit_code"):
                self.listener.finish()
            self._collect_progress(list(self._progress))
        self.run.meta["log_full"] = max(self._offsets.values(), default=0) > FULL_BYTES
        self.run.meta["records"] = len(self.run.events) + len(self.run.memory)

    def a_rank_is_alive(self) -> bool:
        kinds = (events.Loader.NAME, events.JoinedGroup.NAME)
        return any(pid_alive(event["pid"]) for event in self.run.events if event["event"] in kinds)

    def stop(self, reason: str) -> None:
        if "incomplete" not in self.run.meta:
            self.run.meta["incomplete"] = reason
            if self.run.watched:
                warn(f"Recording has stopped, as {reason}. The command itself is not affected.")

    @contextlib.contextmanager
    def _carefully(self) -> Iterator[None]:
        """A failure ends the recording, and not the job."""
        try:
            yield
            if self.mailbox.probe_could_not_write() or not self.mailbox.path.exists():
                self.stop(self._why_not_written())
        except OSError as error:
            self.stop(self._why_not_written(error))
        except Exception:
            if not self.run.watched:
                raise
            self.stop(f"labkit failed ({traceback.format_exc().splitlines()[-1]})")

    def _queues_grew(self) -> bool:
        """Readings may be seconds apart, and would miss the moment at which the queues are full."""
        free = host.system.free_shared_memory_mib()
        if free is None or not self.run.memory or time.time() < self.run.memory[-1]["t"] + 0.3:
            return False
        if grew := self._least_free - free > max(32, self.total_mib / 20):
            self._least_free = free
        return grew

    def _why_not_written(self, error: OSError | None = None) -> str:
        temporary = "labkit's folder in TMPDIR"
        own = temporary if self.folder.parent == self.scratch else "the run's folder"
        for file, name in ((self.mailbox.path, temporary), (self.folder / "run.json", own)):
            try:
                if shutil.disk_usage(file).free < host.MIB:
                    return f"the disk of {name} is full"
            except OSError:
                return f"{name} was removed"
        if error is not None and error.errno in (errno.ENOSPC, errno.EDQUOT):
            return f"the disk of {own} is full"
        return f"a record could not be written ({error.strerror if error else 'no room, perhaps'})"

    def _read_events(self) -> None:
        (self.folder / "run.json").stat()  # A script may empty the folder and leave it standing.
        for entry in os.scandir(self.folder):
            file, offset = entry.path, self._offsets.get(entry.path, 0)
            probes = entry.name.startswith("events") and entry.name != LAST_EVENTS
            if not probes or os.stat(file).st_size == offset:
                continue
            with open(file, "rb") as log:
                log.seek(offset)
                text = log.read()
            whole = text[: text.rfind(b"\n") + 1]
            self._offsets[file] = offset + len(whole)
            for line in whole.splitlines():
                try:
                    self._note(json.loads(line))
                except ValueError:  # A full disk cuts a line short.
                    self.stop(self._why_not_written())

    def _open_progress(self, pid: int) -> None:
        """While the process lives, since on Linux the file is its own memory."""
        file = self.scratch / f"progress-{pid}"
        with contextlib.suppress(OSError):
            if pid not in self._progress and file.stat().st_size == progress.SIZE:
                self._progress[pid] = file.open("rb", buffering=0)

    def _collect_progress(self, pids: list[int]) -> None:
        last = [record for pid in pids for record in self._progress_of(pid)]
        for pid in pids:
            self._progress.pop(pid).close()
        self._add(last)

    def _progress_of(self, pid: int) -> list[dict[str, Any]]:
        self._progress[pid].seek(0)
        rows = progress.ROW.iter_unpack(self._progress[pid].read(progress.ROWS_SIZE))
        return [events.Progress(*counts).record(pid, t) for *counts, t in rows if t]

    def _counts(self) -> Counts:
        rows = (row for pid in self._progress for row in self._progress_of(pid))
        return {(r["pid"], r["loader"]): (r["epoch"], r["batches"], r["t"]) for r in rows}

    def _keep_look(self, look: Look) -> None:
        now = time.time()
        self.hurry()
        for pid, stack in look.stacks.items():
            stack.batch = next(
                filter(None, (self._batch_of(pid, f) for f in self._progress.values())), None
            )
        self._add([look.silence.record(os.getpid(), now)])
        self._add([stack.record(pid, now) for pid, stack in look.stacks.items()])
        self._add([record for pid in self._progress for record in self._progress_of(pid)])

    @staticmethod
    def _batch_of(worker: int, table: BinaryIO) -> events.Batch | None:
        table.seek(progress.slot_of(worker).start)
        return progress.batch_in(table.read(progress.WORKER_SIZE), worker)

    def _add(self, records: list[dict[str, Any]]) -> None:
        """The recorder's own events."""
        self.run.events += records
        for record in records:
            self._bytes += folders.append(self.folder / LAST_EVENTS, record)

    def _serve_holds(self, root: psutil.Process) -> None:
        for key, arrived in list(self._holds.items()):
            if key in self._served:
                self._release(key)
            elif self._may_measure(arrived):
                self._served.add(key)
                self._sample(root, key, len(self._served) <= HOLDS_WITH_COMPONENTS or key[2])

    def _release(self, hold: HoldKey) -> None:
        for event in self._holds.pop(hold):
            with contextlib.suppress(OSError):
                (self.scratch / f"hold-{event.pid}").rmdir()

    def _sample(
        self, root: psutil.Process, hold: HoldKey | None = None, detailed: bool = False
    ) -> None:
        """Read every process under `root`, and decide when to do so again."""
        began, cpu_began = time.time(), time.thread_time()
        row: Sample = {"t": began, "processes": {}}
        kills = host.system.kills_for_memory()
        self.family = {process.pid: process for process in descendants(root)}
        # During a hold the job's cores are idle, and the kernel does most of a reading's work.
        each: Any = _in_threads if hold else map
        readings = list(each(lambda pid: memory.examine(pid, self._gaps), self.family))
        for process, reading in zip(self.family.values(), readings, strict=True):
            if reading is not None:
                row["processes"][str(process.pid)] = reading.figures
                self._kills_by_pid[process.pid] = kills
            if self.processes.get(process.pid) != process or hold or not self._ready:
                self.processes[process.pid] = process
                with contextlib.suppress(*GONE):
                    known = kind_of(process), process.ppid()
                    row.setdefault("kinds", {})[str(process.pid)] = known
        if not host.system.shows_others_uss:
            patience = 2 if hold and self.readers else 0.2
            pids = map(int, row["processes"])
            for pid, uss in own_memory.ask(self.scratch, pids, patience).items():
                row["processes"][str(pid)] = row["processes"][str(pid)][0], None, uss, None
        if not self._gaps:
            row["queued"], row["unmapped"] = memory.in_transit(readings, self.workers)
        maps = (
            list(each(memory.smaps, map(int, row["processes"])))
            if detailed and not self._gaps
            else []
        )
        if self.reads_gpu:
            row["gpu"] = gpu.keeping_only(row["processes"].keys() - self.strangers, gpu.read())
        if hold:  # The ranks need not wait while the maps are parsed.
            row["hold"] = hold[:2]
            self._release(hold)
        if maps:
            row["components"] = dict(
                zip(row["processes"], map(memory.components, maps), strict=True)
            )
        self.total_mib = taken_mib(row)
        if self._bytes < MOST_BYTES and row["processes"]:
            self.run.memory.append(row)
            self._bytes += folders.append(self.folder / "memory.jsonl", row)
        # Sampling takes a small share of one core, and thins out over time.
        cost = time.thread_time() - cpu_began
        age = began - self.run.meta["began"]
        self._next_sample = time.time() + max(0.2, cost * self.rest, age / 100)

    def _note(self, record: dict[str, Any]) -> None:
        self.run.events.append(record)
        kind = events.KINDS.get(record["event"])
        if kind in (events.JoinedGroup, events.Loader, events.WorkerReady):
            self.listener.progress()
        if kind is events.Hold:
            hold = typed(record, events.Hold, self.folder)
            self._holds.setdefault((hold.loader, hold.epoch, hold.last), []).append(hold)
        elif kind is events.EpochState and record["batches"] > 1 and not self._under_way:
            self._under_way, self._next_sample = True, 0  # The queues have had time to fill.
        elif kind is events.Loader:
            self._open_progress(record["pid"])
        elif kind is events.WorkerStarted:
            self.workers.add(record["worker_pid"])
            self.listener.starting |= {record["worker_pid"]} - self._ready
        elif kind is events.WorkerDied and record.get("signal") == "SIGKILL":
            pid = record["worker_pid"]
            if host.system.kills_for_memory() > self._kills_by_pid.get(pid, self._kills):
                self._add([events.KilledForMemory().record(pid, record["t"])])
        elif kind is events.WorkerReady:
            self._ready.add(record["pid"])
            self.listener.starting.discard(record["pid"])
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
