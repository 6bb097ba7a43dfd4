"""Writing a file so that nothing is lost."""

import os
import secrets
from pathlib import Path

from labkit.errors import NotFound, NotWritable

StrPath = str | os.PathLike[str]


def to_write(file: StrPath) -> Path:
    """A path that the user gave for a new file."""
    path = Path(file).expanduser()
    if not path.parent.is_dir():
        raise NotFound(f"The folder {path.parent} does not exist. Make it, or give another place.")
    check_writable(path.parent)
    return path


def check_writable(folder: Path) -> None:
    """A folder, or the nearest one above it if it is still to be made."""
    place = next(one for one in (folder.absolute(), *folder.absolute().parents) if one.exists())
    if not (place.is_dir() and os.access(place, os.W_OK)):
        why = "is read-only for you" if place.is_dir() else "is a file"
        raise NotWritable(f"{place} {why}. Give a folder that you can write to.")


def write_text(file: Path, text: str) -> None:
    """Replace a file in one step, so that a kill or a full disk leaves the old one whole."""
    partial = file.with_name(f".{file.name}.{secrets.token_hex(4)}")
    try:
        partial.write_text(text, encoding="utf-8", newline="")
        partial.replace(file)
    finally:
        partial.unlink(missing_ok=True)
