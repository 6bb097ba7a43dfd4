"""Reads the ranks' progress tables, which say how far each loader got even after a hang or a kill."""

import contextlib
from pathlib import Path
from typing import Any, BinaryIO

from labkit.probe import channels, events


class ProgressTables:
    def __init__(self, scratch: Path) -> None:
        self.scratch = scratch
        self.files: dict[int, BinaryIO] = {}  # By pid.

    def open(self, pid: int) -> None:
        """Open a rank's table. That must be done while it lives, since on Linux it is its own memory."""
        file = self.scratch / channels.PROGRESS.format(pid=pid)
        with contextlib.suppress(OSError):
            if pid not in self.files and file.stat().st_size == channels.PROGRESS_BYTES:
                self.files[pid] = file.open("rb", buffering=0)

    def records(self, pids: list[int] | None = None) -> list[dict[str, Any]]:
        """Return a `Progress` record for each loader of these ranks, or of all ranks."""
        found = []
        for pid in self.files if pids is None else pids:
            self.files[pid].seek(0)
            rows = channels.LOADER_ROW.iter_unpack(self.files[pid].read(channels.ROWS_BYTES))
            found += [events.Progress(*counts).record(pid, t) for *counts, t in rows if t]
        return found

    def close(self, pids: list[int]) -> list[dict[str, Any]]:
        """Close the tables of these ranks, and return their last records."""
        last = self.records(pids)
        for pid in pids:
            self.files.pop(pid).close()
        return last

    def batch_of(self, worker_pid: int) -> events.Batch | None:
        """Return the last batch that a worker of any rank began."""
        for file in self.files.values():
            file.seek(channels.slot_of(worker_pid).start)
            if batch := channels.batch_in(file.read(channels.SLOT_BYTES), worker_pid):
                return batch
        return None
