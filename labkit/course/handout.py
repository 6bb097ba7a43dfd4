"""The whole course as one HTML file, from the solutions and the learner's notebooks."""

import difflib
import re
from pathlib import Path

import nbformat
from nbconvert import HTMLExporter
from nbconvert.filters import markdown2html
from pygments.formatters import HtmlFormatter

from labkit.course.names import LESSONS
from labkit.diagnose.lessons import NOTEBOOKS
from labkit.errors import AlreadyExists
from labkit.measure.host.files import to_write
from labkit.views import html


def write(file: Path) -> None:
    file = to_write(file)
    if file.exists() and b"<title>labkit handout" not in file.read_bytes()[:200]:
        raise AlreadyExists(f"{file} exists and is not a labkit handout. Give another name.")
    exporter = HTMLExporter(template_name="basic")
    pages = {"summary": markdown2html((NOTEBOOKS / "summary.md").read_text(encoding="utf-8"))}
    for stem in LESSONS.values():
        pages[stem] = exporter.from_notebook_node(_with_exercises(stem))[0]
    titles = {name: re.findall(r"<h1[^>]*>(.*?)<a", text)[0] for name, text in pages.items()}
    link = re.compile(r'href="(?:\.\./)?(\w+)\.(?:ipynb|md)"')
    page = html.render(
        "handout",
        code_style=HtmlFormatter().get_style_defs(".highlight"),
        titles=titles,
        pages={name: link.sub(r'href="#\1"', text) for name, text in pages.items()},
    )
    file.write_text(page, encoding="utf-8")


def _with_exercises(stem: str) -> nbformat.NotebookNode:
    """Return a solved notebook, with each solution shown as starting code and a change to it."""
    learner, solved = (
        nbformat.read(NOTEBOOKS / f / f"{stem}.ipynb", 4) for f in (".", "solutions")
    )
    starts = (cell.source for cell in learner.cells if "exercise" in cell.metadata.get("tags", ()))
    cells = []
    for cell in solved.cells:
        if "solution" in cell.metadata.get("tags", ()):
            start = next(starts)
            lines = difflib.unified_diff(start.splitlines(), cell.source.splitlines(), n=1)
            change = "\n".join("  ..." if line[:2] == "@@" else line for line in [*lines][3:])
            text = f"**The starting code**\n\n```python\n{start}\n```\n\n"
            text += f"**What the solution changes** (`-` goes, `+` comes)\n\n```diff\n{change}\n```"
            cells.append(nbformat.v4.new_markdown_cell(text))
            cell.metadata["transient"] = {"remove_source": True}
        cells.append(cell)
    solved.cells = cells
    return solved
