"""Puts settings in the user's terms: finds the option of their command that a setting comes from."""

import ast
import contextlib
import re
from pathlib import Path
from typing import Any

from labkit.probe.events import Place
from labkit.probe.tuning import messages

_PATTERNS = {
    "num_workers": re.compile(r"worker|^-*(j|nw)$"),
    "prefetch_factor": re.compile("prefetch"),
}
_KEYWORDS = {
    "num_workers": ("num_workers", "workers", "dataloader_num_workers"),
    "prefetch_factor": ("prefetch_factor", "dataloader_prefetch_factor"),
}
_OTHER_LOADERS = re.compile("val|test")


def _sources(held: messages.Held) -> list[tuple[ast.Module, int]]:
    """Return the parsed file and the line of each place that built the loader."""
    found = []
    for place in map(Place.parse, held.lines):
        with contextlib.suppress(OSError, SyntaxError):
            found.append((ast.parse(Path(held.folder, place.file).read_bytes()), place.line))
    return found


def _given(held: messages.Held, setting: str) -> ast.expr | None:
    """Return the expression that the user's code passes for a setting."""
    for tree, line in _sources(held):
        for call in ast.walk(tree):
            if isinstance(call, ast.Call) and call.lineno <= line <= (call.end_lineno or 0):
                for keyword in call.keywords:
                    if keyword.arg in _KEYWORDS[setting]:
                        return keyword.value
    return None


def _last_name(node: ast.AST | None) -> str | None:
    """Return `workers` for `workers`, `args.workers` or `config["workers"]`."""
    if isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Constant):
        return str(node.slice.value)
    return getattr(node, "attr", None) or getattr(node, "id", None)


def is_named(held: messages.Held, setting: str) -> bool:
    """Return whether a setting's name is anywhere in the files that built the loader."""
    return any(setting in ast.unparse(tree) for tree, _ in _sources(held))


def divided_by(held: messages.Held) -> str | None:
    """Return the value that sets the workers, if the script also divides something by it."""
    given = _given(held, "num_workers")
    if given is None or (name := _last_name(given)) is None:
        return None
    for node in (node for tree, _ in _sources(held) for node in ast.walk(tree)):
        if not (isinstance(node, ast.BinOp) and isinstance(node.op, ast.Div | ast.FloorDiv)):
            continue
        if name in map(_last_name, ast.walk(node.right)):
            return ast.unparse(given)
    return None


def command_with(
    words: list[str], held: messages.Held, changes: dict[str, Any]
) -> list[str] | None:
    """Return the command with these settings in it, or None unless it has an option for each."""
    reaches_script = words[len(words) - len(held.arguments) :] == held.arguments
    reaches_script = reaches_script and not any(
        word.endswith(".sh") or word == "-c" for word in words[:3]
    )
    changed: list[str] | None = words
    for setting, value in changes.items():
        if changed is None or setting not in _PATTERNS or value is None:
            return None
        changed = _with(changed, held, setting, value, reaches_script)
    return changed if changes else None


def _with(
    words: list[str], held: messages.Held, setting: str, value: int, may_add: bool
) -> list[str] | None:
    """Return the command with one setting changed or added, or None if it has no option for that."""
    pattern = _PATTERNS[setting]
    present = str(held.settings[setting])
    given = _given(held, setting)
    if given is not None and _last_name(given) is None:
        return None  # It is a number in the code, or is computed there.
    flags = [
        flag
        for flag in held.flags
        if pattern.search(flag["dest"]) and str(flag["value"]) == present
    ]
    named = [flag for flag in flags if flag["dest"] == _last_name(given)]
    flags = named or [flag for flag in flags if not _OTHER_LOADERS.search(flag["dest"])]
    if len({flag["dest"] for flag in flags}) > 1:
        return None

    def sets_it(name: str) -> bool:
        if flags:  # argparse also takes the start of a long name.
            return any(
                known == name or (known.startswith(name) and len(name) > 3)
                for known in flags[0]["names"]
            )
        return bool(pattern.search(name.lower())) and not _OTHER_LOADERS.search(name.lower())

    for position in reversed(range(1, len(words))):
        joined = re.fullmatch(rf"(.+=|-[a-zA-Z]){present}", words[position])
        if joined and sets_it(joined[1].removesuffix("=")):
            return [*words[:position], f"{joined[1]}{value}", *words[position + 1 :]]
        if (
            words[position] == present
            and words[position - 1].startswith("-")
            and sets_it(words[position - 1])
        ):
            return [*words[:position], str(value), *words[position + 1 :]]
    # It is a default. A word that is added reaches the script only if no shell stands between.
    if may_add and flags:
        position = len(words) - flags[0]["from_end"]
        return [*words[:position], max(flags[0]["names"], key=len), str(value), *words[position:]]
    if may_add and held.hydra and isinstance(given, ast.Attribute):
        return [*words, f"{ast.unparse(given).partition('.')[2]}={value}"]
    return None
