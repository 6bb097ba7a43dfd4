"""Walks the objects that a dataset can reach, without running its code or reading all of it.

Reading an object writes its reference count, and in a forked process that copies its page. So of
a long container only a few items are visited, each standing for its share of the rest.
"""

from __future__ import annotations

import dis
import functools
import itertools
import sys
import types
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

from . import own_job
from .places import is_users

LONG = 64  # A container with more items is only sampled.
ATOMS = (str, bytes, bytearray, int, float, complex, type(None), range)
# Pickle stores these by name, so a spawned worker imports them and gets nothing they refer to.
BY_NAME = (type, types.FunctionType, types.ModuleType)
_CONTAINERS: tuple[Any, ...] = (list, tuple, dict, set, frozenset, deque)
_METHODS = (types.MethodType, types.BuiltinMethodType)


class Budget(NamedTuple):
    """How far a walk goes."""

    objects: int
    items: int  # Those that are visited in each long container.


DATASET = Budget(objects=4000, items=12)  # In a rank, once for each loader.
IN_WORKER = Budget(objects=600, items=0)  # Reading an item would copy its page.
COMPARISON = Budget(objects=600, items=8)  # Of a dataset with what it was earlier.
VARIABLES = Budget(objects=3000, items=0)  # To find a container or a socket among them.
BATCH = Budget(objects=300, items=4)  # Also a few of a container's items.
EVERY_STEP = Budget(objects=40, items=2)
FINGERPRINT = Budget(objects=60, items=8)
EXHAUSTIVE = Budget(objects=20_000, items=12)  # Only to explain an error.


class Node(NamedTuple):
    """An object that a walk has reached."""

    path: str
    value: Any
    weight: float = 1.0  # How many objects this one stands for.
    container: str | None = None  # The path of the outermost long container around it.
    pickled: bool = True  # False for what is reached through a global or a closure.


def is_a(value: Any, module: str, *names: str) -> bool:
    """Return `isinstance` for classes of a module that may not be imported, ignoring proxies."""
    for name in names:
        kind = getattr(sys.modules.get(module), name, None)
        if isinstance(kind, type) and issubclass(type(value), kind):
            return True
    return False


def is_tensor(value: Any) -> bool:
    """Return whether it is a tensor that can be read without running a method of the user's."""
    return is_a(value, "torch", "Tensor") and not _is_users_subclass(value)


def is_array(value: Any) -> bool:
    """Return the same for a NumPy array."""
    return is_a(value, "numpy", "ndarray") and not _is_users_subclass(value)


def _is_users_subclass(value: Any) -> bool:
    kind = type(value)
    return kind.__module__ not in ("torch", "numpy") and any(map(is_users_class, kind.__mro__))


def attributes(value: Any) -> dict[str, Any]:
    """Return an object's own fields, from its `__dict__` and slots. Properties are not called."""
    try:
        found = dict(object.__getattribute__(value, "__dict__"))
    except (AttributeError, TypeError):
        found = {}
    for owner in type(value).__mro__:
        if "__slots__" in vars(owner):
            for name, slot in vars(owner).items():
                if isinstance(slot, types.MemberDescriptorType):
                    try:
                        found[name] = slot.__get__(value)
                    except AttributeError:
                        continue
    return found


def walk(
    roots: dict[str, Any], budget: Budget, *, every_atom: bool = False, show_keys: bool = False
) -> Iterator[Node]:
    """Yield the objects that the roots lead to, breadth first, so that each gets its shortest path.

    Two fields that are both 0 are one object. With `every_atom`, it is given under both paths.
    A dict's keys may be the user's data, so a path that is to be stored has `[#0]` for the first.
    """
    queue = deque(Node(path, value) for path, value in roots.items())
    seen: dict[int, Any] = {}
    while queue and len(seen) < budget.objects:
        node = queue.popleft()
        if id(node.value) in seen:
            if every_atom and issubclass(type(node.value), ATOMS):
                yield node
            continue
        seen[id(node.value)] = node.value
        yield node
        if not issubclass(type(node.value), ATOMS) and len(queue) < budget.objects:
            queue.extend(_children(node, budget.items, show_keys))


def length(value: Any) -> int | None:
    """Return the number of Python objects directly in a container, or None for anything else."""
    for container in _CONTAINERS:
        if issubclass(type(value), container):
            return container.__len__(value)
    return value.size if is_array(value) and value.dtype == object else None


