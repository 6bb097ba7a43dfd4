"""Recognises the objects whose state a worker copies or shares: generators, files and the like."""

from __future__ import annotations

import io
import os
import stat
import sys
import types
from typing import Any

from ..core import places
from ..core.digests import digest
from ..core.walk import BY_NAME, Node, is_a

_COMPILED_METHODS = (types.MethodDescriptorType, types.WrapperDescriptorType)
_UNDERSTOOD = ("numpy", "torch", "pandas")  # The walk can read their objects.
_DATABASES = ("sqlite3", "_dbm", "_gdbm")


def is_file(value: Any) -> bool:
    """Return whether it is a file on a disk that is open for reading."""
    kinds = (io.FileIO, io.BufferedReader, io.BufferedRandom, io.TextIOWrapper)
    if not issubclass(type(value), kinds):
        return False
    try:
        return value.readable() and stat.S_ISREG(os.fstat(value.fileno()).st_mode)
    except (OSError, ValueError):
        return False


def is_generator(value: Any) -> bool:
    """Return whether it is a random generator with a state of its own."""
    return (
        (is_a(value, "random", "Random") and not is_a(value, "random", "SystemRandom"))
        or is_a(value, "numpy.random", "Generator", "RandomState")
        or (is_a(value, "torch", "Generator") and value.device.type == "cpu")
    )


def is_compiled(value: Any) -> bool:
    """Return whether it keeps its state in native code, where the probe cannot look."""
    if issubclass(type(value), BY_NAME):
        return False
    for owner in type(value).__mro__:
        package = str(owner.__module__).partition(".")[0]
        known = package in _UNDERSTOOD or places.is_standard(package)
        if known and package not in _DATABASES:
            continue
        if any(type(member) in _COMPILED_METHODS for member in vars(owner).values()):
            return True
    return False


def has_a_shared_lock(nodes: list[Node]) -> bool:
    """Return whether one of these objects is a lock that holds between processes."""
    return any(is_a(node.value, "multiprocessing.synchronize", "SemLock") for node in nodes)


def state(value: Any) -> str | None:
    """Return a file's position, or a digest of a generator's state. Anything else has none."""
    if is_file(value):
        return str(os.lseek(value.fileno(), 0, os.SEEK_CUR))
    if not is_generator(value):
        return None
    if is_a(value, "random", "Random"):
        return digest(hash(sys.modules["random"].Random.getstate(value)[1]))
    if is_a(value, "torch", "Generator"):
        return digest(hash(tuple(value.get_state().tolist())))
    whole = value.bit_generator.state if hasattr(value, "bit_generator") else value.get_state(False)
    return digest([v.tobytes() if hasattr(v, "tobytes") else v for v in whole["state"].values()])


def global_states() -> dict[str, str | None]:
    numpy = sys.modules.get("numpy.random.mtrand")
    return {
        "the global generator of random": state(sys.modules["random"]._inst),
        "the global generator of torch": state(sys.modules["torch"].default_generator),
        "the global generator of numpy.random": state(numpy._rand) if numpy else None,
    }
