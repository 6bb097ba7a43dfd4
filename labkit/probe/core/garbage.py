"""Keeps the probe's own objects from bringing the script's garbage collections forward.

Python collects once it has made a certain number of objects. Just after `import torch`, a full
collection is almost due. A few objects more can move it into each forked worker, where it copies tens of
MiB. So that number is raised by as many objects as the probe makes, until the next collection.
"""

from __future__ import annotations

import _thread
import functools
import gc
from collections.abc import Callable
from typing import Any, TypeVar, cast

F = TypeVar("F", bound=Callable[..., Any])
_ROOM = 1_000_000
_main_thread = _thread.get_ident()  # A fork keeps it.
_is_inside = False
_raised_by = 0
_raised_to = 0


def uncounted(function: F) -> F:
    """Return a function of the probe's, whose objects do not count. It must call none of the user's code."""

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        global _is_inside
        threshold = gc.get_threshold()[0]
        if _is_inside or not threshold or _thread.get_ident() != _main_thread:
            return function(*args, **kwargs)
        before = gc.get_count()[0]
        try:
            _is_inside = True
            gc.set_threshold(threshold + _ROOM)
            return function(*args, **kwargs)
        finally:
            _is_inside = False
            postpone(gc.get_count()[0] - before, threshold)

    return cast(F, wrapper)


def postpone(objects: int, threshold: int) -> None:
    """Set the threshold to `threshold` and this many objects more, until the next collection."""
    global _raised_by, _raised_to
    if threshold != _raised_to:  # The script has set one of its own.
        _raised_by = 0
    objects = max(objects, -_raised_by)
    _raised_by += objects
    _raised_to = threshold + objects
    gc.set_threshold(_raised_to)
    if _restore not in gc.callbacks:
        gc.callbacks.append(_restore)


def _restore(phase: str, _: object) -> None:
    global _raised_by, _raised_to
    if phase == "stop" and not _is_inside:
        gc.callbacks.remove(_restore)
        if gc.get_threshold()[0] == _raised_to:
            gc.set_threshold(_raised_to - _raised_by)
        _raised_by = _raised_to = 0
