"""Pieces of messages."""

import difflib
from collections.abc import Collection, Iterable
from typing import Any

from labkit.errors import InvalidValue


def nearest(text: object, choices: Iterable[Any]) -> str:
    """Return the end of an error message: the closest of the valid choices, and all of them."""
    known = {str(choice).lower(): choice for choice in choices}
    close = difflib.get_close_matches(str(text).lower(), known, n=1)
    guess = f"Did you mean {known[close[0]]!r}? " if close else ""
    return f"{guess}Choose from: {', '.join(map(repr, known.values()))}."


def check_choice(what: str, value: object, choices: Collection[Any]) -> None:
    """Raise unless a value is one of the choices. The message suggests the nearest."""
    if value not in choices:
        raise InvalidValue(f"There is no {what} {value!r}. {nearest(value, choices)}")


def counted(count: Any, noun: str) -> str:
    """Return text such as "1 run" or "2 runs"."""
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def listed(items: Iterable[object], most: int = 12) -> str:
    """Return text such as "a, b and c", with each item only once."""
    words = list(dict.fromkeys(map(str, items)))
    if len(words) > most:
        words[most - 1 :] = [f"{len(words) - most + 1} more"]
    if len(words) < 2:
        return "".join(words)
    return f"{', '.join(words[:-1])} and {words[-1]}"


def numbered(noun: str, numbers: Iterable[object]) -> str:
    """Return text such as "rank 0", or "ranks 0 and 1"."""
    text = listed(numbers)
    return f"{noun}s {text}" if " and " in text else f"{noun} {text}"


def when(condition: object, text: str) -> str:
    """Return the text if the condition holds, and else nothing."""
    return text if condition else ""


def in_mib(size: float, decimals: int = 0) -> str:
    """Return a size in MiB as text, such as "1,024 MiB"."""
    return f"{size:,.{decimals}f} MiB"
