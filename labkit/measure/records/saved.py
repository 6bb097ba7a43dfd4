"""Finds and reads saved runs, in folders and in zip files."""

import json
import time
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from labkit.errors import Unreadable, warn
from labkit.measure.host import machine
from labkit.measure.host.tree import GONE, alive
from labkit.measure.records.folders import MARKER, SCRIPT, AnyPath, read_json
from labkit.measure.records.run import CUT_SHORT, Meta, Run, Sample, checked, damaged
from labkit.measure.records.upgrade import upgrade, upgrade_meta

SILENT_S = 300


def find(path: AnyPath, depth: int = 4) -> list[AnyPath]:
    """Return the run folders at or below a path."""
    if (path / "run.json").exists():
        return [path]
    if (path / MARKER).exists():
        read_json(path / MARKER)
    inside: list[AnyPath] = [entry for entry in path.iterdir() if entry.is_dir()] if depth else []
    return [found for entry in sorted(inside, key=str) for found in find(entry, depth - 1)]


class Saved(NamedTuple):
    folder: Path
    meta: Meta


def list_runs(folder: Path) -> list[Saved]:
    """Return the runs directly in a folder, oldest first, from their metadata alone."""
    found = []
    for file in folder.glob("*/run.json"):
        try:
            found.append(Saved(file.parent, _read_meta(file)))
        except (Unreadable, OSError) as error:
            skip(error)
    return sorted(found, key=lambda saved: saved.meta["began"])


def skip(error: Exception) -> None:
    warn(f"An older run was left out. {error}")


def is_live(meta: Meta) -> bool:
    """Return whether a run may still be going on. One on another machine gets the benefit of the doubt."""
    if meta["status"] != "running":
        return False
    try:
        if meta["machine"]["host"] != machine.describe()["host"]:
            return True
        owner = psutil.Process(meta["owner"])
        return alive(owner) and owner.create_time() < meta["began"] + 2  # A pid may be reused.
    except (KeyError, *GONE):
        return False


def _goes_on(meta: Meta) -> bool:
    """Return whether a run is still being recorded. On another machine, it must have been lately."""
    if meta["machine"]["host"] == machine.describe()["host"]:
        return is_live(meta)
    age_s = meta.get("so_far", (0, 0))[0]
    return time.time() < meta["began"] + age_s + max(SILENT_S, age_s / 20)


def read(folder: AnyPath) -> Run:
    """Return the run in a folder. One that was cut short has what is left of it, and is incomplete."""
    meta = _read_meta(folder / "run.json")
    torn = meta["status"] == "running" or "incomplete" in meta  # A full disk cuts any line.
    if meta["status"] == "running" and not _goes_on(meta):
        meta["status"] = "cancelled"
        meta["error"] = "The run was killed."
        meta["incomplete"] = "its end was never written"
    logs = sorted((f for f in folder.iterdir() if f.name.startswith("events")), key=str)
    memory = folder / "memory.jsonl"
    events = [
        event for log in logs for event in _read_lines(log, ("event", "pid", "t"), meta, torn)
    ]
    samples = checked(_read_lines(memory, ("t", "processes"), meta, torn), list[Sample], memory)
    if len(events) + len(samples) < meta.get("records", 0):
        meta.setdefault("incomplete", CUT_SHORT)
    return upgrade(Run(meta, events, samples, _text(folder / "output.log"), _text(folder / SCRIPT)))


def _text(file: AnyPath) -> str:
    return file.read_bytes().decode(errors="replace") if file.exists() else ""


def _read_meta(file: AnyPath) -> Meta:
    meta = checked(upgrade_meta(read_json(file)), Meta, file)
    if Path(meta["run_id"]).name != meta["run_id"]:
        raise damaged(file, "its run_id is not the name of a folder")
    return meta


def _read_lines(
    file: AnyPath, keys: tuple[str, ...], meta: Meta, torn: bool
) -> list[dict[str, Any]]:
    """Return records, one per line. A last line that was cut short is dropped, and noted in `meta`."""
    records = []
    lines = file.read_bytes().splitlines() if file.exists() else []
    for number, line in enumerate(lines, 1):
        try:
            record = json.loads(line)
        except ValueError:
            if meta["status"] == "running" and number == len(lines):
                continue  # It is being written.
            if torn or number == len(lines):
                meta.setdefault("incomplete", CUT_SHORT)
                continue
            record = None
        if not isinstance(record, dict) or any(key not in record for key in keys):
            raise damaged(file, f"line {number} is not a record")
        records.append(record)
    return records
