"""`watch`: the probe and the recorder, turned on a script of your own."""

import contextlib
import itertools
import math
import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

from labkit.diagnose import live
from labkit.errors import InvalidType, InvalidValue, NotFound
from labkit.lab import folder_summary
from labkit.lab.results import Results
from labkit.lab.steps import remember
from labkit.measure import host
from labkit.measure.host.files import StrPath
from labkit.measure.launch.supervise import Control, Job, supervise
from labkit.measure.records import folders
from labkit.measure.records.run import Purpose
from labkit.probe.core.walk import is_a

# The programs and modules whose `-m` names a module.
_LAUNCHERS = re.compile(
    r"(python[\d.]*|torchrun|accelerate|deepspeed)(\.exe)?"
    r"|torch\.distributed\.(run|launch)|accelerate\.commands\.launch"
)


def watch(
    command: Sequence[StrPath] | StrPath,
    *,
    out: StrPath | None = None,
    seconds: float | None = None,
    grace: float = 30,
    control: Control | None = None,
) -> Results:
    """Run a command unchanged and measure it. `seconds` stops a long one.

    A stop is SIGTERM, and SIGKILL only after `grace` seconds. A command that crashes, hangs or
    is interrupted still comes back with its findings. Text is split into words as a shell would,
    but no shell runs it.
    """
    return run_job(job_for(command, seconds, grace), out, control or Control())


def run_job(job: Job, out: StrPath | None, control: Control) -> Results:
    """Run a job from `job_for`, and save it in `out` if that is given."""
    folder = folders.claim(out) if out is not None else None
    sys.stdout.flush()
    try:
        run = supervise(job, folder, control)
        if folder is not None:
            if "incomplete" in run.meta:  # The script may have removed the folder.
                with contextlib.suppress(OSError):
                    folders.write(run, folders.claim(folder))
            folder_summary.update(folder, [run])
    except KeyboardInterrupt:
        remember(control)
        raise
    return Results([run])


def job_for(command: Sequence[StrPath] | StrPath, seconds: float | None, grace: float) -> Job:
    """Check the arguments of `watch`, and return the job that runs the command."""
    argv = _resolve(_words(command))
    if seconds is not None and not seconds > 0:
        raise InvalidValue(f"seconds={seconds!r} is not valid. Use a number above 0.")
    if not 0 <= grace < math.inf:
        raise InvalidValue(f"grace={grace!r} is not valid. Use a number of seconds from 0.")
    return Job(
        prepare=lambda _: (argv, {}),
        purpose=Purpose(mode="watch", settings={}, command=_name(argv)),
        timeout_s=seconds,
        grace_s=grace,
        announce=live.announce_silence,
        review=live.Reviewer(),
    )


def _name(argv: list[str]) -> str:
    """Return the program, its launchers and its script. Any other word may be a token, or private."""
    names = [Path(argv[0]).name]
    in_launcher = bool(_LAUNCHERS.fullmatch(names[0]))
    if names[0].endswith((".py", ".sh")):
        return names[0]
    for before, word in itertools.pairwise(argv):
        is_module = before in ("-m", "--module") and in_launcher
        if is_module or (word.endswith((".py", ".sh")) and os.path.isfile(word)):
            names.append(Path(word).name)
            if not _LAUNCHERS.fullmatch(word):
                break  # What follows is the script's own.
        elif word in ("-c", "-", "--no-python", "--no_python"):
            break
        elif _LAUNCHERS.fullmatch(Path(word).name):
            in_launcher = True  # As in `srun python`.
        elif word.endswith(".py") or os.path.exists(word):
            in_launcher = False  # It may be a script under another name.
    return " ".join(names)


def _words(command: Sequence[StrPath] | StrPath) -> list[str]:
    """Return a command as a list of words, whether it was given as text, a path or a list."""
    if is_a(command, "torch.utils.data", "DataLoader", "Dataset"):
        raise InvalidType(
            'watch takes a command, such as ["python", "train.py"]. For a DataLoader, use '
            "labkit.run(loader) or labkit.tune(loader)."
        )
    if isinstance(command, os.PathLike):
        command = [command]
    if not isinstance(command, Iterable):
        raise InvalidType(
            f'{command!r:.80} is no command. Give one, such as ["python", "train.py"].'
        )
    words = split(command) if isinstance(command, str) else list(map(str, command))
    # Only the program and its script: what ~ means in an argument is the script's business.
    return [
        os.path.expanduser(word) if not position or word.endswith((".py", ".sh")) else word
        for position, word in enumerate(words)
    ]


def join(words: list[str]) -> str:
    """Return a command as this system's shell takes it."""
    return shlex.join(words) if host.system.posix else subprocess.list2cmdline(words)


def split(command: str) -> list[str]:
    """Return the words in a command, as this system's shell would read them."""
    try:
        # On Windows a backslash is part of a path, and no escape.
        return shlex.split(command if host.system.posix else command.replace("\\", "\\\\"))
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
    program = shutil.which(argv[0]) or shutil.which(argv[0], path=os.path.dirname(sys.executable))
    script = program or argv[0]
    if os.path.isfile(script) and not (program and host.system.posix and _runs_itself(script)):
        if script.endswith(".py"):
            return [sys.executable, script, *argv[1:]]
        if host.system.posix and (program or script.endswith(".sh")):
            return [shutil.which("bash") or "/bin/sh", script, *argv[1:]]
    if program is None:
        raise NotFound(
            f"The command {argv[0]!r} was not found. Check its spelling, or give its full path."
        )
    return [program, *argv[1:]]


def _runs_itself(file: str) -> bool:
    """Return whether it is a binary, or text that names its interpreter. A shell runs other text too."""
    with contextlib.suppress(OSError), open(file, "rb") as opened:
        start = opened.read(80)
        return start.startswith(b"#!") or b"\0" in start
    return True
