"""What labkit raises on purpose. Each kind is also the built-in exception that fits it.

Any other exception from labkit is a bug, and the command shows its traceback.
"""

import contextlib
import sys


class LabkitError(Exception):
    """The message names the cause and the fix."""


class InvalidValue(LabkitError, ValueError):
    """A setting, argument or environment variable has a value that cannot be used."""


class InvalidType(LabkitError, TypeError):
    """An argument is unknown, or is the wrong kind of object."""


class InvalidSyntax(LabkitError, SyntaxError):
    """A dataset's file or cell is not valid Python."""


class OutOfRange(LabkitError, IndexError):
    """There is no item at that position."""


class Unavailable(LabkitError, ValueError):
    """The experiment is valid, but this machine cannot run it."""


class Unreadable(LabkitError, ValueError):
    """A saved run or summary is damaged, or comes from a newer labkit."""


class NotFound(LabkitError, FileNotFoundError):
    """A file, folder or command does not exist."""


class AlreadyExists(LabkitError, FileExistsError):
    """Writing there would overwrite something that is not labkit's."""


class NotWritable(LabkitError, PermissionError):
    """A folder cannot be written to."""


class DiskFull(LabkitError, OSError):
    """There is no room for a run."""


class SharedListError(LabkitError, OSError):
    """A SharedList's file is missing, damaged or could not be built."""


class LaunchError(LabkitError, RuntimeError):
    """A process or a run that labkit itself needed has failed."""


class MissingPackage(LabkitError, ImportError):
    """An optional package is needed for this."""


class Interrupted(KeyboardInterrupt):
    """Ctrl-C or a notebook's stop button ended a run."""

    def __str__(self) -> str:
        return "Stopped. labkit.last_results() has the measurements so far."

    def _render_traceback_(self) -> list[str]:
        """Return what IPython shows in place of the traceback."""
        return [str(self)]


class RunWarning(UserWarning):
    """A run did not succeed, or its repeats disagree. The results show the same."""


class StoppedEarly(RunWarning):
    """labkit could not go on with its own work. The results do not show why."""


def warn(text: str, lead: str = "") -> None:
    """Print a line on standard error. Unlike `warnings.warn` it never raises, so it cannot cost a run."""
    with contextlib.suppress(OSError, ValueError):
        print(f"{lead}labkit: {text}", file=sys.stderr, flush=True)
