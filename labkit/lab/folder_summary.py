"""Keeps a run folder's summary.csv up to date, without loading the runs that it already lists."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from labkit.errors import Unreadable, warn
from labkit.lab import summary_csv
from labkit.measure.host.files import write_text
from labkit.measure.records import saved
from labkit.measure.records.run import Run
from labkit.measure.tables import columns
from labkit.measure.tables.tables import Tables
from labkit.measure.tables.trace import Trace


def update(folder: Path, runs: Iterable[Run]) -> None:
    """Write the folder's summary.csv, with a row for each of its runs. A failure is only a warning.

    `runs` need not be loaded again, and nor do those that have not changed since it was written.
    """
    file = folder / "summary.csv"
    fresh = {run.id: run for run in runs}
    try:
        listed = {row["run_id"]: row for row in summary_csv.read(file)}
        written_at = file.stat().st_mtime
    except (OSError, Unreadable):
        listed = {}
        written_at = 0
    table = []
    try:
        for run_folder, meta in saved.list_runs(folder):
            name = meta["run_id"]
            if name in fresh:
                table.append(_row(fresh[name]))
            elif name in listed and all(
                f.stat().st_mtime <= written_at for f in run_folder.iterdir()
            ):
                table.append(listed[name])
            elif not saved.is_live(meta):
                try:
                    table.append(_row(saved.read(run_folder)))
                except Unreadable as error:
                    saved.skip(error)
        if table:
            write_text(file, summary_csv.text(columns.frame("summary", table)))
    except (OSError, Unreadable) as error:
        # If recording failed too, the user has had a warning with the cause.
        if not any("incomplete" in run.meta for run in fresh.values()):
            warn(f"{file} was not brought up to date: {error}")


def _row(run: Run) -> dict[str, Any]:
    return Tables(Trace(run)).summary_cells()
