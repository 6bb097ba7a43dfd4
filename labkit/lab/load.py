"""`load`: saved runs as `Results`."""

import os
import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any, cast

from labkit.errors import InvalidValue, NotFound
from labkit.lab import summary_csv
from labkit.lab.results import Results
from labkit.measure.host.files import StrPath
from labkit.measure.records import nodes, saved
from labkit.measure.records.run import Meta, Run, damaged
from labkit.measure.records.upgrade import upgrade_summary


def load(*paths: StrPath | Iterable[StrPath]) -> Results:
    """Read run folders, zip files of them and summary.csv files into one `Results`.

    With several paths, `source` says which one each run came from. The folders of one job's nodes
    become one run.
    """
    places = []
    for given in paths:
        several = [given] if isinstance(given, str | os.PathLike) else given
        places += [Path(os.path.abspath(os.path.expanduser(path))) for path in several]
    if not places:
        raise InvalidValue("There is nothing to load. Give a run folder or a summary.csv.")
    runs = []
    for place in places:
        for run in _read(place):
            if len(set(places)) > 1:
                run.meta["source"] = _short_name(place, places)
                if run.only_summary:
                    run.meta["summary"]["source"] = run.meta["source"]
            runs.append(run)
    runs.sort(key=lambda run: (run.only_summary, run.meta.get("began", 0)))
    whole = {run.id: run for run in runs if not run.only_summary}
    rows_only = [run for run in runs if run.id not in whole]
    return Results([*nodes.merge(list(whole.values())), *rows_only])


def _short_name(place: Path, places: list[Path]) -> str:
    """Return a path without the start that it shares with the others."""
    if len({other.anchor for other in places}) == 1:  # On Windows, drives share nothing.
        common = Path(os.path.commonpath(places))
        place = place if place == common else place.relative_to(common)
    return place.as_posix().removesuffix("/summary.csv")


def _read(path: Path) -> list[Run]:
    """Return the runs in a folder, a zip file or a summary.csv."""
    if not path.exists():
        raise NotFound(f"{path} does not exist. Give a folder that was written with out=.")
    if path.is_file() and path.suffix.lower() != ".zip":
        return [_from_summary(row) for row in summary_csv.read(path)]
    if path.is_file():
        try:
            with zipfile.ZipFile(path) as archive:
                runs = [saved.read(folder) for folder in saved.find(zipfile.Path(archive))]
        except zipfile.BadZipFile as error:
            raise damaged(path, str(error)) from None
    else:
        found = saved.find(path)
        runs = [saved.read(folder) for folder in found]
        parents = [Path(str(folder)).parent for folder in found]
        for run, parent in zip(runs, parents, strict=True):
            if len(set(parents)) > 1:  # A folder of learners' folders.
                run.meta["source"] = Path(os.path.relpath(parent, path)).as_posix()
        if not runs and (path / "summary.csv").exists():
            return _read(path / "summary.csv")
    if not runs:
        raise NotFound(f"{path} holds no labkit runs. Give a folder written with out=.")
    return runs


def _from_summary(row: dict[str, Any]) -> Run:
    meta = {"mode": "summary", "run_id": row["run_id"], "summary": upgrade_summary(row)}
    return Run(cast(Meta, meta))
