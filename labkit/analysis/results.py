"""Runs as tidy DataFrames, joined by `run_id`."""

import os
import zipfile
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import pandas as pd

from labkit.analysis import findings, folder_summary, summary_csv, verdict
from labkit.analysis.findings.evidence import Evidence
from labkit.analysis.tables import columns, rows
from labkit.analysis.tables.columns import COLUMNS, MEASURES, TEXT
from labkit.errors import (
    InvalidValue,
    NotFound,
    OutOfRange,
)
from labkit.experiment import SETTINGS, parse
from labkit.host.files import StrPath, to_write, write_text
from labkit.records import folders, nodes
from labkit.records.run import Run, damaged
from labkit.text import counted, nearest

if TYPE_CHECKING:
    from labkit.views.report import Report

R = TypeVar("R")
# Runs that agree on all of these are repeats of one another.
IDENTITY = [*(name for name in SETTINGS if name != "timeout_s"), "jobs_at_once", "command"]
IDENTITY += ["source", "host", "machine"]
_BY_USS = {"total_pss_mib": "total_uss_mib", "worker_private_anon_mib": "worker_uss_mib"}


class _Entry:
    """One run, with each table's rows computed when first asked for."""

    def __init__(self, run: Run) -> None:
        self.run = run

    def __getstate__(self) -> dict[str, Any]:
        return {"run": self.run}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.run = state["run"]

    @cached_property
    def evidence(self) -> Evidence:
        return Evidence(self.run)

    @cached_property
    def found(self) -> list[rows.Finding]:
        return findings.findings(self.evidence)

    def all(self, kind: type) -> list[Any]:
        if self.run.only_summary:
            return []
        return self.found if kind is rows.Finding else self.evidence.all(kind)

    def cells(self, name: str) -> list[dict[str, Any]]:
        if name == "summary" and self.run.only_summary:
            return [self.run.meta["summary"]]
        return [{"run_id": self.run.id, **columns.cells(r)} for r in self.all(rows.TABLES[name])]


class _Table(property):
    def __init__(self, name: str, doc: str) -> None:
        super().__init__(lambda results: results.table(name))
        self.__doc__ = doc

    if TYPE_CHECKING:

        def __get__(self, results: Any, owner: Any = None) -> pd.DataFrame: ...


class Results:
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
    spans = _Table("spans", "The first batches of an epoch: each wait, and each reading.")
    findings = _Table("findings", "One row per finding.")

    def __init__(self, runs: Iterable[Run | _Entry] = ()) -> None:
        entries = [run if isinstance(run, _Entry) else _Entry(run) for run in runs]
        self._entries = list({entry.run.id: entry for entry in entries}.values())
        self._tables: dict[str, pd.DataFrame] = {}

    @property
    def runs(self) -> list[Run]:
        """The raw records."""
        return [entry.run for entry in self._entries]

    def table(self, name: str) -> pd.DataFrame:
        if name not in COLUMNS:
            raise InvalidValue(f"There is no table {name!r}. {nearest(name, COLUMNS)}")
        if name not in self._tables:
            cells = (row for entry in self._entries for row in entry.cells(name))
            self._tables[name] = columns.frame(name, cells)
        return self._tables[name]

    def rows(self, kind: type[R]) -> list[R]:
        """A table as typed rows. `labkit.analysis.tables.rows` has the kinds."""
        return [row for entry in self._entries for row in entry.all(kind)]

    def unchecked(self) -> dict[str, str]:
        """The findings that the last run could not show, each with the reason."""
        if not self._entries or self._entries[-1].run.only_summary:
            return dict.fromkeys(findings.CHECKS, "a summary holds no evidence")
        return findings.unchecked(self._entries[-1].evidence)

    def judged(self) -> verdict.Judged | None:
        """The last run's evidence and findings. A row of a summary.csv has none."""
        entry = self._entries[-1]
        return None if entry.run.only_summary else verdict.Judged(entry.evidence, entry.found)

    def __getstate__(self) -> dict[str, Any]:
        return {"_entries": self._entries}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._entries, self._tables = state["_entries"], {}

    def __len__(self) -> int:
        return len(self._entries)

    def __iter__(self) -> Iterator["Results"]:
        return (Results([entry]) for entry in self._entries)

    def __getitem__(self, position: int | slice) -> "Results":
        if isinstance(position, slice):
            return Results(self._entries[position])
        if not -len(self) <= position < len(self):
            raise OutOfRange(f"There is no run {position} among {counted(len(self), 'run')}.")
        return Results([self._entries[position]])

    def __add__(self, other: "Results") -> "Results":
        return Results([*self._entries, *other._entries])

    def where(self, **values: Any) -> "Results":
        """The runs whose summary has these values, such as `where(start_method="fork")`."""
        self._check_columns(*values)
        wanted = {k: parse(k, v) if k in SETTINGS else v for k, v in values.items()}
        return Results(
            entry
            for entry in self._entries
            if all(entry.cells("summary")[0].get(k) == v for k, v in wanted.items())
        )

    def value(self, column: str) -> float:
        """The median of a summary column. If no run has it, the error says why."""
        self._check_columns(column)
        known = self.summary[column].dropna()
        if known.empty:
            raise InvalidValue(f"{column} was not measured: {self.why_missing(column)}.")
        return float(known.median())

    def why_missing(self, column: str) -> str | None:
        """Why a summary column has gaps, or None if it has none."""
        self._check_columns(column)
        if not self._entries:
            return "there are no runs"
        lines = [line.partition(": ") for text in self._texts("missing") for line in text]
        reasons = [why for names, _, why in lines if column in names.split(", ")]
        return "; ".join(dict.fromkeys(reasons)) or None

    def nearest_figure(self, column: str) -> str:
        """That column, or the one by USS if more runs have it, as on macOS and Windows."""
        self._check_columns(column)
        other = _BY_USS.get(column, column)
        return other if self.summary[other].count() > self.summary[column].count() else column

    def varying(self) -> list[str]:
        """The settings in which the runs differ."""
        return [name for name in IDENTITY if self.summary[name].nunique(dropna=False) > 1]

    def medians(self, *columns: str) -> pd.DataFrame:
        """One row per setting, with the median over its successful repeats."""
        for column in columns:
            if COLUMNS["summary"].get(column, TEXT) == TEXT:
                raise InvalidValue(f"There is no figure {column!r}. {nearest(column, MEASURES)}")
        good = self.summary[self.summary["status"] == "ok"]
        groups = good.groupby(self.varying() or ["status"], dropna=False, sort=False)
        return groups[list(columns or MEASURES)].median()

    @property
    def notes(self) -> list[str]:
        """What to know when reading the figures, including repeats that disagree."""
        notes = [line for text in self._texts("notes") for line in text]
        return [*dict.fromkeys(notes), *self.spread_warnings()]

    def spread_warnings(self) -> list[str]:
        """Runs of a watched script are no repeats: the script may have changed between them."""
        good = self.summary[(self.summary["status"] == "ok") & self.summary["command"].isna()]
        if len(good) < 2:
            return []
        varying, warnings = self.varying(), []
        for _, repeats in good.groupby(IDENTITY, dropna=False, sort=False):
            for column, floor in (("first_batch_s", 0.2), ("worker_uss_mib", 10)):
                low, middle, high = repeats[column].quantile([0, 0.5, 1])
                if high - low > max(floor, 0.3 * middle):
                    which = ", ".join(f"{name}={repeats[name].iloc[0]}" for name in varying)
                    warnings.append(
                        f"{column} ranges from {low:.3g} to {high:.3g} over {len(repeats)} repeats"
                        f"{which and f' of {which}'}, which is too wide to trust. Close other "
                        "programs, or use more repeats."
                    )
        return warnings

    def save(self, folder: StrPath) -> None:
        """Add these runs to a folder that `labkit.load` reads."""
        if any(run.only_summary for run in self.runs):
            raise InvalidValue("Runs read from a summary.csv have no raw record. Use to_csv(file).")
        path = folders.claim(folder)
        for run in self.runs:
            folders.write(run, path)
        folder_summary.update(path, self.runs)

    def to_csv(self, file: StrPath) -> None:
        """Write `summary` so that a spreadsheet shows text as text and `labkit.load` reads it."""
        write_text(to_write(file), summary_csv.text(self.summary))

    def _check_columns(self, *names: str) -> None:
        for name in names:
            if name not in self.summary:
                raise InvalidValue(f"There is no column {name!r}. {nearest(name, self.summary)}")

    def _texts(self, column: str) -> list[list[str]]:
        return [text.splitlines() for text in self.summary[column].dropna()]

    def __repr__(self) -> str:
        from labkit.views import overview

        if len(self) == 1 and self.runs[0].watched:
            return repr(self.report())
        return overview.as_text(self)

    def _repr_html_(self) -> str:
        from labkit.views import overview

        if len(self) == 1 and self.runs[0].watched:
            return self.report()._repr_html_()
        return overview.as_html(self)

    def report(self) -> "Report":
        """The findings with their fixes, and the pictures. See `labkit.report`."""
        from labkit.views.report import Report

        return Report(self)


