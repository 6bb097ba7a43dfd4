"""The run folder on disk: versioned JSON, never pickle. docs/format.md describes it."""

import json
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from labkit.errors import AlreadyExists, Unreadable
from labkit.host.files import StrPath, write_text
from labkit.records.run import Meta, Run, Sample, checked, damaged, up_to_date

FORMAT = 1
MARKER = "labkit.json"

AnyPath = Path | zipfile.Path


def claim(folder: StrPath) -> Path:
    """Make a folder for runs, or accept one that labkit made. Any other is left untouched."""
    path = Path(folder).expanduser().absolute()
    if path.exists() and not path.is_dir():
        raise AlreadyExists(f"{folder} is a file. Give a folder for the runs, new or empty.")
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    others = [entry.name for entry in path.iterdir() if not entry.name.startswith(".")]
    if (path / MARKER).exists():
        _read_json(path / MARKER)
    elif others:
        raise AlreadyExists(
            f"{folder} already holds other files, such as {others[0]}, and labkit will not write "
            "among them. Give a new or empty folder."
        )
    else:
        write_text(path / MARKER, json.dumps({"format": FORMAT}))
    return path


def write_meta(folder: Path, meta: Meta) -> None:
    write_text(folder / "run.json", json.dumps({**meta, "format": FORMAT}, indent=1))


def append(file: Path, record: Mapping[str, Any]) -> int:
    with file.open("a", encoding="utf-8") as log:
        return log.write(_line(record))


def write(run: Run, parent: Path) -> None:
    folder = parent / run.id
    folder.mkdir(mode=0o700, exist_ok=True)
    if (folder / "run.json").exists():
        return
    write_text(folder / "events.jsonl", "".join(map(_line, run.events)))
    write_text(folder / "memory.jsonl", "".join(map(_line, run.memory)))
    write_text(folder / "output.log", run.output)
    write_meta(folder, run.meta)


def find(path: AnyPath, depth: int = 4) -> list[AnyPath]:
    """The run folders at or below a path."""
    if (path / "run.json").exists():
        return [path]
    if (path / MARKER).exists():
        _read_json(path / MARKER)
    inside: list[AnyPath] = [entry for entry in path.iterdir() if entry.is_dir()] if depth else []
    return [found for entry in sorted(inside, key=str) for found in find(entry, depth - 1)]


def read(folder: AnyPath) -> Run:
    meta = checked(up_to_date(_read_json(folder / "run.json")), Meta, folder / "run.json")
    if Path(meta["run_id"]).name != meta["run_id"]:
        raise damaged(folder / "run.json", "its run_id is not the name of a folder")
    if meta["status"] == "running":
        meta["status"], meta["error"] = "cancelled", "The run was killed, or has not finished yet."
    logs = sorted((f for f in folder.iterdir() if f.name.startswith("events")), key=str)
    events = [event for log in logs for event in _read_lines(log, ("event", "pid", "t"))]
    memory, output = folder / "memory.jsonl", folder / "output.log"
    return Run(
        meta,
        events,
        checked(_read_lines(memory, ("t", "processes")), list[Sample], memory),
        output.read_bytes().decode(errors="replace") if output.exists() else "",
    )


def _line(record: Mapping[str, Any]) -> str:
    return json.dumps(record, separators=(",", ":")) + "\n"


def _read_json(file: AnyPath) -> dict[str, Any]:
    try:
        content = json.loads(file.read_bytes())
        newer = content["format"] > FORMAT
    except (ValueError, KeyError, TypeError):
        raise damaged(file, "it is not JSON with a format version") from None
    if newer:
        raise Unreadable(
            f"{file} has format version {content['format']}, and this labkit reads up to version "
            f"{FORMAT}. Upgrade labkit to open it."
        )
    return content


def _read_lines(file: AnyPath, keys: tuple[str, ...]) -> list[dict[str, Any]]:
    """Records, one per line. A last line that was cut short is dropped."""
    records = []
    lines = file.read_bytes().splitlines() if file.exists() else []
    for number, line in enumerate(lines, 1):
        try:
            record = json.loads(line)
        except ValueError:
            if number == len(lines):
                break
            record = None
        if not isinstance(record, dict) or any(key not in record for key in keys):
            raise damaged(file, f"line {number} is not a record")
        records.append(record)
    return records
