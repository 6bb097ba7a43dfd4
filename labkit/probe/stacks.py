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

from . import events, places

PROBE = os.path.dirname(os.path.abspath(__file__))
DATA = os.path.join("torch", "utils", "data", "")
FETCH = os.path.join(DATA, "_utils", "fetch.py")
MOST_FRAMES = 40
_DUMPED = re.compile(r'^  File "(.+)", line (\d+) in (.+)$', re.MULTILINE)


def read(thread: int, *fields: str) -> list[Any]:
    """Another thread's frames or these fields of them, innermost first, without a line of Python.

    If that thread ran on meanwhile, Python 3.11 could hand out a frame that has been freed. A
    garbage collection would let it run. So the walk is one call, made of built-in parts.
    """
    top = map(methodcaller("get", thread), islice(iter(sys._current_frames, None), 1))
    frames: Any = takewhile(bool, accumulate(chain(top, repeat("f_back")), getattr))
    found: list[Any] = []
    wanted = map(attrgetter(*fields), frames) if fields else frames
    walk: Callable[[], None] = functools.partial(found.extend, wanted)
    list(map(methodcaller("__call__"), [gc.disable, walk, gc.enable] if gc.isenabled() else [walk]))
    return found


def of_thread(thread: int) -> list[events.Frame]:
    lines = read(thread, "f_code", "f_lineno")
    return _named([(c.co_filename, line or c.co_firstlineno, c.co_name) for c, line in lines])


def of_dump(text: str) -> list[events.Frame]:
    """faulthandler writes what is not ASCII as escapes."""
    escape = r"\\(?:x(\w\w)|u(\w{4})|U(\w{8}))" if os.sep == "/" else r"(?!)"
    text = re.sub(escape, lambda found: chr(int(found[found.lastindex or 0], 16)), text)
    return _named([(file, int(line), name) for file, line, name in _DUMPED.findall(text)])


def _named(lines: list[tuple[str, int, str]]) -> list[events.Frame]:
    """Below the start of a forked process lie its parent's frames, which are not running."""
    frames = []
    for file, line, function in lines:
        if function == "_bootstrap" and file.endswith("process.py"):
            break
        if not file.startswith(PROBE):
            frames.append((places.name(file, line), function, places.is_users(file)))
    outer = [frame for frame in frames[MOST_FRAMES:] if frame[2] or DATA in frame[0]]
    return frames[:MOST_FRAMES] + outer[-20:]
