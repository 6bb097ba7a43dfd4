"""Reads the indices of one batch, in whatever form a sampler gave them."""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from typing import Any

from .walk import is_array, is_tensor, items_of, length


def packed(index: Any) -> Sequence[Any] | None:
    """Return a batch's indices to be kept for a while. Plain numbers take least as an array."""
    if type(index) is list and index and type(index[0]) is int:
        try:
            return array("q", index)
        except (TypeError, OverflowError):
            pass
    return as_list(index)


def as_list(index: Any) -> list[Any] | None:
    """Return a batch's indices, with None for each if they are not numbers.

    A slice or an iterator gives no list: the one has no length, and reading would use up the other.
    """
    if type(index) is list:
        found = index[:]  # A sampler may fill the same list again.
        if found and type(found[0]) is int:
            return found
    elif type(index) is range:
        found = list(index)
    elif is_array(index) or is_tensor(index):
        found = index.tolist() if index.ndim == 1 else [index]
    elif length(index) is not None and not issubclass(type(index), dict):
        found = list(items_of(index))
    elif type(index) is slice or hasattr(type(index), "__next__"):
        return None
    else:
        found = [index]
    if found and type(found[0]).__module__ not in ("builtins", "numpy", "torch"):
        return [None] * len(found)
    return found
