"""Names the stage of reading that a stack is in: opening, decoding, a transform, or collating.

A stage is whatever the innermost *composer* is calling. A composer is code that strings stages together:
a `Compose`, a library's generator, or a dataset's `__getitem__`. A generator of the user's is a stage itself.
"""

from __future__ import annotations

import dis
import functools
import inspect
import os
import re
from types import CodeType
from typing import NamedTuple

from ..core import places

_COMPOSES = re.compile(
    r"(Compose|Sequential|RandomApply|RandomChoice|RandomOrder|OneOf)\.(__call__|forward)"
)
_GETS_AN_ITEM = ("__getitem__", "__getitems__")
# What lies between a composer and its stage.
_PLUMBING = re.compile(
    r"-packages/(torch/(nn/modules/module|utils/data/|utils/_)|torchdata/|datasets/iterable_dataset"
    r"|webdataset/(filters|pipeline|tariterators|compat|utils|gopen)|torchvision/transforms/v2/_transform)"
)
_PICTURES = {"open": "open", "load": "decode", "convert": "decode"}  # Pillow decodes on first use.


class Stage(NamedTuple):
    name: str
    position: int  # Of its frame, in a stack that is innermost first.
    is_transform: bool = False


def qualified_name(code: CodeType) -> str:
    return getattr(code, "co_qualname", code.co_name)


def is_generator(code: CodeType) -> bool:
    return bool(code.co_flags & inspect.CO_GENERATOR) and code.co_name != "<genexpr>"


def of(stack: list[tuple[CodeType, int]], fetch: tuple[CodeType, int | None]) -> Stage:
    """Return the stage of the frames inside torch's `fetch`. Its last line is the call to collate."""
    if fetch[0].co_name == "fetch" and fetch[1] == _last_line(fetch[0]):
        return Stage("collate", len(stack) - 1)
    codes = [code for code, _ in stack]
    for position, code in enumerate(codes):
        if _composes(code):
            return _called_by(codes, position)._replace(is_transform=True)
        if is_generator(code) and places.is_users(code.co_filename):
            return Stage(_name(code), position)
        if is_generator(code) and _is_plumbing(code) and "-packages" in code.co_filename:
            return _called_by(codes, position)
    getters = [n for n, code in enumerate(codes) if _is_a_datasets(code)]
    return _in_a_dataset(codes, getters[0]) if getters else _called_by(codes, len(codes))


def _composes(code: CodeType) -> bool:
    return bool(_COMPOSES.fullmatch(qualified_name(code)))


def _is_a_datasets(code: CodeType) -> bool:
    """Return whether it is a dataset's way to get a sample, and not, say, a DataFrame's."""
    is_known = places.is_users(code.co_filename) or "dataset" in code.co_filename.lower()
    return code.co_name in _GETS_AN_ITEM and is_known


def _in_a_dataset(codes: list[CodeType], position: int) -> Stage:
    """Return the stage under a `__getitem__`. A helper that loads a picture counts as two stages."""
    for inner in reversed(range(position)):
        code = codes[inner]
        if f"{os.sep}PIL{os.sep}" in code.co_filename:
            if code.co_name in _PICTURES:
                return Stage(_PICTURES[code.co_name], inner)
            break
        if code.co_name in ("__call__", "forward"):
            return _called_by(codes, position)._replace(is_transform=True)
    stage = _called_by(codes, position)
    return stage._replace(name="open") if stage.name.endswith("_loader") else stage


def _called_by(codes: list[CodeType], position: int) -> Stage:
    """Return the first function under a composer that does work of its own, or else the composer."""
    for inner in reversed(range(position)):
        is_comprehension = codes[inner].co_name.endswith(("comp>", "genexpr>"))
        if not (_is_plumbing(codes[inner]) or is_comprehension):
            return Stage(_name(codes[inner]), inner)
    position = min(position, len(codes) - 1)
    return Stage(_name(codes[position]), position)


@functools.lru_cache(1024)
def _is_plumbing(code: CodeType) -> bool:
    is_standard = not places.is_users(code.co_filename) and "-packages" not in code.co_filename
    return is_standard or bool(_PLUMBING.search(code.co_filename.replace(os.sep, "/")))


def _name(code: CodeType) -> str:
    """Return a function's name, or for a transform's method that of its class."""
    name = qualified_name(code).rpartition("<locals>.")[2]
    owner, _, method = name.rpartition(".")
    of_a_transform = method in ("__call__", "forward") or "transforms" in code.co_filename
    return owner if owner and of_a_transform else name


@functools.lru_cache(8)
def _last_line(code: CodeType) -> int:
    return max(line or 0 for _, line in dis.findlinestarts(code))
