"""Keeps a run folder's summary.csv up to date, without loading the runs that it already lists."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from labkit.analysis import summary_csv
from labkit.analysis.tables import Tables, columns, rows
from labkit.errors import Unreadable, warn
from labkit.host.files import write_text
from labkit.records import folders
from labkit.records.run import Run


def update(folder: Path, runs: Iterable[Run]) -> None:
    """`runs` are at hand already. The work is done by now, so no trouble here is an error."""
    file, fresh = folder / "summary.csv", {run.id: run for run in runs}
    try:
        listed = {row["run_id"]: row for row in summary_csv.read(file)}
        written = file.stat().st_mtime
    except (OSError, Unreadable):
        listed, written = {}, 0
    table = []
    try:
        for place, meta in folders.survey(folder):
            name = meta["run_id"]
            if name in fresh:
                table.append(_row(fresh[name]))
            elif name in listed and all(f.stat().st_mtime <= written for f in place.iterdir()):
                table.append(listed[name])
            elif not folders.is_live(meta):
                try:
                    table.append(_row(folders.read(place)))
                except Unreadable as error:
                    folders.skip(error)
        if table:
            write_text(file, summary_csv.text(columns.frame("summary", table)))
    except (OSError, Unreadable) as error:
        if not any("incomplete" in run.meta for run in fresh.values()):  # That has been said.
            warn(f"{file} was not brought up to date: {error}")


def _row(run: Run) -> dict[str, Any]:
    return {"run_id": run.id, **columns.cells(Tables(run).all(rows.Summary)[0])}
