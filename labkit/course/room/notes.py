"""What a learner's notebook notes in the room's folder, and how the instructor reads that.

Each kernel appends to a file of its own, with a random name. The folder is sticky, so nobody can replace
or remove another's file. A thread does the writing, so that a folder that is missing, full or hanging
never holds up a cell.
"""

import contextlib
import getpass
import os
import queue
import secrets
import stat
import threading
import time
from pathlib import Path
from typing import Annotated, Literal

import msgspec

FOLDER_VARIABLE = "LABKIT_ROOM"
NAME_VARIABLE = "LABKIT_NAME"
MAX_BYTES = 2**20  # Of each file, only so much of the end is read.
MAX_TEXT = 300
Text = Annotated[str, msgspec.Meta(max_length=MAX_TEXT)]
Size = Annotated[float, msgspec.Meta(ge=0, le=1e7)]


class Point(msgspec.Struct):
    """A run, as the two headline plots need it."""

    method: Literal["fork", "spawn", "forkserver"]
    num_workers: Annotated[int, msgspec.Meta(ge=1, le=1024)]
    first_batch_s: Size | None
    worker_uss_mib: Size | None


class Note(msgspec.Struct, omit_defaults=True):
    t: float
    name: Text
    lesson: Text
    kind: Literal["opened", "prediction", "answer", "check", "run"]
    about: Text = ""  # The question, the exercise or the step.
    text: Text = ""  # The choice, or the check's message.
    passed: bool = False
    point: Point | None = None


def learners_name() -> str:
    """Return the name that the learner has set, or else their login."""
    with contextlib.suppress(OSError, KeyError):  # In a container, a user may have no login.
        return os.environ.get(NAME_VARIABLE, "").strip() or getpass.getuser()
    return "learner"


class Notebook:
    """Notes what a learner does in one lesson, if there is a room."""

    def __init__(self, lesson: str) -> None:
        self.lesson = lesson
        self.folder = os.path.expanduser(os.environ.get(FOLDER_VARIABLE, ""))

    def note(
        self,
        kind: Literal["opened", "prediction", "answer", "check", "run"],
        about: str = "",
        text: str = "",
        passed: bool = False,
        point: Point | None = None,
    ) -> None:
        if self.folder:
            texts = (
                words[:MAX_TEXT].encode(errors="replace").decode()
                for words in (learners_name(), about, text)
            )
            name, about, text = texts
            _writer.put(
                self.folder, Note(time.time(), name, self.lesson, kind, about, text, passed, point)
            )


class _Writer:
    def __init__(self) -> None:
        self._waiting: queue.Queue[tuple[str, Note]] = queue.Queue(1000)
        self._thread: threading.Thread | None = None
        self._files: dict[str, str] = {}  # By folder.

    def put(self, folder: str, note: Note) -> None:
        with contextlib.suppress(queue.Full, RuntimeError):  # The latter if no thread can start.
            self._waiting.put_nowait((folder, note))
            if self._thread is None:
                thread = threading.Thread(target=self._write_all, daemon=True)
                thread.start()
                self._thread = thread

    def _write_all(self) -> None:
        while True:
            folder, note = self._waiting.get()
            try:
                self._write(folder, note)
            except (OSError, ValueError):
                self._files.pop(folder, None)  # The next note begins a new file.
            self._waiting.task_done()

    def _write(self, folder: str, note: Note) -> None:
        """Append a note to this kernel's file. A file is only ever made under a name that is new."""
        if folder not in self._files or not os.path.exists(self._files[folder]):
            file = os.path.join(folder, f"{secrets.token_hex(12)}.jsonl")
            Path(file).touch(exist_ok=False)
            # The instructor is another user. Learners cannot list the folder.
            os.chmod(file, 0o644)
            self._files[folder] = file
        with open(self._files[folder], "ab") as notes:
            notes.write(msgspec.json.encode(note) + b"\n")


_writer = _Writer()


class Reader:
    """Reads every note in a folder. Whatever else lies there, or is damaged, is passed over."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._known: dict[str, tuple[tuple[int, int], list[Note]]] = {}

    def notes(self) -> list[tuple[int, Note]]:
        """Return each note with the id of the user who owns its file, the oldest first."""
        found = []
        for file in self.folder.glob("*.jsonl"):
            with contextlib.suppress(OSError):
                status = file.lstat()
                if stat.S_ISREG(status.st_mode):
                    found += [(status.st_uid, note) for note in self._of_file(file, status)]
        return sorted(found, key=lambda pair: pair[1].t)

    def _of_file(self, file: Path, status: os.stat_result) -> list[Note]:
        """Return a file's notes. It is read again only if it has changed."""
        version = status.st_size, status.st_mtime_ns
        if self._known.get(file.name, (None,))[0] != version:
            with file.open("rb") as opened:
                opened.seek(max(0, status.st_size - MAX_BYTES))
                lines = opened.read(MAX_BYTES).splitlines()
            notes = []
            for line in lines:
                with contextlib.suppress(msgspec.MsgspecError, ValueError, RecursionError):
                    notes.append(msgspec.json.decode(line, type=Note))
            self._known[file.name] = version, notes
        return self._known[file.name][1]
