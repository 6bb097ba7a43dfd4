"""Follows one run: reads the probe's events, samples memory, and serves holds.

A hold is how memory is read at the end of an epoch. Each rank makes a ticket and waits. Once all have
arrived, the recorder takes a sample and removes their tickets. If anything cannot be read or written,
the run becomes `incomplete`: the recorder then only removes tickets, and the job goes on.
"""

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
from typing import Any, NamedTuple

import psutil

from labkit.errors import warn
from labkit.measure import host
from labkit.measure.host import gpu, memory
from labkit.measure.host.tree import GONE, descendants, kind_of, pid_alive
from labkit.measure.launch.mailbox import Mailbox
from labkit.measure.launch.progress import ProgressTables
from labkit.measure.launch.requests import Requests
from labkit.measure.launch.silence import Listener, Snapshot
from labkit.measure.records import folders
from labkit.measure.records.run import Run, Sample, figures_in, total, typed
from labkit.probe import channels, events

LAST_EVENTS = "events-end.jsonl"  # The recorder's own, which it need not read back.
HOLDS_WITH_COMPONENTS = 20
MAX_BYTES = 28 * host.MIB  # With the probe's 17 MiB, a run folder stays under 50 MB.


class _Hold(NamedTuple):
    loader: int
    epoch: int
    last: bool


