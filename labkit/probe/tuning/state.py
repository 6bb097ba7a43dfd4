"""What reading has changed in a dataset, and how to take that back before a trial."""

from __future__ import annotations

import ast
import dis
import inspect
import textwrap
import types
from typing import Any

from ..core.walk import BY_NAME, COMPARISON, attributes, is_a, is_users_class, names_used, walk
from ..loader import handles, survey

_HANDLE_METHODS = {"close", "release", "commit"}


class State:
    """A loader's dataset as it was before its first read."""

    def __init__(self, loader: Any) -> None:
        self.stream = is_a(loader.dataset, "torch.utils.data", "IterableDataset")
        self.nodes = list(walk(survey.parts(loader), COMPARISON))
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
        if self.stream:
            for node in self.nodes:
                if node.path.endswith(".__iter__") and type(node.value) is types.FunctionType:
                    steps = dis.get_instructions(node.value)
                    stored = [s.argval for s in steps if s.opname in ("STORE_ATTR", "STORE_GLOBAL")]
                    found += [node.path.removesuffix("__iter__") + name for name in stored]
                elif node.pickled and hasattr(type(node.value), "__next__"):
                    found.append(node.path)
        return found

    def is_plainly_split(self) -> bool:
        """Return whether a stream's code splits in a usual way, and never leaves a loop early."""
        functions = [node.value for node in self.nodes if self.stream and names_used(node.value)]
        try:
            trees = [
                ast.parse(textwrap.dedent(inspect.getsource(function))) for function in functions
            ]
        except (OSError, SyntaxError):
            return False
        nodes = [node for tree in trees for node in ast.walk(tree)]
        return any(map(_splits, nodes)) and not any(map(_may_be_a_quota, nodes))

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


def _arguments_of(node: ast.AST, function: str) -> list[str]:
    """Return the arguments' text, if the node is a call of that function."""
    if isinstance(node, ast.Call) and ast.unparse(node.func).rpartition(".")[2] == function:
        return [ast.unparse(argument) for argument in node.args]
    return []


def _splits(node: ast.AST) -> bool:
    """Return whether it takes every nth item, compares a remainder, or divides by the workers."""
    if isinstance(node, ast.Slice):
        return node.step is not None
    if isinstance(node, ast.Compare):
        return isinstance(node.left, ast.BinOp) and isinstance(node.left.op, ast.Mod)
    if isinstance(node, ast.BinOp) and isinstance(node.op, (ast.Div, ast.FloorDiv)):
        return "workers" in ast.unparse(node.right)
    return len(_arguments_of(node, "range")) == 3 or len(_arguments_of(node, "islice")) == 4


def _may_be_a_quota(node: ast.AST) -> bool:
    """Return whether it may end a worker's share after a count of its own."""
    if isinstance(node, ast.While) and isinstance(node.test, ast.Compare):
        return True
    if isinstance(node, (ast.For, ast.While)):
        return any(isinstance(inner, (ast.Break, ast.Return)) for inner in ast.walk(node))
    if any(argument.startswith("range(") for argument in _arguments_of(node, "zip")):
        return True
    return len(_arguments_of(node, "islice")) == 2
