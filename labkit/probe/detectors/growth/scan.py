"""What grows in a process: counts what its containers, caches and autograd graphs hold.

A long container is only counted. A few of its items are looked at once it has grown, and those
were made in this process, so a forked worker copies none of its dataset for this.
"""

from __future__ import annotations

import functools
import gc
import itertools
import re
import sys
import traceback
from collections import deque
from collections.abc import Callable
from typing import Any

from ... import events
from ...core import places
from ...core.walk import (
    ATOMS,
    BATCH,
    VARIABLES,
    attributes,
    globals_read,
    is_a,
    is_array,
    items_of,
    length,
    walk,
)
from ...loader import survey

_MEMOISED = type(functools.lru_cache(len))
_READS_LOCALS = {"locals", "vars", "exec", "eval"}
_CAPACITY = re.compile(r"_?(\w*capacity|max_?(size|items|entries)|buffer_size|maxlen)")
_LIBRARY_LOOPS = ("evaluation_loop", "prediction_loop")
MAX_DEPTH = 20_000


def what_has_grown(
    roots: dict[str, Any], before: dict[str, int], fills: bool
) -> tuple[dict[str, int], list[events.Grown]]:
    """Return each holder's count, and those that have grown since `before`, the likeliest cause first.

    If the process only `fills` what it had reserved, that is its largest array.
    """
    counts: dict[str, int] = {}
    grown: list[events.Grown] = []
    largest = 0, ""
    objects: dict[str, Any] = {}
    for node in walk(roots, VARIABLES):
        objects[node.path] = node.value
        if (count := _count(node.value)) is not None and node.path not in counts:
            counts[node.path] = count
            largest = max(largest, (_bytes(node.value), node.path))
            # What a library's loop holds was not there before that loop began.
            earlier = before.get(node.path, 0 if node.path.startswith(_LIBRARY_LOOPS) else count)
            if count > 1.02 * earlier and len(grown) < 20:
                found = _describe(node.path, node.value, count)
                if found["bound"] is None and length(node.value):
                    found["bound"] = _capacity(objects.get(node.path.rpartition(".")[0]), count)
                grown.append(found)
    if fills and largest[0]:
        mib = largest[0] / 2**20
        grown.append(events.Grown(path=largest[1], kind="reserved", items=0, mib=mib, bound=None))
    grown.sort(key=lambda holder: (holder["kind"] != "graphs", -holder["mib"]))
    return counts, grown[:3]


def _capacity(owner: Any, count: int) -> int | None:
    """Return the limit that an object declares beside its container, as a replay buffer does."""
    for name, value in attributes(owner).items():
        if _CAPACITY.fullmatch(name) and type(value) is int and value >= count:
            return value
    return None


def variables() -> dict[str, Any]:
    """Return the variables of the user's functions that led to this call, and of their modules.

    Where a library runs the loop, as Trainer does, those of that loop come first.
    """
    found: dict[str, Any] = {}
    in_the_loop: dict[str, Any] = {}
    for frame, _ in list(traceback.walk_stack(sys._getframe(1)))[::-1]:
        if places.is_users(frame.f_code.co_filename):
            found.update(frame.f_globals)
            found.update(_locals(frame))
            in_the_loop = {}
        elif (
            frame.f_code.co_name.endswith(_LIBRARY_LOOPS)
            and "-packages" in frame.f_code.co_filename
        ):
            variables = _locals(frame)
            variables.pop("self", None)
            in_the_loop = {
                f"{frame.f_code.co_name}: {name}": value for name, value in variables.items()
            }
    return in_the_loop | {name: value for name, value in found.items() if not name.startswith("__")}


def _locals(frame: Any) -> dict[str, Any]:
    """Return a copy of a frame's variables, and leave none behind.

    Before Python 3.13 the frame keeps this copy, which would keep old tensors alive.
    """
    function = frame.f_code.co_flags & 1  # CO_OPTIMIZED
    if not function or sys.version_info >= (3, 13):
        return dict(frame.f_locals)
    if sys.gettrace() or sys.getprofile() or _READS_LOCALS & globals_read(frame.f_code):
        return {}  # The script or its debugger uses that same copy.
    copy = frame.f_locals
    found = dict(copy)
    copy.clear()
    return found


