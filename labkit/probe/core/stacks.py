"""Python stacks, as places and function names: from a live thread, or from faulthandler's dump."""

from __future__ import annotations

import functools
import gc
import os
import re
import sys
from collections.abc import Callable
from itertools import accumulate, chain, islice, repeat, takewhile
from operator import attrgetter, methodcaller
from typing import Any

from .. import events
from ..events import Place
from . import places
from .own_job import PACKAGE

PROBE = os.path.join(PACKAGE, "probe")
DATA = os.path.join("torch", "utils", "data", "")
FETCH = os.path.join(DATA, "_utils", "fetch.py")
MAX_FRAMES = 40
_DUMPED = re.compile(r'^  File "(.+)", line (\d+) in (.+)$', re.MULTILINE)


def read(thread: int, *fields: str) -> list[Any]:
    """Return another thread's frames, or these fields of them, innermost first.

    If that thread ran on meanwhile, Python 3.11 could hand out a frame that has been freed. A
    garbage collection would let it run. So the walk is one call, made of built-in parts, with no
    line of Python in it.
    """
    top = map(methodcaller("get", thread), islice(iter(sys._current_frames, None), 1))
    frames: Any = takewhile(bool, accumulate(chain(top, repeat("f_back")), getattr))
    found: list[Any] = []
    wanted = map(attrgetter(*fields), frames) if fields else frames
    walk: Callable[[], None] = functools.partial(found.extend, wanted)
    list(map(methodcaller("__call__"), [gc.disable, walk, gc.enable] if gc.isenabled() else [walk]))
    return found


def of_thread(thread: int) -> list[events.Frame]:
    """Return the stack of a live thread."""
    lines = read(thread, "f_code", "f_lineno")
    return _frames([Place(c.co_filename, line or c.co_firstlineno, c.co_name) for c, line in lines])


def of_dump(text: str) -> list[events.Frame]:
    """Return the stack that faulthandler has written."""
    if os.sep == "/":  # It writes what is not ASCII as escapes. On Windows, a path looks like one.
        escape = r"\\(?:x(\w\w)|u(\w{4})|U(\w{8}))"
        text = re.sub(escape, lambda found: chr(int(found[found.lastindex or 0], 16)), text)
    return _frames([Place(file, int(line), name) for file, line, name in _DUMPED.findall(text)])


def _frames(stack: list[Place]) -> list[events.Frame]:
    """Return a stack as it is stored: without the probe's own frames, and shortened if it is deep."""
    frames = []
    for place in stack:
        if place.function == "_bootstrap" and place.file.endswith("process.py"):
            break  # Below the start of a forked process lie its parent's frames.
        if not place.file.startswith(PROBE):
            is_users = places.is_users(place.file)
            frames.append(events.Frame(places.name(place), place.function, is_users))
    outer = [frame for frame in frames[MAX_FRAMES:] if frame.is_users or DATA in frame.place]
    return frames[:MAX_FRAMES] + outer[-20:]
