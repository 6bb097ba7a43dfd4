"""Finds the files in /dev/shm that a run's processes made, so that a kill does not leave them.

Such a file is named after the pid that made it. That proves nothing where containers share the
folder, since each has pids of its own. So the process must also show that the file is its own, and
it can do that only while it lives.
"""

import contextlib
import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

from labkit.measure.host.linux import SHARED_MEMORY

_NAME = re.compile(r"(torch|__KMP_REGISTERED_LIB)_(\d+)_")


class Segment(NamedTuple):
    path: Path
    inode: int


def made_by(is_ours: Callable[[int], bool]) -> set[Segment]:
    """Return the files that live processes made, of those whose pid `is_ours`."""
    found = set()
    if SHARED_MEMORY.is_dir():
        for name in os.listdir(SHARED_MEMORY):
            if (named := _NAME.match(name)) and is_ours(pid := int(named[2])):
                path = SHARED_MEMORY / name
                is_maker = _has_open if named[1] == "torch" else _has_registered
                with contextlib.suppress(OSError):  # It is gone already, or is another user's.
                    segment = Segment(path, path.stat().st_ino)
                    if is_maker(pid, path):
                        found.add(segment)
    return found


def remove(segments: Iterable[Segment]) -> None:
    for path, inode in segments:
        with contextlib.suppress(OSError):
            if path.stat().st_ino == inode:
                path.unlink()


def _has_open(pid: int, path: Path) -> bool:
    """Return whether a process has a file open, as torch has until it hands a segment on."""
    for descriptor in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(OSError):
            if descriptor.readlink() == path:
                return True
    return False


def _has_registered(pid: int, path: Path) -> bool:
    """Return whether a process made one of the files that LLVM's and Intel's OpenMP leave at a fork.

    It gives an address in its maker's memory, and the number that lies there.
    """
    with path.open("rb") as file:
        claim = re.match(rb"0x([0-9a-f]{1,15})-([0-9a-f]+)-", file.read(64))
    if claim is None:
        return False
    with open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
        memory.seek(int(claim[1], 16))
        return int.from_bytes(memory.read(8), "little") == int(claim[2], 16)
