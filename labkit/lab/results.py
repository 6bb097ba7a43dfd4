"""Runs as tidy DataFrames, joined by `run_id`."""

from collections.abc import Iterable, Iterator
from importlib import import_module
from typing import TYPE_CHECKING, Any, TypeVar

import pandas as pd

from labkit.errors import InvalidValue, OutOfRange
from labkit.experiment import SETTINGS, parse
from labkit.measure.host.files import StrPath, to_write, write_text
from labkit.measure.records import folders
from labkit.measure.records.run import Run
from labkit.measure.tables import columns, rows
from labkit.measure.tables.columns import COLUMNS, MEASURES, TEXT
from labkit.measure.tables.tables import Tables
from labkit.measure.tables.trace import Trace
from labkit.text import check_choice, counted
from labkit.views.blocks import Block, Shown

if TYPE_CHECKING:
    from labkit.diagnose.report import Report

R = TypeVar("R")
# Runs that agree on all of these are repeats of one another.
IDENTITY = [*(name for name in SETTINGS if name != "timeout_s"), "jobs_at_once", "command"]
IDENTITY += ["source", "host", "machine"]
_BY_USS = {"total_pss_mib": "total_uss_mib", "worker_private_anon_mib": "worker_uss_mib"}


class _Table(property):
    def __init__(self, name: str, doc: str) -> None:
        super().__init__(lambda results: results.table(name))
        self.__doc__ = doc

    if TYPE_CHECKING:

        def __get__(self, results: Any, owner: Any = None) -> pd.DataFrame: ...