def items_of(container: Any) -> Iterator[Any]:
    """Iterate over a built-in container, past any `__iter__` of a subclass."""
    base = next(base for base in _CONTAINERS if issubclass(type(container), base))
    return base.__iter__(container)


def names_used(value: Any) -> set[str]:
    """Return the global and attribute names in a function of the user's, nested code included."""
    if type(value) is not types.FunctionType or not is_users(value.__code__.co_filename):
        return set()
    return {name for code in with_nested(value.__code__) for name in code.co_names}


def names_in(nodes: list[Node]) -> set[str]:
    """Return the names in all of the user's functions that a walk has reached."""
    return {name for node in nodes for name in names_used(node.value)}


@functools.lru_cache(256)
def globals_read(function: types.CodeType) -> set[str]:
    """Return the global names that code reads, without attributes such as `self.epoch`."""
    steps = (step for code in with_nested(function) for step in dis.get_instructions(code))
    return {step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")}


def with_nested(function: types.CodeType) -> list[types.CodeType]:
    codes = [function]
    for code in codes:
        codes.extend(c for c in code.co_consts if isinstance(c, types.CodeType))
    return codes


def _items(value: Any, count: int, peek: int, show_keys: bool) -> list[tuple[str, Any]]:
    """Return a container's items, each after its step in a path. A long one gives only `peek`."""
    take = count if count <= LONG else peek
    if issubclass(type(value), dict):
        pairs = list(itertools.islice(dict.items(value), take))
        if count > LONG:
            return [("[...]", part) for pair in pairs for part in pair]
        if show_keys:
            return [(f"[{key!r}]", item) for key, item in pairs]
        return [(f"[#{position}]", item) for position, (_, item) in enumerate(pairs)]
    positions = [index * count // take for index in range(take)]
    for container in (list, tuple):
        if issubclass(type(value), container):
            return [
                (f"[{position}]", container.__getitem__(value, position)) for position in positions
            ]
    if is_a(value, "numpy", "ndarray"):
        return [(f"[{position}]", value.flat[position]) for position in positions]
    return [("[...]", item) for item in itertools.islice(items_of(value), take)]


def _children(node: Node, peek: int, show_keys: bool) -> Iterator[Node]:
    """Yield what an object leads to: its items, its fields, and the methods of the user's classes."""
    value = node.value
    kind = type(node.value)
    count = length(value)
    if count is not None:
        inner = node
        if count > LONG and peek:
            inner = node._replace(
                weight=node.weight * count / peek, container=node.container or node.path
            )
        for step, item in _items(value, count, peek, show_keys):
            yield inner._replace(path=node.path + step, value=item)
    if kind is types.FunctionType:
        yield from _reached_by_code(node)
    elif kind in _METHODS and not issubclass(type(value.__self__), BY_NAME):
        yield node._replace(path=f"{node.path}.__self__", value=value.__self__)
    elif kind is functools.partial:
        for name in ("func", "args", "keywords"):
            yield node._replace(path=f"{node.path}.{name}", value=getattr(value, name))
    elif is_a(value, "pandas", "DataFrame", "Series"):
        for block in value._mgr.blocks:
            yield node._replace(value=getattr(block.values, "_ndarray", block.values))
    elif not issubclass(kind, BY_NAME) and not is_a(value, "logging", "Logger"):
        for name, field in attributes(value).items():
            if issubclass(kind, dict) and dict.__contains__(value, name):
                continue  # It offers its keys as attributes too.
            wrapped = own_job.wraps_own_dataset(kind, name)
            yield node._replace(path=node.path if wrapped else f"{node.path}.{name}", value=field)
        for owner in kind.__mro__:
            if is_users_class(owner):
                for name, member in vars(owner).items():
                    if name in ("__getitem__", "__iter__", "__call__") or name[:2] != "__":
                        yield Node(f"{node.path}.{name}", member, pickled=False)


def is_users_class(owner: type) -> bool:
    file = getattr(sys.modules.get(owner.__module__), "__file__", None)
    return isinstance(file, str) and is_users(file)


def _reached_by_code(node: Node) -> Iterator[Node]:
    """Yield the globals and closure variables that a function of the user's refers to."""
    function = node.value
    for name in sorted(names_used(function) & function.__globals__.keys()):
        value = function.__globals__[name]
        if type(value) is types.ModuleType or name in globals_read(function.__code__):
            yield Node(name, value, pickled=False)
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):  # noqa: B905
        try:
            yield Node(f"{node.path}.{name}", cell.cell_contents, pickled=False)
        except ValueError:
            continue
