"""Shows a sentence from the middle of a cell."""

import sys
from typing import Any

from labkit.views import html


def shell() -> Any:
    """Return IPython, if this code runs in it."""
    return sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None


def in_kernel() -> bool:
    return hasattr(shell(), "kernel")


def cell_id() -> str | None:
    """Return the id of the cell that is running, if the front end has sent one."""
    return shell().kernel.get_parent().get("metadata", {}).get("cellId") if in_kernel() else None


def show(text: str, tone: html.Tone) -> None:
    if shell():
        from IPython.display import publish_display_data

        publish_display_data({"text/plain": text, "text/html": html.part("notice", text, tone)})
    else:
        print(text)