def holder_of(tensor: Callable[[], Any]) -> str:
    """Return what keeps a batch alive, where no variable leads to it. Each step reads all objects."""
    inner = [tensor()]
    for _ in range(4):
        outer = [referrer for referrer in gc.get_referrers(*inner) if referrer is not inner]
        if any(type(referrer) is itertools.cycle for referrer in outer):
            return "itertools.cycle"
        inner = [referrer for referrer in outer if type(referrer) in (list, tuple, dict)][:4]
        del outer
        if not inner:
            break
    return "something that no variable leads to"


def _count(value: Any) -> int | None:
    if type(value) is _MEMOISED:
        return value.cache_info().currsize
    if _graph(value) is not None:
        return _depth(_graph(value))
    count = length(value)
    return (_bytes(value) or None) if count is None else count


def _graph(value: Any) -> Any:
    return value.grad_fn if type(value) is sys.modules["torch"].Tensor else None


def _depth(node: Any) -> int:
    """Return how many steps lead back to a graph's oldest node. `total += loss` adds one."""
    depth = 0
    while depth < MAX_DEPTH and (
        earlier := [parent for parent, _ in node.next_functions if parent]
    ):
        node = min(earlier, key=lambda parent: parent._sequence_nr())
        depth += 1
    return depth


def _describe(path: str, value: Any, count: int) -> events.Grown:
    """Return what kind of thing has grown, and an estimate of its size from its latest items."""
    grown = events.Grown(path=path, kind="plain", items=count, mib=0, bound=None)
    if _graph(value) is not None:
        return {**grown, "kind": "graph"}
    if type(value) is _MEMOISED:
        grown["kind"] = "memoised"
        grown["bound"] = value.cache_info().maxsize
        grown["path"] = getattr(value, "__qualname__", path)
        items = _some_results(value)
    elif length(value) is None:
        return {**grown, "kind": "buffer", "mib": count / 2**20}
    else:
        grown["bound"] = value.maxlen if type(value) is deque else None
        items = _latest(value)
    _, *nodes = (node for node in walk({"": items}, BATCH) if node.pickled)
    size = sum(n.weight * (survey.own_size(n.value) + _bytes(n.value)) for n in nodes)
    grown["mib"] = size * count / max(1, len(items)) / 2**20
    if any(_graph(node.value) is not None for node in nodes):
        grown["kind"] = "graphs"
    elif grown["kind"] == "plain" and not all(_is_plain(node.value) for node in nodes):
        grown["kind"] = "container"
    return grown


def _latest(container: Any) -> list[Any]:
    """Return the items that came last. They are this process's own."""
    if issubclass(type(container), dict):
        items: Any = reversed(dict.values(container))
    elif type(container) in (list, tuple, deque):
        items = reversed(container)
    else:
        items = container.flat if is_array(container) else items_of(container)
    return list(itertools.islice(items, 6))


def _some_results(function: Any) -> list[Any]:
    """Return a few of the results that a memoised function keeps.

    A cache with a limit shows the collector its keys and results in turn, and others a dict.
    """
    inside = [referent for referent in gc.get_referents(function) if not isinstance(referent, type)]
    if function.cache_info().maxsize:
        return inside[1:2]
    return _latest(next((referent for referent in inside if type(referent) is dict), {}))


def _bytes(value: Any) -> int:
    """Return the size of a buffer. A subclass of Tensor, such as a sharded one, may have none."""
    subclass = is_a(value, "torch", "Tensor") and type(value) is not sys.modules["torch"].Tensor
    return 0 if subclass else survey.buffer(value)[1]


def _is_plain(value: Any) -> bool:
    """Return whether its size is known. A view may keep far more alive, and so may a library's object."""
    if _bytes(value):
        return getattr(value, "base", None) is None and getattr(value, "_base", None) is None
    return (
        issubclass(type(value), ATOMS)
        or length(value) is not None
        or is_a(value, "numpy", "generic")
    )
