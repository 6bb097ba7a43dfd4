"""Pieces of messages."""

import difflib
from collections.abc import Iterable
from typing import Any


def nearest(text: object, choices: Iterable[Any]) -> str:
    """The end of an error message: the closest of the valid choices, and all of them."""
    known = {str(choice).lower(): choice for choice in choices}
    close = difflib.get_close_matches(str(text).lower(), known, n=1)
    guess = f"Did you mean {known[close[0]]!r}? " if close else ""
    return f"{guess}Choose from: {', '.join(map(repr, known.values()))}."


def counted(count: Any, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def listed(items: Iterable[object], most: int = 12) -> str:
    """Such as "a, b and c", each only once."""
    words = list(dict.fromkeys(map(str, items)))
    if len(words) > most:
        words[most - 1 :] = [f"{len(words) - most + 1} more"]
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def numbered(noun: str, numbers: Iterable[object]) -> str:
    """Such as "rank 0", or "ranks 0 and 1"."""
    text = listed(numbers)
    return f"{noun}{'s' * (' and ' in text)} {text}"
