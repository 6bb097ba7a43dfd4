"""What a picture shows, in words, for a reader who cannot see it."""

from collections.abc import Iterator

import numpy as np
from matplotlib.axes import Axes
from matplotlib.container import ErrorbarContainer
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from labkit.views.labels import number


def words(figure: Figure) -> str:
    parts = (part for ax in figure.findobj(Axes) if ax.axison for part in _parts(ax))
    return " ".join(f"{' '.join(part.split()).rstrip('.')}." for part in parts if part)


def _parts(ax: Axes) -> Iterator[str]:
    """Yield the phrases that describe one plot: its title, axes, legend, values and remarks."""
    x = ax.get_xlabel()
    y = ax.get_ylabel()
    yield ax.get_title("left")
    yield " against ".join(filter(None, [y, x]))
    remarks = [text.get_text() for text in ax.texts if text.get_fontstyle() == "italic"]
    values = [text.get_text() for text in ax.texts if text.get_text() not in remarks]
    if not (x and y):  # Bars. Their names stand along one axis, and their values beside them.
        names = [
            label.get_text() for label in (ax.get_xticklabels() if y else ax.get_yticklabels())
        ]
        if len(values) == len(names):
            names = list(map(": ".join, zip(names, values, strict=True)))
            values = []
        yield "; ".join(names)
    if legend := ax.get_legend():
        courses = dict(_courses(ax))
        labels = [text.get_text() for text in legend.get_texts()]
        yield "Shown: " + "; ".join(label + courses.get(label, "") for label in labels)
    yield "; ".join(values)
    yield from remarks


def _courses(ax: Axes) -> Iterator[tuple[str, str]]:
    """Yield where each named line begins and ends. One that only marks a moment has no course."""
    for handle, label in zip(*ax.get_legend_handles_labels(), strict=True):
        line = handle[0] if isinstance(handle, ErrorbarContainer) else handle
        if isinstance(line, Line2D) and line.get_transform() is ax.transData:
            ends = [number(float(y)) for y in np.asarray(line.get_ydata(), float)]
            if ends:
                yield label, f", from {ends[0]} to {ends[-1]}" if ends[1:] else f", at {ends[0]}"
