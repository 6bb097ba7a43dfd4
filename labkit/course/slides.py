"""A deck of slides for each part, taken from the solved lessons, so that there is no second copy."""

import base64
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import nbformat
from markupsafe import Markup
from nbconvert.filters import markdown2html

from labkit.course.names import LESSONS, PARTS
from labkit.diagnose.lessons import NOTEBOOKS
from labkit.errors import AlreadyExists
from labkit.measure.host.files import check_writable
from labkit.views import html

_DRAWING = re.compile(r"!\[(.+?)\]\(\.\./(drawings/[\w-]+\.svg)\)")
Cell = nbformat.NotebookNode


class Slide(NamedTuple):
    title: str
    body: str = ""
    """HTML, as are the notes."""
    notes: str = ""
    picture: str = ""
    """A data URL."""
    alt: str = ""
    footer: str = ""


def write(folder: Path) -> list[Path]:
    """Write each part's deck as one file that needs nothing else, and return the files."""
    folder = folder.expanduser()
    check_writable(folder)
    files = [folder / f"part-{number}.html" for number in range(1, len(PARTS) + 1)]
    for file in files:
        if file.exists() and b"<title>labkit slides" not in file.read_bytes()[:200]:
            raise AlreadyExists(
                f"{file} exists and is not a deck of labkit's. Give another folder."
            )
    folder.mkdir(parents=True, exist_ok=True)
    stems = list(LESSONS.values())
    for file, (part, numbers) in zip(files, PARTS.items(), strict=True):
        lessons = [list(_of_lesson(stems[number])) for number in numbers]
        page = html.render("slides", part=part, lessons=lessons)
        file.write_text(page, encoding="utf-8")
    return files


def _html(markdown: str) -> Markup:
    """Return a lesson's prose as HTML, without its drawings, its headings and its links to other files."""
    text = re.sub(r"^#+ .*\n?", "", _DRAWING.sub("", markdown), flags=re.MULTILINE)
    return Markup(markdown2html(re.sub(r"\[([^\]]+)\]\([^)]+\)", r"\1", text)))


def _of_lesson(stem: str) -> Iterator[Slide]:
    """Yield a lesson's question, and then its predictions, results, pictures and key points in order."""
    notebook = nbformat.read(NOTEBOOKS / "solutions" / f"{stem}.ipynb", 4)
    opening, *cells = notebook.cells[1:]
    title, _, text = opening.source.removeprefix("# ").partition("\n")
    question, _, goals = text.partition("After this lesson you can:")
    yield Slide(title, _html(question), _html(f"After this lesson they can:{goals}"))
    heading = title
    machine = notebook.metadata["recorded_on"]
    asked_at = None  # The position of a prediction that has no result yet.
    for position, cell in enumerate(cells):
        if cell.cell_type == "markdown":
            headings = re.findall(r"^## (.+)", cell.source, re.MULTILINE) or [heading]
            heading = headings[-1]
            if cell.source.startswith("## Key points"):
                limits = f"When this does not hold:\n{cells[position + 1].source}"
                yield Slide("Key points", _html(cell.source), _html(limits))
            for alt, file in _DRAWING.findall(cell.source):
                data = base64.b64encode((NOTEBOOKS / file).read_bytes()).decode()
                drawing = f"data:image/svg+xml;base64,{data}"
                yield Slide(headings[0], notes=_html(cell.source), picture=drawing, alt=alt)
        elif "lab.predict(" in cell.source:
            asked_at = position
            notes = f"{_prose(cells[position::-1])}\n\nTake a show of hands before anyone runs the next cell."
            yield Slide("Predict", Markup(_outputs(cell, "text/html")[-1]), _html(notes))
        elif asked_at is not None:
            if re.search(r"^guess\w*\.compare\(", cell.source, re.MULTILINE):
                yield _result(cells, asked_at, position, machine)
                asked_at = None
        elif not heading.startswith(("Exercise", "Explore")):
            notes = f"{_prose(cells[position::-1])}\n\n{_prose(cells[position:])}"
            for picture in _pictures([cell]):
                yield _showing(Slide(heading, notes=_html(notes)), picture, machine)


def _prose(cells: list[Cell]) -> str:
    """Return the first of these cells that is prose."""
    return next((cell.source for cell in cells if cell.cell_type == "markdown"), "")


def _outputs(cell: Cell, kind: str) -> list[str]:
    return [out["data"][kind] for out in cell.get("outputs", []) if kind in out.get("data", {})]


def _pictures(cells: list[Cell]) -> list[dict[str, str]]:
    outputs = [out for cell in cells for out in cell.get("outputs", [])]
    return [out["data"] for out in outputs if "image/png" in out.get("data", {})]


def _showing(slide: Slide, picture: dict[str, str], machine: str) -> Slide:
    """Return the slide with a plot. One that was recorded elsewhere names its own machine."""
    alt = picture["text/plain"]
    lead = "Unless a plot names another machine: " if "Recorded:" in alt else "Recorded on: "
    data = f"data:image/png;base64,{picture['image/png'].strip()}"
    return slide._replace(picture=data, alt=alt, footer=f"{lead}{machine}.")


def _result(cells: list[Cell], asked_at: int, answered_at: int, machine: str) -> Slide:
    """Return a prediction's result, with the last picture since it was asked, or else its question."""
    printed = _outputs(cells[answered_at], "text/plain")
    said = next(text for text in printed if text.startswith("Result:"))
    sentence = said.removeprefix("Result: ").removesuffix(" You made no prediction.")
    slide = Slide("Result", _html(sentence), _html(_prose(cells[answered_at:])))
    if pictures := _pictures(cells[asked_at : answered_at + 1]):
        return _showing(slide, pictures[-1], machine)
    question = _outputs(cells[asked_at], "text/plain")[-1].partition("\n")[0]
    body = _html(f"{question}\n\n**{sentence}**")
    return slide._replace(body=body, footer=f"Recorded on: {machine}.")