class Results(Shown):
    """The tables of one or more runs. What could not be measured is missing: see `why_missing`."""

    summary = _Table("summary", "One row per run.")
    startup = _Table("startup", "One row per rank, loader and epoch.")
    workers = _Table("workers", "One row per worker, with the phases of its start-up.")
    epochs = _Table("epochs", "Batches, samples and loss per rank, loader and epoch.")
    samples = _Table("samples", "One row per sample read. Large epochs keep every `stride`th id.")
    processes = _Table("processes", "One row per process.")
    memory = _Table("memory", "One row per process and moment.")
    components = _Table("components", "What holds each process's memory.")
    stages = _Table("stages", "What each stage of a process's life added to its RSS.")
    gpus = _Table("gpus", "One row per process and GPU on which it has a context.")
    lines = _Table("lines", "The lines that reading batches spends its time in.")
    reading = _Table("reading", "The stages of reading a batch, such as each transform.")
    spans = _Table("spans", "The first batches of an epoch: each wait, and each reading.")
    findings = _Table("findings", "One row per finding.")

    def __init__(self, runs: Iterable[Run | Tables] = ()) -> None:
        each = [run if isinstance(run, Tables) else Tables(Trace(run)) for run in runs]
        self._runs = list({tables.run.id: tables for tables in each}.values())
        self._frames: dict[str, pd.DataFrame] = {}

    @property
    def runs(self) -> list[Run]:
        """The raw records."""
        return [tables.run for tables in self._runs]

    def table(self, name: str) -> pd.DataFrame:
        """Return a table by its name."""
        check_choice("table", name, COLUMNS)
        if name not in self._frames:
            self._frames[name] = columns.frame(name, self._cells(name))
        return self._frames[name]

    def _cells(self, name: str) -> Iterator[dict[str, Any]]:
        """Yield each row of a table, by column."""
        for tables in self._runs:
            if name == "summary":
                yield tables.summary_cells()
                continue
            found: list[Any] = Results([tables]).rows(rows.TABLES[name])
            for row in found:
                yield {"run_id": tables.run.id, **columns.cells(row)}

    def rows(self, kind: type[R]) -> list[R]:
        """Return a table as typed rows. `labkit.measure.tables.rows` has the kinds."""
        if kind is rows.Finding and self._runs:
            return self.report().findings()  # type: ignore[return-value]
        return [row for tables in self._runs for row in tables.all(kind)]

    def unchecked(self) -> dict[str, str]:
        """Return the findings that the last run could not show, each with the reason."""
        return self.report().unchecked()

    def __len__(self) -> int:
        return len(self._runs)

    def __iter__(self) -> Iterator["Results"]:
        return (Results([tables]) for tables in self._runs)

    def __getitem__(self, position: int | slice) -> "Results":
        if isinstance(position, slice):
            return Results(self._runs[position])
        if not -len(self) <= position < len(self):
            raise OutOfRange(f"There is no run {position} among {counted(len(self), 'run')}.")
        return Results([self._runs[position]])

    def __add__(self, other: "Results") -> "Results":
        return Results([*self._runs, *other._runs])

    def where(self, **values: Any) -> "Results":
        """Return the runs whose summary has these values, such as `where(start_method="fork")`."""
        self._check_columns(*values)
        wanted = {k: parse(k, v) if k in SETTINGS else v for k, v in values.items()}
        return Results(run for run in self._runs if wanted.items() <= run.summary_cells().items())

    def value(self, column: str) -> float:
        """Return the median of a summary column. If no run has it, the error says why."""
        self._check_columns(column)
        known = self.summary[column].dropna()
        if known.empty:
            raise InvalidValue(f"{column} was not measured: {self.why_missing(column)}.")
        return float(known.median())

    def why_missing(self, column: str) -> str | None:
        """Return why a summary column has gaps, or None if it has none."""
        self._check_columns(column)
        if not self._runs:
            return "there are no runs"
        lines = [line.partition(": ") for text in self._texts("missing") for line in text]
        reasons = [why for names, _, why in lines if column in names.split(", ")]
        return "; ".join(dict.fromkeys(reasons)) or None

    def nearest_figure(self, column: str) -> str:
        """Return that column, or the one by USS if more runs have it, as on macOS and Windows."""
        self._check_columns(column)
        other = _BY_USS.get(column, column)
        return other if self.summary[other].count() > self.summary[column].count() else column

    def varying(self) -> list[str]:
        """Return the settings in which the runs differ."""
        summary = self.summary
        found = []
        for name in IDENTITY:
            # A user's script has only the settings that were seen. Its others are unknown.
            unknown = summary["command"].notna() & summary[name].isna() & (name in SETTINGS)
            if summary.loc[~unknown, name].nunique(dropna=False) > 1:
                found.append(name)
        return found

    def script(self) -> str:
        """Return the text of the script that the last run ran."""
        if not (self._runs and self.runs[-1].script):
            raise InvalidValue(
                "No script was kept with this run. Only experiments have one, and not those that "
                "an earlier release of labkit made, such as the lessons' recordings from a GPU."
            )
        return self.runs[-1].script

    def medians(self, *columns: str) -> pd.DataFrame:
        """Return one row per setting, with the median over its successful repeats."""
        for column in columns:
            if COLUMNS["summary"].get(column, TEXT) == TEXT:
                check_choice("figure", column, MEASURES)
        good = self.summary[self.summary["status"] == "ok"]
        groups = good.groupby(self.varying() or ["status"], dropna=False, sort=False)
        return groups[list(columns or MEASURES)].median()

    @property
    def notes(self) -> list[str]:
        """What to know when reading the figures, including repeats that disagree."""
        notes = [line for text in self._texts("notes") for line in text]
        return [*dict.fromkeys(notes), *self._spread_warnings()]

    def _spread_warnings(self) -> list[str]:
        """Return a warning for each figure on which the repeats of an experiment disagree.

        Runs of a watched script are no repeats: the script may have changed between them.
        """
        good = self.summary[(self.summary["status"] == "ok") & self.summary["command"].isna()]
        if len(good) < 2:
            return []
        varying = self.varying()
        warnings = []
        for _, repeats in good.groupby(IDENTITY, dropna=False, sort=False):
            settings = ", ".join(f"{name}={repeats[name].iloc[0]}" for name in varying)
            of_settings = f" of {settings}" if settings else ""
            for column, least_spread in (("first_batch_s", 0.2), ("worker_uss_mib", 10)):
                low, middle, high = repeats[column].quantile([0, 0.5, 1])
                if high - low > max(least_spread, 0.3 * middle):
                    warnings.append(
                        f"{column} ranges from {low:.3g} to {high:.3g} over {len(repeats)} repeats"
                        f"{of_settings}, which is too wide to trust. Close other programs, or use "
                        "more repeats."
                    )
        return warnings

    def save(self, folder: StrPath) -> None:
        """Add these runs to a folder that `labkit.load` reads."""
        from labkit.lab import folder_summary

        if any(run.only_summary for run in self.runs):
            raise InvalidValue("Runs read from a summary.csv have no raw record. Use to_csv(file).")
        path = folders.claim(folder)
        for run in self.runs:
            folders.write(run, path)
        folder_summary.update(path, self.runs)

    def to_csv(self, file: StrPath) -> None:
        """Write `summary` so that a spreadsheet shows text as text and `labkit.load` reads it."""
        from labkit.lab import summary_csv

        write_text(to_write(file), summary_csv.text(self.summary))

    def _check_columns(self, *names: str) -> None:
        for name in names:
            check_choice("column", name, self.summary)

    def _texts(self, column: str) -> list[list[str]]:
        return [text.splitlines() for text in self.summary[column].dropna()]

    def _blocks(self) -> Iterable[Block]:
        from labkit.lab import overview

        if len(self) == 1 and self.runs[0].watched:
            return self.report()._blocks()
        return overview.blocks(self)

    def report(self) -> "Report":
        """Return the findings with their fixes, and the pictures. See `labkit.report`."""
        # This is the lab's one door to diagnosis, which is not loaded until a user asks for it.
        return import_module("labkit.diagnose.report").Report(self)
