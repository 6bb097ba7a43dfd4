"""The run folder on disk: versioned JSON, never pickle. docs/format.md describes it."""

import json
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import psutil

from labkit.errors import AlreadyExists, Unreadable, warn
from labkit.host import machine
from labkit.host.files import StrPath, check_writable, make_folder, write_text
from labkit.host.tree import GONE, alive
from labkit.records.run import Meta, Run, Sample, checked, damaged, up_to_date

FORMAT = 1
MARKER = "labkit.json"
_CUT = "its files have been cut short"

AnyPath = Path | zipfile.Path


def claim(folder: StrPath) -> Path:
    """Make a folder for runs, or accept one that labkit made. Any other is left untouched."""
    path = Path(folder).expanduser().absolute()
    if path.exists() and not path.is_dir():
        raise AlreadyExists(f"{folder} is a file. Give a folder for the runs, new or empty.")
    check_writable(path)
    make_folder(path)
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


def survey(folder: Path) -> list[tuple[Path, Meta]]:
    """The runs directly in a folder, oldest first, from their metadata alone."""
    found = []
    for file in folder.glob("*/run.json"):
        try:
            found.append((file.parent, _read_meta(file)))
        except (Unreadable, OSError) as error:
            skip(error)
    return sorted(found, key=lambda pair: pair[1]["began"])


def skip(error: Exception) -> None:
    warn(f"An older run was left out. {error}")


def is_live(meta: Meta) -> bool:
    """Whether a run may still be going on. One on another machine gets the benefit of the doubt."""
    if meta["status"] != "running":
        return False
    try:
        return meta["machine"]["host"] != machine.describe()["host"] or (
            alive(owner := psutil.Process(meta["owner"]))
            and owner.create_time() < meta["began"] + 2
        )
    except (KeyError, *GONE):
        return False


def read(folder: AnyPath) -> Run:
    meta = _read_meta(folder / "run.json")
    torn = meta["status"] == "running" or "incomplete" in meta  # A full disk cuts any line.
    if meta["status"] == "running":
        meta["status"], meta["error"] = "cancelled", "The run was killed, or has not finished yet."
        meta["incomplete"] = "its end was never written"
    logs = sorted((f for f in folder.iterdir() if f.name.startswith("events")), key=str)
    memory, output = folder / "memory.jsonl", folder / "output.log"
    events = [e for log in logs for e in _read_lines(log, ("event", "pid", "t"), meta, torn)]
    samples = checked(_read_lines(memory, ("t", "processes"), meta, torn), list[Sample], memory)
    # Runs from before `records` was stored show a cut by holds that only one of the files has.
    held = {(e["loader"], e["epoch"]) for e in events if e["event"] == "hold" and "loader" in e}
    served = {tuple(sample["hold"]) for sample in samples if "hold" in sample}
    lopsided = served - held or (held and not served and meta["status"] == "ok")
    if len(events) + len(samples) < meta["records"] if "records" in meta else lopsided:
        meta.setdefault("incomplete", _CUT)
    text = output.read_bytes().decode(errors="replace") if output.exists() else ""
    return Run(meta, events, samples, text)


def _read_meta(file: AnyPath) -> Meta:
    meta = checked(up_to_date(_read_json(file)), Meta, file)
    if Path(meta["run_id"]).name != meta["run_id"]:
        raise damaged(file, "its run_id is not the name of a folder")
    return meta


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


def _read_lines(
    file: AnyPath, keys: tuple[str, ...], meta: Meta, torn: bool
) -> list[dict[str, Any]]:
    """Records, one per line. A last line that was cut short is dropped, and noted in `meta`."""
    records = []
    lines = file.read_bytes().splitlines() if file.exists() else []
    for number, line in enumerate(lines, 1):
        try:
            record = json.loads(line)
        except ValueError:
            if torn or number == len(lines):
                meta.setdefault("incomplete", _CUT)
                continue
            record = None
        if not isinstance(record, dict) or any(key not in record for key in keys):
            raise damaged(file, f"line {number} is not a record")
        records.append(record)
    return records
