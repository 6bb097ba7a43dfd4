"""What reading has changed in a dataset, and how to take that back before a trial."""

from __future__ import annotations

import dis
import types
from typing import Any

from .. import handles, survey
from ..walk import BY_NAME, WORKER_BUDGET, attributes, is_a, is_users_class, walk

_HANDLE_METHODS = {"close", "release", "commit"}


class State:
    """A loader's dataset as it was before its first read."""

    def __init__(self, loader: Any) -> None:
        self.stream = is_a(loader.dataset, "torch.utils.data", "IterableDataset")
        self.nodes = list(walk(survey.parts(loader), budget=WORKER_BUDGET, peek=2))
        objects = [n for n in self.nodes if n.pickled and not issubclass(type(n.value), BY_NAME)]
        self.fields = [(node, attributes(node.value)) for node in objects]
        self.empty = [n.value for n in objects if type(n.value) in (dict, list) and not n.value]

    def changed(self) -> list[str]:
        """Return the counters and positions that a worker, which has a copy, would lose or miss."""
        found = []
        for node, before in self.fields:
            for name, now in attributes(node.value).items():
                counts = type(before.get(name)) in (int, float, str) and "pid" not in name
                if counts and (type(now) is not type(before[name]) or now != before[name]):
                    found.append(f"{node.path}.{name}")
        for node in self.nodes if self.stream else ():
            if node.path.endswith(".__iter__") and type(node.value) is types.FunctionType:
                steps = dis.get_instructions(node.value)
                stored = [s.argval for s in steps if s.opname in ("STORE_ATTR", "STORE_GLOBAL")]
                found += [node.path.removesuffix("__iter__") + name for name in stored]
            elif node.pickled and hasattr(type(node.value), "__next__"):
                found.append(node.path)
        return found

    def closable(self) -> list[str]:
        compiled = [node for node in self.nodes if handles.is_compiled(node.value)]
        return [node.path for node in compiled if _HANDLE_METHODS & set(dir(type(node.value)))]

    def restore(self) -> None:
        """Forget what the user's objects have opened or cached on first use, as a new script would."""
        for node, before in self.fields:
            if is_users_class(type(node.value)) and hasattr(node.value, "__dict__"):
                vars(node.value).clear()
                vars(node.value).update(before)
        for container in self.empty:
            container.clear()
