"""Wraps functions of a module at the moment the script imports it."""

from __future__ import annotations

import functools
import inspect
import os
import sys
import types
from collections.abc import Callable
from typing import Any

from .log import guard

_waiting: dict[str, list[Callable[[Any], None]]] = {}


def after_import(name: str, action: Callable[[Any], None]) -> None:
    """Call `action(module)` once the module has run, or now if it already has."""
    if name in sys.modules:
        with guard:
            action(sys.modules[name])
        return
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)
    _waiting.setdefault(name, []).append(action)


def wrap(module: str, path: str, hook: Callable[..., Any], optional: bool = False) -> None:
    """Route calls of `module.path` through `hook(original, *args, **kwargs)`.

    An `optional` name is one that some versions of its library lack.
    """

    def patch(imported: Any) -> None:
        if optional and not _has(imported, path):
            return
        parent, _, name = path.rpartition(".")
        owner = _find(imported, parent) if parent else imported
        if _find(imported, path) is not None:
            _replace(owner, name, hook)

    after_import(module, patch)


def replace(module: str, path: str, make: Callable[[Any], Callable[..., Any]]) -> None:
    """Replace a method by `make(original)`. For code that runs at every step, this saves a call."""

    def patch(imported: Any) -> None:
        parent, _, name = path.rpartition(".")
        if (original := _find(imported, path)) is not None:
            setattr(_find(imported, parent), name, functools.wraps(original)(make(original)))

    after_import(module, patch)


def wrap_in_family(module: str, base: str, hooks: dict[str, Callable[..., Any]]) -> None:
    """Wrap these methods wherever a class or any subclass of it, now or later, defines them."""

    def patch(owner: type) -> None:
        for name in hooks.keys() & vars(owner).keys():
            if isinstance(vars(owner)[name], types.FunctionType):
                _replace(owner, name, hooks[name])
        subclass: type
        for subclass in type.__subclasses__(owner):
            patch(subclass)

    def begin(imported: Any) -> None:
        root = _find(imported, base)

        def made(subclass: Any, **kwargs: Any) -> None:
            super(root, subclass).__init_subclass__(**kwargs)
            with guard:
                patch(subclass)

        if root is not None:
            patch(root)
            root.__init_subclass__ = classmethod(made)

    after_import(module, begin)


def _replace(owner: Any, name: str, hook: Callable[..., Any]) -> None:
    """Replace a function of a class or module with one that calls `hook(original, ...)`."""
    original = getattr(owner, name)
    exiting = sys.is_finalizing

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if exiting():  # The probe's modules, and even the built-in names, may be gone by now.
            return original(*args, **kwargs)
        return hook(original, *args, **kwargs)

    static = isinstance(vars(owner).get(name), staticmethod)
    setattr(owner, name, staticmethod(wrapper) if static else wrapper)


def before_call(module: str, path: str, action: Callable[..., Any], optional: bool = False) -> None:
    """Call `action` with the same arguments each time `module.path` is about to be called."""

    def hook(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with guard:
            action(*args, **kwargs)
        return original(*args, **kwargs)

    wrap(module, path, hook, optional)


def after_call(module: str, path: str, action: Callable[..., Any], optional: bool = False) -> None:
    """Call `action` with the same arguments each time `module.path` has returned."""

    def hook(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        with guard:
            action(*args, **kwargs)
        return result

    wrap(module, path, hook, optional)


def at_fork(**hooks: Callable[[], Any]) -> None:
    """Call `os.register_at_fork`, on a system that can fork."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(**hooks)


def expect(module: str, path: str, *attributes: str) -> None:
    """Report it at once if `module.path` is gone, or is a function that sets other attributes."""

    def check(imported: Any) -> None:
        found = _find(imported, path)
        if found is not None:
            for name in attributes:
                if name not in inspect.unwrap(found).__code__.co_names:
                    guard.note("AttributeError", f"{module}.{path.rpartition('.')[0]}.{name}")

    after_import(module, check)


def _has(module: Any, path: str) -> bool:
    found = functools.reduce(
        lambda owner, name: getattr(owner, name, None), path.split("."), module
    )
    return found is not None


def _find(module: Any, path: str) -> Any:
    """Return `module.path`. torch's private names change, so a missing one is logged as a fault."""
    try:
        return functools.reduce(getattr, path.split("."), module)
    except AttributeError:
        guard.note("AttributeError", f"{module.__name__}.{path}")
        return None


class _Finder:
    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> Any:
        """Find a module as usual, and have the waiting actions run once it has been executed."""
        if name not in _waiting:
            return None
        others = [f for f in sys.meta_path if f is not _Finder and hasattr(f, "find_spec")]
        spec: Any = next(filter(None, (f.find_spec(name, path, target) for f in others)), None)
        if spec is None or getattr(spec.loader, "name", None) != name:
            return spec  # A loader that serves many modules must not be changed.
        execute = spec.loader.exec_module

        def execute_then_act(module: Any) -> None:
            execute(module)
            for action in _waiting.pop(name, []):
                with guard:
                    action(module)

        spec.loader.exec_module = execute_then_act
        return spec