class Recorder:
    """`readers` is how many processes reach the end of an epoch together, if that is known."""

    def __init__(self, run: Run, folder: Path, mailbox: Mailbox, readers: int | None) -> None:
        self.run = run
        self.folder = folder
        self.mailbox = mailbox
        self.readers = readers
        self.scratch = mailbox.path.parent
        self.processes: dict[int, psutil.Process] = {}  # All that were ever seen.
        self.family: dict[int, psutil.Process] = {}  # Those of the latest sample.
        self.workers: set[int] = set()
        self.strangers: set[str] = set()  # The pids that NVML listed before the run began.
        self.first_error: float | None = None
        self.rest_ratio = 12 if readers else 100  # The pause after a sample, over what that took.
        self.listener = Listener(self.scratch, self._keep_snapshot)
        self.listens = True
        self._progress = ProgressTables(self.scratch)
        self._own_memory = Requests(self.scratch, channels.MEMORY)
        self._gaps = run.meta["memory_gaps"]
        self._offsets: dict[str, int] = {}  # How much of each event log has been read.
        self._holds: dict[_Hold, list[events.Hold]] = {}
        self._served: set[_Hold] = set()
        self._ready: set[int] = set()
        self._ranks: set[int] = set()
        self._next_sample = self._taken_mib = self._published = 0.0
        self._under_way = False
        self._bytes = 0
        self._least_free_mib = host.system.free_shared_memory_mib() or 0
        self._kills = host.system.kills_for_memory()
        self._kills_by_pid: dict[int, int] = {}  # That count, when each process was last seen.

    def step(self, root: psutil.Process) -> None:
        """Do whatever is due for the job under `root`."""
        if "incomplete" in self.run.meta:
            with contextlib.suppress(OSError):  # Nothing is read, so no rank need wait.
                for ticket in self.scratch.glob(channels.HOLD.format(pid="*")):
                    ticket.rmdir()
            return
        with self._carefully():
            self._read_events()
            self._serve_holds(root)
            if self.listens and (self._progress.files or self._ranks):
                self.listener.tick(root, self._progress)
            if time.time() >= self._next_sample or self._queues_grew():
                self._sample(root)
                gone = [pid for pid in self._progress.files if not pid_alive(pid)]
                self._add(self._progress.close(gone))

    def may_rest(self) -> bool:
        """Return whether the job is taking its steps, with no rank waiting for a reading."""
        return self._under_way and not self._holds

    def publish(self) -> None:
        """Save the run's metadata as it stands, and the progress of each loader that has moved."""
        if "incomplete" not in self.run.meta:
            with self._carefully():
                records = self._progress.records()
                self._add([record for record in records if record["t"] > self._published])
                self._published = time.time()
                folders.write_meta(self.folder, self.run.meta)

    def before_stop(self, root: psutil.Process) -> None:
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
            self._add(self._progress.close(list(self._progress.files)))
        self.run.meta["log_full"] = max(self._offsets.values(), default=0) > channels.LOG_FULL_BYTES
        self.run.meta["records"] = len(self.run.events) + len(self.run.memory)

    def a_rank_is_alive(self) -> bool:
        kinds = (events.Loader.NAME, events.JoinedGroup.NAME)
        return any(pid_alive(event["pid"]) for event in self.run.events if event["event"] in kinds)

    def saw_no_loader(self) -> bool:
        """Return whether the probe was in order, and yet no loader was read."""
        seen = {events.KINDS.get(event["event"]) for event in self.run.events}
        whole = events.Started in seen and "incomplete" not in self.run.meta
        return whole and seen.isdisjoint([events.Loader, events.OwnIterator, events.ProbeFault])

    def stop(self, reason: str) -> None:
        if "incomplete" not in self.run.meta:
            self.run.meta["incomplete"] = reason
            if self.run.watched:
                warn(f"Recording has stopped, as {reason}. The command itself is not affected.")

    @contextlib.contextmanager
    def _carefully(self) -> Iterator[None]:
        """Turn a failure inside this block into the end of the recording, and not of the job."""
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
        """Return whether shared memory has filled markedly. Regular samples could miss full queues."""
        free = host.system.free_shared_memory_mib()
        if free is None or not self.run.memory or time.time() < self.run.memory[-1]["t"] + 0.3:
            return False
        grew = self._least_free_mib - free > max(32, self._taken_mib / 20)
        if grew:
            self._least_free_mib = free
        return grew

    def _why_not_written(self, error: OSError | None = None) -> str:
        """Return the likeliest reason why a record could not be written."""
        temporary = "labkit's folder in TMPDIR"
        run_folder = temporary if self.folder.parent == self.scratch else "the run's folder"
        for file, name in ((self.mailbox.path, temporary), (self.folder / "run.json", run_folder)):
            try:
                if shutil.disk_usage(file).free < host.MIB:
                    return f"the disk of {name} is full"
            except OSError:
                return f"{name} was removed"
        if error is not None and error.errno in (errno.ENOSPC, errno.EDQUOT):
            return f"the disk of {run_folder} is full"
        return f"a record could not be written ({error.strerror if error else 'no room, perhaps'})"

    def _read_events(self) -> None:
        """Read the whole lines that have been added to the event logs."""
        (self.folder / "run.json").stat()  # A script may empty the folder and leave it standing.
        for entry in os.scandir(self.folder):
            file = entry.path
            offset = self._offsets.get(entry.path, 0)
            probes = entry.name.startswith(channels.EVENT_LOG) and entry.name != LAST_EVENTS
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

    def _keep_snapshot(self, snapshot: Snapshot) -> None:
        """Record a silence, with each process's stack and each loader's progress."""
        now = time.time()
        self._next_sample = 0
        self._add([snapshot.silence.record(os.getpid(), now)])
        for pid, stack in snapshot.stacks.items():
            stack.batch = self._progress.batch_of(pid)
            self._add([stack.record(pid, now)])
        self._add(self._progress.records())

    def _add(self, records: list[dict[str, Any]]) -> None:
        """Add the recorder's own events to the run."""
        self.run.events += records
        for record in records:
            self._bytes += folders.append(self.folder / LAST_EVENTS, record)

    def _serve_holds(self, root: psutil.Process) -> None:
        """Take a sample for each hold at which the ranks have arrived, and let latecomers pass."""
        for hold, arrived in list(self._holds.items()):
            if hold in self._served:
                self._release(hold)
            elif self._may_measure(arrived):
                self._served.add(hold)
                detailed = hold.last or len(self._served) <= HOLDS_WITH_COMPONENTS
                self._sample(root, hold, detailed)

    def _release(self, hold: _Hold) -> None:
        for event in self._holds.pop(hold):
            with contextlib.suppress(OSError):
                (self.scratch / channels.HOLD.format(pid=event.pid)).rmdir()

    def _sample(
        self, root: psutil.Process, hold: _Hold | None = None, detailed: bool = False
    ) -> None:
        """Read every process under `root`, and decide when to do so again.

        A `detailed` sample also has the components of each process's memory.
        """
        cpu_before = time.thread_time()
        # During a hold the job's cores are idle, and the kernel does most of a reading's work.
        map_each: Any = _map_in_threads if hold else map
        sample = self._read_processes(root, map_each, at_hold=hold is not None)
        maps = {}
        if detailed and not self._gaps:
            pids = list(sample["processes"])
            maps = dict(zip(pids, map_each(memory.smaps, map(int, pids)), strict=True))
        if self.run.meta["gpu_before"]["devices"]:
            sample["gpu"] = gpu.keeping_only(
                sample["processes"].keys() - self.strangers, gpu.read()
            )
        if hold:  # The ranks need not wait while the maps are parsed.
            sample["hold"] = hold.loader, hold.epoch
            self._release(hold)
        if maps:
            sample["components"] = {pid: memory.components(text) for pid, text in maps.items()}
        is_steady = abs(total(sample).taken - self._taken_mib) < self._taken_mib / 20
        self._taken_mib = total(sample).taken
        if self._bytes < MAX_BYTES and sample["processes"]:
            self.run.memory.append(sample)
            self._bytes += folders.append(self.folder / "memory.jsonl", sample)
        # Sampling takes a small share of one core, and thins out over time.
        cost_s = time.thread_time() - cpu_before
        age_s = sample["t"] - self.run.meta["began"]
        rest_s = cost_s * self.rest_ratio
        if is_steady and self.run.watched and self.listens:
            rest_s = max(rest_s, min(10, 4 * rest_s))
        self._next_sample = time.time() + max(0.2, rest_s, age_s / 100)

    def _read_processes(self, root: psutil.Process, map_each: Any, at_hold: bool) -> Sample:
        """Return the host memory of every process under `root`, and what any new ones are."""
        sample: Sample = {"t": time.time(), "processes": {}}
        kills = host.system.kills_for_memory()
        self.family = {process.pid: process for process in descendants(root)}
        readings = list(map_each(lambda pid: memory.read(pid, self._gaps), self.family))
        for (pid, process), reading in zip(self.family.items(), readings, strict=True):
            if reading is not None:
                sample["processes"][str(pid)] = reading.figures
                self._kills_by_pid[pid] = kills
            if self.processes.get(pid) != process or at_hold or not self._ready:
                self.processes[pid] = process
                with contextlib.suppress(*GONE):
                    kind_and_parent = kind_of(process), process.ppid()
                    sample.setdefault("kinds", {})[str(pid)] = kind_and_parent
        if not host.system.shows_others_uss:
            figures = figures_in(sample)
            patience_s = 2 if at_hold and self.readers else 0.2
            for pid, uss in self._own_memory.ask_and_wait(figures, patience_s).items():
                sample["processes"][str(pid)] = figures[pid]._replace(uss=round(uss / host.MIB, 2))
        if not self._gaps:
            sample["queued"], sample["unmapped"] = memory.in_transit(readings, self.workers)
        return sample

    def _note(self, record: dict[str, Any]) -> None:
        """Add one of the probe's events to the run, and act on it."""
        self.run.events.append(record)
        kind = events.KINDS.get(record["event"])
        if kind in (events.JoinedGroup, events.Loader, events.WorkerReady):
            self.listener.progress()
        if kind is events.Hold:
            hold = typed(record, events.Hold, self.folder)
            self._holds.setdefault(_Hold(hold.loader, hold.epoch, hold.last), []).append(hold)
        elif kind is events.EpochState and record["batches"] > 1 and not self._under_way:
            self._under_way = True
            self._next_sample = 0  # The queues have had time to fill.
        elif kind is events.Loader:
            self._progress.open(record["pid"])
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
        """Return whether all ranks have arrived and no worker is still importing, or time is up."""
        waited = time.time() - arrived[0].t
        together = len(arrived) >= (self.readers or len(self._ranks))
        workers = {pid for event in arrived for pid in event.workers}
        if self.readers is None:
            return together or waited > 0.1
        importing = any(map(pid_alive, workers - self._ready))  # A dead one will never be ready.
        return (together or waited > 2) and (not importing or waited > 240)


def _map_in_threads(function: Callable[[Any], Any], items: Iterable[Any]) -> list[Any]:
    with ThreadPoolExecutor(4) as pool:
        return list(pool.map(function, items))
