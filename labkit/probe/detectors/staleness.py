"""Whether persistent workers have missed a change that the script made to its dataset.

The rank compares the dataset with what it was when the workers started. It then asks one worker
whether its copy is still as it was. Shared memory, and what a worker changes itself, will not be.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
import types
import zlib
from collections import defaultdict
from typing import Any

from .. import channels, events
from ..core import callbacks
from ..core.digests import digest
from ..core.log import clock, emit, scratch_file
from ..core.walk import BY_NAME, COMPARISON, LONG, Node, attributes, is_a, length, walk
from ..loader import blind_spots, survey

_ENTRIES = {"__getitem__", "__getitems__", "__iter__", "__next__", "__call__", "forward"}
WHOLE_BYTES = 4 * 2**20  # A buffer up to this size is compared whole, and a larger one in places.
WHOLE_BUFFERS = 4  # At most this many are compared whole, besides the small ones.
SMALL_BYTES = 2**16
_began = clock()
_spent_s = 0.0


def install() -> None:
    callbacks.epoch_begins.subscribe(_compare)
    callbacks.next_pass_begins.subscribe(_answer)


def _compare(iterator: Any, loader: Any, previous_epoch: Any) -> None:
    """Remember the dataset as persistent workers start, and compare it in their later epochs."""
    if previous_epoch and previous_epoch.workers and hasattr(iterator, "_labkit_original"):
        iterator._labkit_original.compare(loader, previous_epoch.workers[0])
    elif loader.persistent_workers:
        iterator._labkit_original = Original(loader)


class Original:
    """A loader's dataset and collate function, as its workers got them."""

    def __init__(self, loader: Any) -> None:
        nodes = _nodes(loader.dataset, loader.collate_fn)
        _report_gaps(nodes)
        self.digests = _digests(nodes)
        self.asked: set[str] = set()

    def compare(self, loader: Any, worker: int) -> None:
        """Tell a worker what has changed, before a new epoch. Where epochs are short, some are left out."""
        global _spent_s
        began = clock()
        if _spent_s > 0.05 + (began - _began) / 400:
            return blind_spots.report("not compared")
        nodes = _nodes(loader.dataset, loader.collate_fn)
        now = _digests(nodes)
        changed = [path for path in now if self.digests.get(path, now[path]) != now[path]]
        if changed := [path for path in changed if path not in self.asked]:
            self.asked.update(changed)
            names = _read_by_workers(nodes)
            asked = {path: self.digests[path] for path in changed if _is_read(path, names, nodes)}
            with (
                contextlib.suppress(OSError),
                open(scratch_file(channels.CHANGED, worker), "w") as file,
            ):
                json.dump(asked, file)
        _spent_s += clock() - began


def _answer(dataset: Any, collate: Any, nth: int) -> None:
    """Report, in a worker, which of the parts that its rank has changed it still has as they were."""
    try:
        with open(scratch_file(channels.CHANGED)) as file:
            asked = json.load(file)
        os.unlink(file.name)
    except OSError:
        return
    now = _digests(_nodes(dataset, collate)) if asked else {}
    # An item is named by its container, and a part by the whole.
    stale = [
        re.sub(r"(\[(\d+|\.\.\.)\])+$", "", p) for p, then in asked.items() if now.get(p) == then
    ]
    paths = [p for p in stale if not any(p.startswith((f"{o}.", f"{o}[")) for o in stale)]
    if paths:
        emit(events.Stale(nth, list(dict.fromkeys(paths))[:5]))


def _nodes(dataset: Any, collate: Any) -> list[Node]:
    roots = {"dataset": dataset, "collate_fn": collate}
    return list(walk(roots, COMPARISON, every_atom=True))


def _report_gaps(nodes: list[Node]) -> None:
    """Report the first part of the dataset that is compared only in places."""
    sizes = {node.path: survey.buffer(node.value)[1] for node in nodes}
    long = [node.path for node in nodes if (length(node.value) or 0) > LONG]
    large = [path for path, size in sizes.items() if size > WHOLE_BYTES]
    middling = [path for path, size in sizes.items() if size >= SMALL_BYTES]
    gaps = [*long, *large, *middling[WHOLE_BUFFERS:]]
    if gaps or len(nodes) >= COMPARISON.objects:
        blind_spots.report("partly compared", gaps[0] if gaps else "dataset")


def _digests(nodes: list[Node]) -> dict[str, str]:
    """Return a digest of the content under each path."""
    contents = defaultdict(list)
    whole = WHOLE_BUFFERS
    for path, value, *_ in nodes:
        content = type(value).__name__, survey.content(value)
        if type(value) is types.FunctionType:
            content = value.__qualname__, value.__code__.co_firstlineno
        elif issubclass(type(value), BY_NAME) or is_a(value, "pathlib", "PurePath"):
            content = type(value).__name__, getattr(value, "__name__", None) or str(value)
        elif 0 < (size := survey.buffer(value)[1]) <= WHOLE_BYTES and (
            whole > 0 or size < SMALL_BYTES
        ):
            if size >= SMALL_BYTES:
                whole -= 1
            content = content[0], _checksum(value) or content[1]
        contents[path].append(content)
    return {path: digest(content, salt=b"") for path, content in contents.items()}


def _checksum(value: Any) -> int | None:
    """Return a checksum of a whole tensor or buffer, or None if it cannot be read in one piece."""
    with contextlib.suppress(TypeError, ValueError, RuntimeError, BufferError):
        if is_a(value, "torch", "Tensor"):  # `numpy()` would forbid it to be resized later.
            import ctypes

            address, size = survey.buffer(value)
            return zlib.crc32(ctypes.string_at(address, size)) if value.is_contiguous() else None
        return None if getattr(getattr(value, "dtype", 0), "hasobject", 0) else zlib.crc32(value)
    return None


def _read_by_workers(nodes: list[Node]) -> set[str]:
    """Return the names in the code that reading a sample can lead to. A sampler runs in the rank."""
    codes: dict[str, list[types.CodeType]] = defaultdict(list)
    for owner in {owner for node in nodes for owner in type(node.value).__mro__}:
        for name, member in vars(owner).items():
            codes[name] += [f.__code__ for f in _inside(member) if type(f) is types.FunctionType]
    for path, value, *_ in nodes:
        if type(value) is types.FunctionType:  # One in a list is called without a name.
            named = path != "collate_fn" and not path.endswith("]")
            codes[path.rpartition(".")[2] if named else "__call__"].append(value.__code__)
    names = {*_ENTRIES, "dataset", "collate_fn", "__self__", "func", "args", "keywords", "_modules"}
    waiting = [code for name in names for code in codes[name]]
    for code in waiting:
        new = {*code.co_names, *code.co_freevars} - names
        names |= new
        waiting += [inner for inner in code.co_consts if type(inner) is types.CodeType]
        waiting += [called for name in new for called in codes[name]]
    return names


def _inside(member: Any) -> list[Any]:
    """Return a member of a class, and the function that it wraps if it is a decorator's."""
    if type(member) is property:
        return [member.fget]
    if type(member) in (classmethod, staticmethod):
        return [member.__func__]
    return [member, attributes(member).get("__wrapped__")]


def _is_read(path: str, names: set[str], nodes: list[Node]) -> bool:
    """Return whether reading a sample can lead to this path.

    Accelerate tells its wrapper of a stream each epoch, whether or not the stream has a use for it.
    """
    owner = next((node.value for node in nodes if node.path == path.rpartition(".")[0]), None)
    steps = re.sub(r"\[.*?\]", "", path).split(".")
    return set(steps) <= names and not type(owner).__module__.startswith("accelerate.")
