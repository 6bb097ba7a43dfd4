"""Reads from a shell command which files it will change. Other programs announce nothing."""

from __future__ import annotations

import glob
import os
import re
import shlex
from collections.abc import Iterator
from string import Template

_CHANGE_EVERY_ARGUMENT = ("rm", "rmdir", "mv", "tee", "touch", "truncate", "mkdir")
_WRITE_INTO_THE_LAST = ("cp", "ln", "mv")
_BEFORE_A_COMMAND = ("then", "else", "do", "{", "exec")


def changed_by(words: list[str], folder: str) -> Iterator[str]:
    """Yield the paths that a command changes, if it is run in a folder."""
    return _in_command(words, folder, dict(os.environ), callers=())


def _in_command(
    words: list[str], folder: str, variables: dict[str, str], callers: tuple[str, ...]
) -> Iterator[str]:
    """Yield what one command changes. `callers` are the scripts that led to it, and are not read again."""
    program = os.path.basename(words[0])
    if program in ("sh", "bash", "zsh") and "-c" in words[1:-1]:
        yield from _in_script(words[words.index("-c") + 1], folder, variables, callers)
        return
    arguments = [os.path.join(folder, word) for word in words[1:] if not word.startswith("-")]
    for script in (os.path.join(folder, words[0]), *arguments[:1]):
        real = os.path.realpath(script)
        if script.endswith(".sh") and os.path.isfile(real) and real not in callers:
            with open(real, errors="replace") as file:
                yield from _in_script(file.read(), folder, variables, (*callers, real))
    if program in _WRITE_INTO_THE_LAST and arguments:
        target = arguments.pop()
        if os.path.isdir(target) and not os.path.islink(target):
            yield from (os.path.join(target, os.path.basename(source)) for source in arguments)
        else:
            yield target
    if program in _CHANGE_EVERY_ARGUMENT:
        makes_only = program in ("mkdir", "touch")
        yield from (path for path in arguments if not (makes_only and os.path.isdir(path)))


def _in_script(
    text: str, folder: str, inherited: dict[str, str], callers: tuple[str, ...]
) -> Iterator[str]:
    """Yield the paths that shell code changes. It follows `cd` and plain variables, and runs nothing."""
    variables = dict(inherited)
    for raw in _commands(text):
        words: list[str] = []
        redirected = False
        for word in raw:
            word = os.path.expanduser(Template(word).safe_substitute(variables))
            if redirected:
                yield os.path.join(folder, word)
            elif ">" in word and not word.strip("<>&|"):
                pass
            elif words in ([], ["export"]) and re.match(r"\w+=", word):
                name, _, value = word.partition("=")
                variables[name] = value
            elif words and re.search(r"[*?]", word):
                words += glob.glob(os.path.join(glob.escape(folder), word))
            elif words or word not in _BEFORE_A_COMMAND:
                words.append(word)
            redirected = word in (">", ">>", "&>", "&>>", ">|")
        if len(words) == 2 and words[0] == "cd":
            folder = os.path.join(folder, words[1])
        elif words:
            yield from _in_command(words, folder, variables, callers)


def _commands(text: str) -> Iterator[list[str]]:
    """Yield the words of each simple command. A line with an open quote is left out."""
    for line in text.replace("\\\n", " ").splitlines():
        lexer = shlex.shlex(line, posix=True, punctuation_chars=True)
        lexer.whitespace_split = True
        try:
            words = list(lexer)
        except ValueError:
            continue
        command: list[str] = []
        for word in [*words, ";"]:
            if word.strip(";&|()"):
                command.append(word)
            elif command:
                yield command
                command = []
