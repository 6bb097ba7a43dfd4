"""Copies each file aside just before the script changes it. `labkit.launch.undo` puts it back.

Python's audit events announce its own writes, renames and removals. A few libraries write from
native code, so their functions are wrapped. Other native code and other programs are not seen.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import shutil
import stat
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

from ..hooks import wrap
from ..log import SCRATCH, TUNING

RECORD, CONTENT = "record", "content"
_WRITES = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_LEFT_ALONE = ("/dev/", "/proc/", "/sys/")
_NATIVE_WRITERS = (
    ("torch.serialization", "save"),
    ("torch.jit._serialization", "save"),
    ("torch.jit._script", "RecursiveScriptModule.save"),
    ("safetensors.torch", "save_file"),
    ("safetensors.numpy", "save_file"),
    ("pyarrow.parquet.core", "ParquetWriter.__init__"),
    ("cv2", "imwrite"),
)
# For events that change a name: where each path, and the descriptor of its folder, is an argument.
_NAMES = {
    "os.mkdir": [(0, 2)],
    "os.rmdir": [(0, 1)],
    "os.remove": [(0, 1)],
    "os.rename": [(0, 2), (1, 3)],
    "os.link": [(1, 3)],
    "os.symlink": [(1, 2)],
}
_kept: set[str] = set()
_this_thread = threading.local()


def install() -> None:
    sys.addaudithook(_audit)
    for module, name in _NATIVE_WRITERS:
        wrap(module, name, _native_write, optional=True)
    wrap("h5py._hl.files", "File.__init__", _open_hdf5, optional=True)


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "open":
        if arguments[2] & _WRITES:
            keep(arguments[0])
    elif event in _NAMES:
        for path, folder in _NAMES[event]:
            name = _inside(arguments[folder], arguments[path])
            keep(name, follow=False, whole_folder=event == "os.rename")
    elif event in ("os.truncate", "os.chmod"):
        keep(arguments[0])
    elif event == "shutil.rmtree":
        keep(arguments[0], whole_folder=True)
    elif event == "sqlite3.connect":
        name = os.fsdecode(arguments[0])
        for ending in () if "mode=ro" in name else ("", "-wal", "-shm", "-journal"):
            keep(name.removeprefix("file:").partition("?")[0] + ending)


def _inside(descriptor: int | None, path: Any) -> Any:
    """Return a path that is relative to an open folder. Without /proc, it leads to no file."""
    if descriptor is None or descriptor < 0:
        return path
    return os.path.join(f"/proc/self/fd/{descriptor}", os.fsdecode(path))


def _native_write(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    for argument in (*args, *kwargs.values()):
        keep(argument)
    return original(*args, **kwargs)


def _open_hdf5(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    mode = args[2] if len(args) > 2 else kwargs.get("mode")
    if mode not in (None, "r"):
        keep(args[1] if len(args) > 1 else kwargs.get("name"))
    return original(*args, **kwargs)


def keep(path: Any, follow: bool = True, whole_folder: bool = False) -> None:
    """Record a path as it is now, unless that was done before. If it cannot be done, raise."""
    if not isinstance(path, (str, bytes, os.PathLike)) or getattr(_this_thread, "busy", False):
        return
    name = os.fsdecode(path).rstrip(os.sep)
    if name.startswith("/dev/"):  # Such as /dev/stdout, which leads to where the user sends it.
        return
    folder, last = os.path.split(name)
    real = os.path.realpath(name) if follow else os.path.join(os.path.realpath(folder), last)
    if real.startswith((*_LEFT_ALONE, SCRATCH, TUNING)) or "__pycache__" in real:
        return
    _this_thread.busy = True
    try:
        _keep_once(real)
        if whole_folder and not os.path.islink(real):
            for parent, folders, names in os.walk(real):
                for inner in (*folders, *names):
                    _keep_once(os.path.join(parent, inner))
    except OSError as error:
        message = (  # It is raised in the script, where labkit's own errors are not at hand.
            f"labkit tune cannot copy {real} aside ({error.strerror}), so it lets nothing change it. "
            "Set TMPDIR to a disk with room for it."
        )
        raise PermissionError(message) from None
    finally:
        _this_thread.busy = False


def _keep_once(path: str) -> None:
    """One process makes the entry. Another that is about to write must wait until it is whole."""
    entry = os.path.join(TUNING, hashlib.sha256(os.fsencode(path)).hexdigest()[:32])
    while path not in _kept and not os.path.exists(os.path.join(entry, RECORD)):
        try:
            os.mkdir(entry)
        except FileExistsError:
            time.sleep(0.01)
            continue
        try:
            _write_entry(path, entry)
        except BaseException:
            shutil.rmtree(entry)
            raise
    _kept.add(path)


def _write_entry(path: str, entry: str) -> None:
    record: dict[str, Any] = {"path": path, "t": time.time(), "kind": "absent"}
    status = None
    with contextlib.suppress(OSError):
        status = os.lstat(path)
    if status is not None:
        record.update(kind="other", mode=stat.S_IMODE(status.st_mode), inode=status.st_ino)
        if stat.S_ISLNK(status.st_mode):
            record.update(kind="link", target=os.readlink(path))
        elif stat.S_ISDIR(status.st_mode):
            record["kind"] = "folder"
        elif stat.S_ISREG(status.st_mode):
            record["kind"] = "file"
            shutil.copy2(path, os.path.join(entry, CONTENT))
    with open(os.path.join(entry, "partial"), "w") as file:
        json.dump(record, file)
    os.replace(file.name, os.path.join(entry, RECORD))
