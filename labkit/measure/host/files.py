"""Writing files and folders so that nothing is lost, and nobody else reads them unasked."""

import contextlib
import os
import secrets
import stat
import tempfile
from pathlib import Path

from labkit.errors import NotFound, NotWritable

StrPath = str | os.PathLike[str]


def to_write(file: StrPath) -> Path:
    """Return a path that the user gave for a new file, if it can be written to."""
    path = Path(file).expanduser()
    if not path.parent.is_dir():
        raise NotFound(f"The folder {path.parent} does not exist. Make it, or give another place.")
    check_writable(path.parent)
    return path


def check_writable(folder: Path) -> None:
    """Raise unless a folder can be written to, or the nearest one above it if it does not exist yet."""
    place = next(path for path in (folder.absolute(), *folder.absolute().parents) if path.exists())
    if not (place.is_dir() and os.access(place, os.W_OK)):
        why = "is read-only for you" if place.is_dir() else "is a file"
        raise NotWritable(f"{place} {why}. Give a folder that you can write to.")


def make_folder(folder: Path) -> None:
    """Make a folder that only its owner can read, and any that are missing above it.

    Inside a folder that a class shares, the others must be able to make their own beside it. So
    they may write in the folders above, though they cannot list them.
    """
    for above in reversed(folder.absolute().parents):
        if not above.exists():
            writers = _other_writers(above.parent)
            above.mkdir(mode=0o700, exist_ok=True)
            if writers:
                with contextlib.suppress(PermissionError):  # Someone else has just made it.
                    above.chmod(above.stat().st_mode | stat.S_ISVTX | writers & 0o033)
    folder.mkdir(mode=0o700, exist_ok=True)


def _other_writers(folder: Path) -> int:
    """Return all permission bits of those who share a folder with its owner: its group, or everyone."""
    if os.name == "nt" or folder.resolve() in (Path("/tmp").resolve(), Path(tempfile.gettempdir())):
        return 0
    mode = folder.stat().st_mode
    if mode & stat.S_IWOTH:
        return 0o077
    return 0o070 if mode & stat.S_IWGRP else 0


def write_text(file: Path, text: str) -> None:
    write_bytes(file, text.encode())


def write_bytes(file: Path, content: bytes) -> None:
    """Replace a file in one step, so that a kill or a full disk leaves the old one whole.

    Only its owner can read it, and in a shared folder those who share that.
    """
    partial = file.with_name(f".{file.name}.{secrets.token_hex(4)}")
    try:
        partial.touch(mode=0o600 | _other_writers(file.parent) & 0o044)
        partial.write_bytes(content)
        partial.replace(file)
    finally:
        partial.unlink(missing_ok=True)
