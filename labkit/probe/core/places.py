"""Finds the line of the user's code behind a call or an error, among the frames of libraries."""

from __future__ import annotations

import functools
import glob
import os
import sys
import threading
import traceback
from collections.abc import Iterable
from types import FrameType

from ..events import Place
from .log import SCRATCH
from .own_job import PACKAGE

_CYTHON = (".pyx", ".pxi", ".pxd")
_STANDARD_LIBRARY = os.path.dirname(os.__file__)
FRAMEWORKS = {
    "accelerate": "accelerate",
    "lightning": "lightning",
    "lightning_fabric": "lightning",
    "pytorch_lightning": "lightning",
}


def stack() -> list[Place]:
    """Return the places that led to this call, innermost first."""
    return _places(traceback.walk_stack(sys._getframe(1)))


def of_main_thread() -> list[Place]:
    """Return the places that the main thread is at, innermost first."""
    frames = traceback.walk_stack(sys._current_frames().get(threading.main_thread().ident or 0))
    return _places(frames)


def of_error(error: BaseException) -> list[Place]:
    """Return the places in an error's traceback, innermost first."""
    return _places(traceback.walk_tb(error.__traceback__))[::-1]


def _places(frames: Iterable[tuple[FrameType, int]]) -> list[Place]:
    # No frame is kept: one that holds itself keeps its callers' variables alive, workers too.
    return [
        Place(f.f_code.co_filename, line, f.f_code.co_name, str(f.f_globals.get("__name__")))
        for f, line in frames
    ]


@functools.lru_cache(4096)
def is_users(file: str) -> bool:
    """Return whether a file is the user's. An experiment's script counts."""
    # A frame of a library's Cython code, as in CuPy or pandas, has no folder to tell it by.
    installed = "site-packages" in file or "dist-packages" in file or file.endswith(_CYTHON)
    if installed or file.startswith(("<", _STANDARD_LIBRARY, PACKAGE + os.sep)):
        return False
    above = [folder for folder in sys.path[1:] if folder and file.startswith(folder + os.sep)]
    return not any(map(_holds_installed_packages, above))


@functools.cache
def _holds_installed_packages(folder: str) -> bool:
    """Return whether pip has filled a folder, as with `pip install --target`."""
    return bool(glob.glob(os.path.join(glob.escape(folder), "*.dist-info", "RECORD")))


@functools.cache
def is_standard(package: str) -> bool:
    """Return whether a package that has been imported belongs to Python itself."""
    file = getattr(sys.modules.get(package), "__file__", None) or ""
    in_library = file.startswith(_STANDARD_LIBRARY) and "-packages" not in file
    return in_library or package in sys.builtin_module_names


def name(place: Place) -> str:
    """Return "file:line", without the start of the path, which says nothing."""
    if SCRATCH and place.file.startswith(SCRATCH + os.sep):  # An experiment's script.
        return f"{os.path.basename(place.file)}:{place.line}"
    file = place.file.rpartition("-packages" + os.sep)[2]
    package = os.path.dirname(PACKAGE) if file.startswith(PACKAGE) else ""
    for root in (package, _STANDARD_LIBRARY, os.getcwd()):
        if root and file.startswith(root + os.sep):
            file = file[len(root) + 1 :]
            break
    return f"{file}:{place.line}"


def users_lines(places: list[Place]) -> list[str]:
    """Return the names of those places that are in the user's files."""
    return [name(place) for place in places if is_users(place.file)]


def best_lines(places: list[Place]) -> list[str]:
    """Return the user's lines, or failing that one line of an installed application."""
    if lines := users_lines(places):
        return lines
    torch = f"-packages{os.sep}torch{os.sep}"
    for place in places:
        if (
            "-packages" in place.file
            and torch not in place.file
            and not place.file.startswith(PACKAGE)
        ):
            return [name(place)]
    return []


def callers() -> list[str]:
    """Return the user's lines that led to this call, innermost first.

    A framework's thread has none of them, and then the main thread's are the nearest.
    """
    places = stack()
    if threading.current_thread() is not threading.main_thread() and not users_lines(places):
        places += of_main_thread()
    return best_lines(places)


def caller() -> str | None:
    """Return the user's innermost line that led to this call."""
    return next(iter(callers()), None)


def framework() -> str | None:
    """Return "lightning" or "accelerate" if that framework led to this call."""
    packages = (place.module.partition(".")[0] for place in stack())
    return next((FRAMEWORKS[package] for package in packages if package in FRAMEWORKS), None)


def under_trainer() -> bool:
    """Return whether Hugging Face's Trainer led to this call."""
    return any(place.module == "transformers.trainer" for place in stack())


def quick_caller() -> tuple[str, int] | None:
    """Return the file and line of the user's innermost call. This is cheap enough for every step."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if is_users(frame.f_code.co_filename):
            return frame.f_code.co_filename, frame.f_lineno
        frame = frame.f_back
    return None
