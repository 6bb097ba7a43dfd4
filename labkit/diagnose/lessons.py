"""What a report says of a lesson, read from its notebook: the title and the key points."""

import json
import re
from pathlib import Path
from typing import NamedTuple

_PACKAGE = Path(__file__).parents[1]
# In a wheel the notebooks are inside the package. In a checkout they are beside it.
_PACKED = _PACKAGE / "course" / "notebooks"
NOTEBOOKS = _PACKED if _PACKED.is_dir() else _PACKAGE.parent / "notebooks"


class About(NamedTuple):
    title: str
    points: list[str]
    link: str


def about(stem: str, in_page: bool) -> About:
    """Return a lesson's title, key points and link.

    A saved report links to the key points at its end, and a notebook to the lesson beside it.
    """
    cells = json.loads((NOTEBOOKS / f"{stem}.ipynb").read_bytes())["cells"]
    text = "\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "markdown")
    points = text.partition("## Key points")[2].partition("\n## ")[0]
    beside = f"{stem}.ipynb" if Path(f"{stem}.ipynb").exists() else ""
    return About(
        title=re.sub(r"# (\d+)\.", r"Lesson \1:", text.partition("\n")[0]),
        points=[" ".join(point.split()) for point in points.split("\n- ")[1:]],
        link=f"#{stem}" if in_page else beside,
    )
