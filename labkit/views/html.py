"""Fills the templates. Jinja escapes every value, so a user's text stays text."""

import re
from typing import Any, Literal

import jinja2
from markupsafe import Markup, escape

Tone = Literal["problem", "note", "good", "info", "quiet", "plain"]


def _prose(text: str) -> Markup:
    """Return escaped text, with `backticks` as code."""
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


def part(name: str, *values: Any) -> str:
    """Return the HTML of one of the macros in `parts.html`."""
    return str(getattr(_templates.get_template("parts.html").module, name)(*values))