def load(*paths: StrPath | Iterable[StrPath]) -> Results:
    """Read run folders, zip files of them and summary.csv files into one `Results`.

    With several paths, `source` says which one each run came from. The folders of one job's nodes
    become one run.
    """
    flat = [
        p for given in paths for p in ([given] if isinstance(given, str | os.PathLike) else given)
    ]
    if not flat:
        raise InvalidValue("There is nothing to load. Give a run folder or a summary.csv.")
    places = [Path(os.path.abspath(os.path.expanduser(path))) for path in flat]
    common = Path(os.path.commonpath(places)) if len({p.anchor for p in places}) == 1 else None
    runs = []
    for place in places:
        for run in _read(place):
            if len(set(places)) > 1:
                name = place.relative_to(common) if common and place != common else place
                source = name.as_posix().removesuffix("/summary.csv")
                run.meta["source"] = source
                if run.only_summary:
                    run.meta["summary"]["source"] = source
            runs.append(run)
    runs.sort(key=lambda run: (run.only_summary, run.meta.get("began", 0)))
    whole = {run.id: run for run in runs if not run.only_summary}
    rows_only = [run for run in runs if run.id not in whole]
    return Results([*nodes.merge(list(whole.values())), *rows_only])


def _read(path: Path) -> list[Run]:
    if not path.exists():
        raise NotFound(f"{path} does not exist. Give a folder that was written with out=.")
    if path.is_file() and path.suffix.lower() != ".zip":
        rows = summary_csv.read(path)
        return [Run.from_summary(row) for row in rows]
    if path.is_file():
        try:
            with zipfile.ZipFile(path) as archive:
                runs = [folders.read(folder) for folder in folders.find(zipfile.Path(archive))]
        except zipfile.BadZipFile as error:
            raise damaged(path, str(error)) from None
    else:
        found = folders.find(path)
        runs = [folders.read(folder) for folder in found]
        parents = [Path(str(folder)).parent for folder in found]
        for run, parent in zip(runs, parents, strict=True):
            if len(set(parents)) > 1:  # A folder of learners' folders.
                run.meta["source"] = Path(os.path.relpath(parent, path)).as_posix()
        if not runs and (path / "summary.csv").exists():
            return _read(path / "summary.csv")
    if not runs:
        raise NotFound(f"{path} holds no labkit runs. Give a folder written with out=.")
    return runs
