"""Fills the templates. Jinja escapes every value, so a user's text stays text."""

import base64
import re
from collections.abc import Callable
from typing import Any, Literal

import jinja2
from markupsafe import Markup, escape

Tone = Literal["problem", "note", "good", "info", "quiet", "plain"]


def _prose(text: str) -> Markup:
    """Escaped text, with `backticks` as code."""
    return Markup(re.sub(r"`([^`]+)`", r"<code>\1</code>", str(escape(text))))


_templates = jinja2.Environment(
    loader=jinja2.PackageLoader("labkit.views"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.filters["prose"] = _prose


def render(template: str, **values: Any) -> str:
    return _templates.get_template(f"{template}.html").render(**values)


def _part(name: str, *values: Any) -> str:
    return str(getattr(_templates.get_template("parts.html").module, name)(*values))


def notice(text: str, tone: Tone) -> str:
    return _part("notice", text, tone)


def pre(text: str) -> str:
    return _part("pre", text)


def tree(text: str) -> str:
    return _part("tree", text)


def picture(draw: Callable[..., Any], results: Any, *size: tuple[float, float]) -> tuple[str, str]:
    """A picture in base 64, and its alt text."""
    from labkit.plot.style import described_png  # Most views need no matplotlib.

    data, words = described_png(draw, results, *size)
    return base64.b64encode(data).decode(), words


def error(text: str) -> str:
    return _part("error", text)
