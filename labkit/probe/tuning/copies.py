"""Copies files aside before they change, and puts them back afterwards.

The copies lie in one folder, with an entry for each path: a record of what was there, and a file's
content. Any process of the job may add an entry. Only the first entry for a path counts.
"""

from __future__ import annotations

import filecmp
import hashlib
import json
import os
import shutil
import stat
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

HELD = "held"  # A file that is made at the moment when the script is held.
_RECORD = "record"
_CONTENT = "content"


def keep(copies: str, path: str, whole_folder: bool = False, temporary: bool = False) -> None:
    """Record a path as it is now. If it is `temporary` and new, `undo` removes it."""
    _keep_once(copies, path, temporary)
    if whole_folder and not os.path.islink(path):
        for parent, folders, names in os.walk(path):
            for name in (*folders, *names):
                _keep_once(copies, os.path.join(parent, name), temporary)


def _keep_once(copies: str, path: str, temporary: bool) -> None:
    """Make a path's entry, or wait until the process that is making it has finished."""
    entry = Path(copies, hashlib.sha256(os.fsencode(path)).hexdigest()[:32])
    while not (entry / _RECORD).exists():
        try:
            entry.mkdir()
        except FileExistsError:
            time.sleep(0.01)
            continue
        try:
            _write_entry(path, entry, temporary)
        except BaseException:
            shutil.rmtree(entry)
            raise
    os.utime(entry)  # An entry's time is when the job last announced a change to the path.


def _write_entry(path: str, entry: Path, temporary: bool) -> None:
    """Record what is at a path, and copy it if it is a file. The record comes last, and whole."""
    record: dict[str, Any] = {"path": path, "t": time.time()}
    if not os.path.lexists(path):
        record["kind"] = "temporary" if temporary else "absent"
    else:
        status = os.lstat(path)
        record.update(kind="other", mode=stat.S_IMODE(status.st_mode), inode=status.st_ino)
        if stat.S_ISLNK(status.st_mode):
            record.update(kind="link", target=os.readlink(path))
        elif stat.S_ISDIR(status.st_mode):
            record["kind"] = "folder"
        elif stat.S_ISREG(status.st_mode):
            record["kind"] = "file"
            shutil.copy2(path, entry / _CONTENT)
    (entry / "partial").write_text(json.dumps(record))
    os.replace(entry / "partial", entry / _RECORD)


@dataclass
class Undone:
    new: list[Path] = field(default_factory=list)
    """What did not exist before, and does now. A new folder stands for all that is in it."""
    failures: list[str] = field(default_factory=list)


def undo(copies: Path) -> Undone:
    """Restore every file, link and folder. Doing so twice does no harm."""
    records = {file.parent: json.loads(file.read_bytes()) for file in copies.glob(f"*/{_RECORD}")}
    undone = Undone()
    absent = set()
    for entry in sorted(records, key=lambda entry: _turn(records[entry])):
        record = records[entry]
        path = Path(record["path"])
        try:
            if record["kind"] == "absent":
                absent.add(path)
            elif record["kind"] == "temporary":
                path.unlink(missing_ok=True)
            elif record["kind"] != "other":
                absent.add(_aside(path))
                _restore(path, record, entry)
        except OSError as error:
            undone.failures.append(f"{path} ({error.strerror}; its copy is {entry / _CONTENT})")
    undone.new = sorted(p for p in absent if os.path.lexists(p) and absent.isdisjoint(p.parents))
    return undone


def _turn(record: dict[str, Any]) -> tuple[bool, float]:
    """Sort folders and links first, from the top down. Of two names for a file, the earlier wins."""
    return (True, -record["t"]) if record["kind"] == "file" else (False, len(record["path"]))


def _aside(path: Path) -> Path:
    return Path(f"{path}.made-while-tuning")


def _restore(path: Path, record: dict[str, Any], entry: Path) -> None:
    """Put one file, link or folder back as it was."""
    kind = record["kind"]
    copy = entry / _CONTENT
    if kind == "link" and path.is_symlink() and os.readlink(path) == record["target"]:
        return
    if kind == "file" and path.is_file() and _changed_by_another(path, entry):
        shutil.copy2(path, _aside(path))
    if path.is_symlink() or (path.is_file() and path.stat().st_ino != record["inode"]):
        path.unlink()  # It is another file by now, which may have other names too.
    elif path.is_dir() and kind != "folder":
        path.rename(_aside(path))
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
    if stat.S_IMODE(path.stat().st_mode) != record["mode"]:
        path.chmod(record["mode"])


def _changed_by_another(path: Path, entry: Path) -> bool:
    """Return whether a file changed after the script was held, though the job announced no change."""
    held = entry.with_name(HELD)
    return held.exists() and entry.stat().st_mtime < held.stat().st_mtime < path.stat().st_mtime
