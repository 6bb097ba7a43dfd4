"""Notices that the script is about to change a file, and has the file copied aside first.

Python's audit events announce its own writes, renames and removals, and the commands that it runs.
A few libraries write from native code, so their functions are wrapped.
"""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable
from typing import Any

from ..core.hooks import wrap
from ..core.log import SCRATCH, TUNING
from . import copies, shell

_WRITES = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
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
_this_thread = threading.local()


def install() -> None:
    sys.addaudithook(_audit)
    for module, name in _NATIVE_WRITERS:
        wrap(module, name, _native_write, optional=True)
    wrap("h5py._hl.files", "File.__init__", _open_hdf5, optional=True)


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    """Keep a copy of each path that an audit event is about to change."""
    if event == "open":
        if arguments[2] & _WRITES:
            _keep(arguments[0])
    elif event in _NAMES:
        for path, folder in _NAMES[event]:
            name = _inside(arguments[folder], arguments[path])
            _keep(name, follow=False, whole_folder=event == "os.rename")
    elif event in ("os.truncate", "os.chmod"):
        _keep(arguments[0])
    elif event == "shutil.rmtree":
        _keep(arguments[0], whole_folder=True)
    elif event == "sqlite3.connect" and "mode=ro" not in os.fsdecode(arguments[0]):
        database = os.fsdecode(arguments[0]).removeprefix("file:").partition("?")[0]
        _keep(database)
        for ending in ("-wal", "-shm", "-journal"):  # SQLite would apply a new one to the old file.
            _keep(database + ending, temporary=True)
    elif event == "os.system":
        keep_what_changes(["sh", "-c", os.fsdecode(arguments[0])], TUNING)
    elif event == "subprocess.Popen" and type(arguments[1]) is list:
        words = [os.fsdecode(word) for word in arguments[1]]
        keep_what_changes(words, TUNING, os.fsdecode(arguments[2] or "."))


def keep_what_changes(command: list[str], into: str, folder: str = ".") -> None:
    """Copy aside the files that a command is seen to change."""
    for path in shell.changed_by(command, folder):
        _keep(path, into, follow=False, whole_folder=True)
        _keep(path, into)


def _inside(descriptor: int | None, path: Any) -> Any:
    """Return a path that is relative to an open folder. Without /proc, it leads to no file."""
    if descriptor is None or descriptor < 0:
        return path
    return os.path.join(f"/proc/self/fd/{descriptor}", os.fsdecode(path))


def _native_write(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    for argument in (*args, *kwargs.values()):
        _keep(argument)
    return original(*args, **kwargs)


def _open_hdf5(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    mode = args[2] if len(args) > 2 else kwargs.get("mode")
    if mode not in (None, "r"):
        _keep(args[1] if len(args) > 1 else kwargs.get("name"))
    return original(*args, **kwargs)


def _keep(path: Any, into: str = TUNING, follow: bool = True, **options: bool) -> None:
    """Copy a path aside, or what it links to if `follow`. If that cannot be done, raise."""
    if not isinstance(path, (str, bytes, os.PathLike)) or getattr(_this_thread, "busy", False):
        return
    name = os.fsdecode(path).rstrip(os.sep)
    folder, last = os.path.split(name)
    real = os.path.realpath(name) if follow else os.path.join(os.path.realpath(folder), last)
    left_alone = ("/dev/", "/proc/", "/sys/", into, SCRATCH or into)
    # /dev/stdout, for one, leads to where the user sends it.
    if not name or name.startswith("/dev/") or real.startswith(left_alone) or "__pycache__" in real:
        return
    _this_thread.busy = True
    try:
        copies.keep(into, real, **options)
    except OSError as error:
        message = (  # It is raised in the script, where labkit's own errors are not at hand.
            f"labkit tune cannot copy {real} aside ({error.strerror}), so it lets nothing change it. "
            "Set TMPDIR to a disk with room for it."
        )
        raise PermissionError(message) from None
    finally:
        _this_thread.busy = False
