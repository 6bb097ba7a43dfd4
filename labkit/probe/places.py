"""Finds the line of the user's code behind a call, among the frames of libraries."""

from __future__ import annotations

import functools
import glob
import os
import sys
import threading
import traceback
from collections.abc import Iterable
from types import FrameType

from . import own_job

_PACKAGE = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
_CYTHON = (".pyx", ".pxi", ".pxd")
_STANDARD_LIBRARY = os.path.dirname(os.__file__)
FRAMEWORKS = {
    "accelerate": "accelerate",
    "lightning": "lightning",
    "lightning_fabric": "lightning",
    "pytorch_lightning": "lightning",
}


def is_users(file: str) -> bool:
    """Whether a file is the user's. An experiment's job counts, except for its device helpers."""
    if file.startswith(own_job.FOLDER):
        return file != own_job.DEVICE_FILE
    # A frame of a library's Cython code, as in CuPy or pandas, has no folder to tell it by.
    installed = "site-packages" in file or "dist-packages" in file or file.endswith(_CYTHON)
    if installed or file.startswith(("<", _STANDARD_LIBRARY, _PACKAGE + os.sep)):
        return False
    return not any(
        file.startswith(folder + os.sep) and _pip_filled(folder) for folder in sys.path[1:]
    )


@functools.cache
def is_standard(package: str) -> bool:
    """Return whether a package that has been imported belongs to Python itself."""
    file = getattr(sys.modules.get(package), "__file__", None) or ""
    in_library = file.startswith(_STANDARD_LIBRARY) and "-packages" not in file
    return in_library or package in sys.builtin_module_names


def framework() -> str | None:
    """Return "lightning" or "accelerate" if that framework led to this call."""
    for frame, _ in traceback.walk_stack(sys._getframe(1)):
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if package in FRAMEWORKS:
            return FRAMEWORKS[package]
    return None


@functools.cache
def _pip_filled(folder: str) -> bool:
    """Whether a folder on the path holds installed packages, as after `pip install --target`."""
    return bool(folder) and bool(
        glob.glob(os.path.join(glob.escape(folder), "*.dist-info", "RECORD"))
    )


def name(file: str, line: int) -> str:
    """`file:line`, without the part of the path that says nothing."""
    file = file.rpartition("-packages" + os.sep)[2]
    package = os.path.dirname(_PACKAGE) if file.startswith(_PACKAGE) else ""
    for root in (package, _STANDARD_LIBRARY, os.getcwd()):
        if root and file.startswith(root + os.sep):
            return f"{file[len(root) + 1 :]}:{line}"
    return f"{file}:{line}"


def own(lines: list[tuple[str, int]]) -> list[str]:
    return [name(file, line) for file, line in lines if is_users(file)]


def among(frames: Iterable[tuple[FrameType, int]]) -> list[str]:
    return _best(_lines(frames))


def _lines(frames: Iterable[tuple[FrameType, int]]) -> list[tuple[str, int]]:
    return [(frame.f_code.co_filename, line) for frame, line in frames]


def _best(lines: list[tuple[str, int]]) -> list[str]:
    """The user's lines, or failing that one of an installed application."""
    torch = f"-packages{os.sep}torch{os.sep}"
    installed = [
        name(file, line)
        for file, line in lines
        if "-packages" in file and torch not in file and not file.startswith(_PACKAGE)
    ]
    return own(lines) or installed[:1]


def callers() -> list[str]:
    """The user's lines that led to this call, innermost first.

    A framework's thread has none of them, and then the main thread's are the nearest. No frame
    is kept: one that holds itself keeps its callers' variables alive, an iterator's workers too.
    """
    lines = _lines(traceback.walk_stack(sys._getframe(1)))
    main = threading.main_thread()
    if main is not threading.current_thread() and not any(is_users(file) for file, _ in lines):
        lines += _lines(traceback.walk_stack(sys._current_frames().get(main.ident or 0)))
    return _best(lines)


def caller() -> str | None:
    return next(iter(callers()), None)
