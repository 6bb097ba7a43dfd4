"""The parts of a report or a table, each of which can be shown as plain text and as HTML."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

from markupsafe import Markup

from labkit.views import html


class Block(NamedTuple):
    text: str
    html: Callable[[], str]
    """It is called only if HTML is wanted, since pictures take long to draw."""
    terminal: Callable[[], Any] | None = None
    """It gives what `rich` draws in place of the text."""


class Shown:
    """A subclass lists its blocks, and is then shown in a terminal and in a notebook."""

    def _blocks(self) -> Iterable[Block]:
        raise NotImplementedError

    def __repr__(self) -> str:
        return as_text(self._blocks())

    def _repr_html_(self) -> str:
        return as_html(self._blocks())


def as_text(blocks: Iterable[Block]) -> str:
    return "\n\n".join(block.text for block in blocks if block.text)


def as_html(blocks: Iterable[Block]) -> str:
    return Markup("\n".join(block.html() for block in blocks))


def block(kind: str, text: str, *options: Any) -> Block:
    """Return a text in one of the forms of `parts.html`: heading, notice, error, tree or pre."""
    return Block(text, partial(html.part, kind, text, *options) if text else str)


def small_print(lines: list[str], tone: html.Tone) -> Block:
    return Block("\n".join(lines), partial(html.part, "small_print", lines, tone) if lines else str)


def table(frame: Any, **options: Any) -> Block:
    """Return a DataFrame. The options are those that `to_string` and `to_html` share."""

    def markup() -> str:
        head, end, body = frame.to_html(border=0, **options).rpartition("</thead>")
        wrapping = head.replace("_", "_<wbr>")  # In a narrow window, a column's name may wrap.
        return html.part("scrolling", Markup(wrapping + end + body))

    return Block(frame.to_string(**options) if len(frame) else "", markup)


def folded(title: str, inside: list[Block], opened: bool = False) -> Block:
    """Return blocks that HTML folds away under a title. As text they stand as they are."""
    return Block(as_text(inside), lambda: html.part("fold", title, as_html(inside), opened))
