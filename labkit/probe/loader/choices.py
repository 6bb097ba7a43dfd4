"""Finds the user's line that chose each library stage of a dataset, such as a transform.

The user cannot edit the library. So the classes and functions in the dataset are looked up by name in the
compiled code of the functions that built the loader, and of the user's functions that those can call.
"""

from __future__ import annotations

import dis
import types
from collections import defaultdict
from typing import Any

from .. import events
from ..core import places
from ..core.walk import BY_NAME, Node, is_a, is_users_class, with_nested

DATASET = "dataset"  # Stands for the stages that the dataset's own class has, such as decoding.
MAX_FUNCTIONS = 300


def functions_at_hand(frames: list[types.FrameType]) -> list[types.CodeType]:
    """Return the code of the user's frames, and of the user's functions that their modules know."""
    users = [frame for frame in frames if places.is_users(frame.f_code.co_filename)]
    found = [frame.f_code for frame in users]
    for frame in users:
        values = list(frame.f_globals.values())
        for owner in [value for value in values if _is_users_namespace(value)]:
            values += vars(owner).values()
        found += [value.__code__ for value in values if type(value) is types.FunctionType]
    return [code for code in dict.fromkeys(found) if places.is_users(code.co_filename)][
        :MAX_FUNCTIONS
    ]


def _is_users_namespace(value: Any) -> bool:
    if type(value) is types.ModuleType:
        return places.is_users(vars(value).get("__file__") or "<built-in>")
    return issubclass(type(value), type) and is_users_class(value)


def chosen_at(nodes: list[Node], functions: list[types.CodeType]) -> dict[str, str]:
    """Return the line that names each of a dataset's library stages.

    A name can be on several lines, as in the transforms for training and for validation. Then it is
    the line that is nearest to a name which is on only one.
    """
    names = {name for node in nodes if node.pickled and (name := _stage_name(node.value))}
    lines = defaultdict(set)
    for code in {code for function in functions for code in with_nested(function)} if names else ():
        if names.isdisjoint(code.co_names):
            continue
        line = code.co_firstlineno
        starts = dict(dis.findlinestarts(code))
        for step in dis.get_instructions(code):
            line = starts.get(step.offset) or line
            if (
                step.opname.startswith("LOAD")
                and step.opcode in dis.hasname
                and step.argval in names
            ):
                lines[step.argval].add(events.Place(code.co_filename, line))
    certain = [place for found in lines.values() if len(found) == 1 for place in found]
    chosen = {}
    for name, found in lines.items():
        near = [(abs(p.line - c.line), p) for p in found for c in certain if p.file == c.file]
        if near:
            chosen[name] = places.name(min(near)[1])
    datasets = (type(node.value).__name__ for node in nodes if _is_dataset(node.value))
    if named := [name for name in datasets if name in chosen]:
        chosen[DATASET] = chosen[named[-1]]
    return chosen


def _is_dataset(value: Any) -> bool:
    return is_a(value, "torch.utils.data", "Dataset")


def _stage_name(value: Any) -> str | None:
    """Return the name of a library's function, callable object or dataset."""
    if type(value) is types.FunctionType:
        return None if places.is_users(value.__code__.co_filename) else value.__name__
    kind = type(value)
    is_stage = (callable(value) and not issubclass(kind, BY_NAME)) or _is_dataset(value)
    is_library = kind.__module__ not in ("builtins", "functools") and not is_users_class(kind)
    return kind.__name__ if is_stage and is_library else None
