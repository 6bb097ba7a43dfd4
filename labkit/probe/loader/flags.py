"""Notes the options that argparse gave a script, since one of them may set its workers."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable
from typing import Any, TypedDict

from ..core.hooks import wrap
from ..core.log import guard


class Flag(TypedDict):
    """An option of the script's argparse parser."""

    names: list[str]
    dest: str
    value: int
    from_end: int  # It may be given before this many of the command's last words.


_OF_WORKERS = re.compile(r"worker|^(j|nw)$")
parsed: list[Flag] = []


def install() -> None:
    wrap("argparse", "ArgumentParser.parse_known_args", _parse)


def _parse(
    original: Callable[..., Any], parser: Any, args: Any = None, *more: Any, **kw: Any
) -> Any:
    """Parse as usual, and note each option that has a whole number."""
    namespace, rest = original(parser, args, *more, **kw)
    with guard:
        words = sys.argv[1:]
        # A subcommand's parser gets only the last words, and its options belong among those.
        is_tail = isinstance(args, list) and args == words[len(words) - len(args) :]
        for action in parser._actions:
            value = getattr(namespace, action.dest, None)
            if action.option_strings and type(value) is int:
                names = list(action.option_strings)
                count = len(args if is_tail else words)
                parsed.append(Flag(names=names, dest=action.dest, value=value, from_end=count))
    return namespace, rest


def for_workers(count: int, names_in_use: set[str]) -> str | None:
    """Return the option that sets a loader's workers: it has that value, and the calling code reads it."""
    found = {
        max(flag["names"], key=len)
        for flag in parsed
        if _OF_WORKERS.search(flag["dest"])
        and flag["value"] == count
        and flag["dest"] in names_in_use
    }
    return found.pop() if len(found) == 1 else None
