"""Puts back the files that a tuned script changed, from the copies that the probe made of them."""

import filecmp
import json
import os
import shutil
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from labkit.probe.tuning.files import CONTENT, RECORD

_BESIDE_A_DATABASE = ("-wal", "-shm", "-journal")  # SQLite would apply a new one to the old file.


@dataclass
class Undone:
    new: list[Path] = field(default_factory=list)
    """What did not exist before, and does now. A new folder stands for all that is in it."""
    failures: list[str] = field(default_factory=list)


def undo(copies: Path) -> Undone:
    """Restore every file, link and folder. Doing so twice does no harm."""
    records = {file.parent: json.loads(file.read_bytes()) for file in copies.glob(f"*/{RECORD}")}
    undone, absent = Undone(), set()
    # Folders and links come first, from the top down. Of two names for a file, the earlier copy wins.
    order = sorted(records, key=lambda entry: _turn(records[entry]))
    for entry in order:
        record, path = records[entry], Path(records[entry]["path"])
        try:
            if record["kind"] != "absent":
                _restore(path, record, entry / CONTENT)
            elif path.name.endswith(_BESIDE_A_DATABASE):
                path.unlink(missing_ok=True)
            else:
                absent.add(path)
        except OSError as error:
            undone.failures.append(f"{path} ({error.strerror}; its copy is {entry / CONTENT})")
    undone.new = sorted(p for p in absent if os.path.lexists(p) and absent.isdisjoint(p.parents))
    return undone


def _turn(record: dict[str, Any]) -> tuple[bool, float]:
    return (True, -record["t"]) if record["kind"] == "file" else (False, len(record["path"]))


def _restore(path: Path, record: dict[str, Any], copy: Path) -> None:
    kind = record["kind"]
    if kind == "other" or (kind == "link" and path.is_symlink() and _points(path, record)):
        return
    if path.is_symlink() or (path.is_file() and path.stat().st_ino != record["inode"]):
        path.unlink()  # It is another file by now, which may have other names too.
    elif path.is_dir() and kind != "folder":
        path.rename(path.with_name(f"{path.name}.made-while-tuning"))
    path.parent.mkdir(parents=True, exist_ok=True)
    if kind == "link":
        path.unlink(missing_ok=True)
        path.symlink_to(record["target"])
        return
    if kind == "folder":
        path.mkdir(exist_ok=True)
    elif not (path.exists() and filecmp.cmp(copy, path, shallow=False)):
        if path.exists() and not os.access(path, os.W_OK):
            path.chmod(0o600)
        shutil.copy2(copy, path)
    if path.stat().st_mode & 0o7777 != record["mode"]:
        path.chmod(record["mode"])


def _points(link: Path, record: dict[str, Any]) -> bool:
    return os.readlink(link) == record["target"]
