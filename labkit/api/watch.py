"""`watch`: the probe and the recorder, turned on a script of your own."""

import os
import shlex
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from labkit import host
from labkit.analysis.results import Results, write_summary
from labkit.errors import (
    InvalidValue,
    NotFound,
)
from labkit.host.files import StrPath
from labkit.launch.supervise import Control, Job, supervise
from labkit.records import folders
from labkit.records.run import Purpose


def watch(
    command: Sequence[StrPath] | str,
    *,
    out: StrPath | None = None,
    seconds: float | None = None,
    control: Control | None = None,
) -> Results:
    """Run a command unchanged and measure it. `seconds` stops a long one.

    A command that crashes, hangs or is interrupted still comes back with its findings. Text is
    split into words as a shell would, but no shell runs it.
    """
    argv = _resolve(_split(command) if isinstance(command, str) else list(map(str, command)))
    if seconds is not None and not seconds > 0:
        raise InvalidValue(f"seconds={seconds!r} is not valid. Use a number above 0.")
    # Other arguments may be tokens or the names of private data, so they are not stored.
    scripts = [
        Path(word).name
        for before, word in zip(argv, argv[1:], strict=False)
        if (word.endswith((".py", ".sh")) and os.path.isfile(word)) or before == "-m"
    ]
    job = Job(
        prepare=lambda _: (argv, {}),
        purpose=Purpose(
            mode="watch", settings={}, command=" ".join([Path(argv[0]).name, *scripts])
        ),
        timeout_s=seconds,
    )
    folder = folders.claim(out) if out is not None else None
    sys.stdout.flush()
    run = supervise(job, folder, control or Control())
    if folder is not None:
        write_summary(folder)
    return Results([run])


def _split(command: str) -> list[str]:
    try:
        return shlex.split(command, posix=host.system.posix)
    except ValueError as error:
        raise InvalidValue(
            f"{error} in {command!r}. Correct it, or give a list of words."
        ) from None


def _resolve(argv: list[str]) -> list[str]:
    """Find the program on the PATH, or else in this Python's own environment."""
    if not argv:
        raise InvalidValue(
            'There is no command to watch. Give one, such as ["python", "train.py"].'
        )
    if argv[0].endswith(".py") and os.path.isfile(argv[0]) and not os.access(argv[0], os.X_OK):
        return [sys.executable, *argv]
    program = shutil.which(argv[0]) or shutil.which(argv[0], path=os.path.dirname(sys.executable))
    if program is None:
        raise NotFound(
            f"The command {argv[0]!r} was not found. Check its spelling, or give its full path."
        )
    return [program, *argv[1:]]
