"""`labkit room`: keeps two pages of the room up to date, one with names and one for the projector.

They are plain files that reload themselves, so nothing listens on a port.
"""

import base64
import contextlib
import os
import re
import stat
import time
from collections import Counter
from pathlib import Path

from matplotlib.figure import Figure

from labkit.course.names import LESSONS
from labkit.course.room import notes, overview
from labkit.errors import AlreadyExists, NotWritable, warn
from labkit.measure import host
from labkit.measure.host.files import check_writable, write_text
from labkit.plot import style
from labkit.views import html

PAGES = "pages"
EVERY_S = 0.7
# Everyone may add a file, only the instructor may list them, and only a file's owner may remove it.
_LETTER_BOX = stat.S_ISVTX | 0o733


def prepare(folder: Path) -> Path:
    """Make the room's folder, or accept an earlier room's. Return the private folder for its pages."""
    check_writable(folder)
    folder.mkdir(parents=True, exist_ok=True)
    pages = folder / PAGES
    if not pages.exists():
        for other in (entry for entry in folder.iterdir() if entry.suffix != ".jsonl"):
            raise AlreadyExists(
                f"{folder} holds other files, such as {other.name}, and a room's folder is open to every "
                "user. Give a new or empty folder."
            )
        pages.mkdir(mode=0o700)
    if host.system.posix:
        if {folder.stat().st_uid, pages.lstat().st_uid} != {os.geteuid()}:
            raise NotWritable(
                f"{folder} or its {PAGES} belongs to another user. Give a folder of your own."
            )
        folder.chmod(_LETTER_BOX)
    return pages


class Pages:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.pages = prepare(folder)
        self._reader = notes.Reader(folder)
        self._drawn: tuple[list[notes.Point], str] = ([], "")

    def write(self) -> None:
        """Write both pages from the notes as they are now."""
        room = overview.learners(self._reader.notes())
        lesson, points = overview.runs(room)
        if points != self._drawn[0]:
            self._drawn = points, _headline_plots(points) if points else ""
        present = Counter(learner.lesson for learner in room)
        values = {
            "now": time.time(),
            "clock": time.strftime("%H:%M:%S"),
            "count": len(room),
            "places": [(_title(name), present[name]) for name in LESSONS if present[name]],
            "spreads": overview.spreads(room),
            "plots": self._drawn[1],
            "plotted": _title(lesson) if lesson else "",
            "title_of": _title,
        }
        troubles = overview.troubles(room)
        write_text(
            self.pages / "room.html",
            html.render("room", **values, troubles=troubles, learners=room),
        )
        nameless = [_without_names(trouble, room) for trouble in troubles]
        write_text(
            self.pages / "projector.html",
            html.render("room", **values, troubles=nameless, learners=None),
        )

    def keep_current(self) -> None:
        """Write the pages again and again, until Ctrl-C. A folder that fails for a while is waited for."""
        failure = None
        with contextlib.suppress(KeyboardInterrupt):
            while True:
                time.sleep(EVERY_S)
                try:
                    self.write()
                    failure = None
                except OSError as error:
                    if failure is None:
                        warn(f"The pages cannot be written, and will be tried again: {error}")
                    failure = error


def _title(lesson: str) -> str:
    return f"{list(LESSONS).index(lesson)}. {lesson}"


def _without_names(trouble: overview.Trouble, room: list[overview.Learner]) -> overview.Trouble:
    """Return a trouble whose messages have no learner's name, and no path, which may hold one."""
    names = {learner.name.partition(" (user ")[0] for learner in room}
    words = [
        rf"(?<!\w){re.escape(name)}(?!\w)" for name in sorted(names, key=len, reverse=True) if name
    ]
    hidden = re.compile("|".join([r"\S*[/\\]\w+[/\\]\S*", *words]), re.IGNORECASE)
    return trouble._replace(
        messages=[(hidden.sub("…", text), count) for text, count in trouble.messages]
    )


def _headline_plots(points: list[notes.Point]) -> str:
    """Return the two headline plots with a dot for each run, as a PNG in base64."""
    figure = Figure(figsize=(11, 3.8), layout="constrained")
    titles = {"worker_uss_mib": "Memory per worker", "first_batch_s": "Start-up"}
    for ax, (column, title) in zip(figure.subplots(1, 2), titles.items(), strict=True):
        style.axes(ax)
        for position, (method, (colour, marker)) in enumerate(style.METHODS.items()):
            known = [p for p in points if p.method == method and getattr(p, column) is not None]
            if known:
                places = [point.num_workers + 0.08 * (position - 1) for point in known]
                sizes = [getattr(point, column) for point in known]
                ax.scatter(
                    places, sizes, 60, colour, marker=marker, alpha=0.5, label=method, clip_on=False
                )
        ax.set_xticks(sorted({point.num_workers for point in points})[:12])
        ax.set_ylim(bottom=0)
        ax.set_title(title, fontsize=15, fontweight="bold", loc="left")
        ax.set_xlabel("Workers per rank (num_workers)", fontsize=13)
        ax.set_ylabel(style.NAMES[column].replace(", ", ",\n"), fontsize=13)
        if ax.collections:
            ax.legend(frameon=False, fontsize=12)
    return base64.b64encode(style.as_png(figure)).decode()
