"""The lengths of datasets and samplers, learnt without calling a `__len__` of the user's.

Such a method may draw random numbers or take minutes. torch's samplers call it anyway, so `len` is
replaced in their modules by a function that remembers the answer.
"""

from __future__ import annotations

import threading
import weakref
from typing import Any

from ..core.hooks import after_import
from ..core.log import WATCHING
from ..core.walk import is_a, is_users_class

# A `__len__` in these modules does nothing but arithmetic on other lengths.
_MODULES = (
    "torch.utils.data.dataset",
    "torch.utils.data.distributed",
    "torch.utils.data.sampler",
    "torchdata.stateful_dataloader.sampler",
    "accelerate.data_loader",
)
_answers: dict[int, tuple[weakref.ref[Any], int]] = {}  # By the id of the object.


class _Asker(threading.local):
    is_probe = False


_asker = _Asker()


def install() -> None:
    if WATCHING:
        for name in _MODULES:
            after_import(name, lambda module: setattr(module, "len", _len))


def of(value: Any) -> int | None:
    """Return an object's length, or None if it has none or the script has not yet asked for it."""
    _asker.is_probe = WATCHING
    try:
        return _len(value)
    except (TypeError, NotImplementedError):
        return None
    finally:
        _asker.is_probe = False


def _len(value: Any) -> int:
    """Return `len(value)`, and remember it. The probe itself gets only what is harmless to ask."""
    kind = type(value)
    key = id(value)
    if kind is list:  # A BatchSampler asks this of every batch.
        return len(value)
    if _asker.is_probe and not _is_harmless(kind):
        if key not in _answers:
            raise NotImplementedError
        return _answers[key][1]
    count = len(value)
    if kind.__weakrefoffset__ and not is_a(value, "torch", "Tensor"):
        forget = _answers.pop  # The module's names are gone as Python exits.
        _answers[key] = weakref.ref(value, lambda _: forget(key, None)), count
    return count


def _is_harmless(kind: type) -> bool:
    """Return whether asking for the length of such an object runs no code but Python's and torch's."""
    if any(map(is_users_class, kind.__mro__)):
        return False
    method = getattr(kind, "__len__", None)
    owner = getattr(method, "__objclass__", method)  # A compiled method has no module of its own.
    return getattr(owner, "__module__", None) in (*_MODULES, "builtins", "numpy", "torch._tensor")
