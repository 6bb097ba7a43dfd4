"""Finds the line of the user's code behind a call, among the frames of libraries."""

from __future__ import annotations

import os
import sys
import traceback
from collections.abc import Iterable
from types import FrameType

from . import own_job

_PACKAGE = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
_CYTHON = (".pyx", ".pxi", ".pxd")
_STANDARD_LIBRARY = os.path.dirname(os.__file__)


def is_users(file: str) -> bool:
    """Whether a file is the user's. An experiment's job counts, except for its device helpers."""
    if file.startswith(own_job.FOLDER):
        return file != own_job.DEVICE_FILE
    # A frame of a library's Cython code, as in CuPy or pandas, has no folder to tell it by.
    installed = "site-packages" in file or "dist-packages" in file or file.endswith(_CYTHON)
    return not (installed or file.startswith(("<", _STANDARD_LIBRARY, _PACKAGE + os.sep)))


def name(file: str, line: int) -> str:
    """`file:line`, without the part of the path that says nothing."""
    for root in (os.path.dirname(_PACKAGE) if file.startswith(_PACKAGE) else "", os.getcwd()):
        if root and file.startswith(root + os.sep):
            return f"{file[len(root) + 1 :]}:{line}"
    return f"{file.rpartition('-packages' + os.sep)[2]}:{line}"


def among(frames: Iterable[tuple[FrameType, int]]) -> list[str]:
    """The user's lines among the frames, or failing that those of an installed application."""
    lines = [(frame.f_code.co_filename, line) for frame, line in frames]
    own = [name(file, line) for file, line in lines if is_users(file)]
    torch = f"-packages{os.sep}torch{os.sep}"
    return own or [
        name(file, line)
        for file, line in lines
        if "-packages" in file and torch not in file and not file.startswith(_PACKAGE)
    ]


def callers() -> list[str]:
    """The user's lines that led to this call, innermost first."""
    return among(traceback.walk_stack(sys._getframe()))


def caller() -> str | None:
    return next(iter(callers()), None)
