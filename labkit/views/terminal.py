"""Writing to a terminal: blocks with colour and wrapping, and a line beside a running job's output."""

import contextlib
import math
import os
import re
from collections.abc import Iterable
from typing import TextIO

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from labkit.views.blocks import Block, as_text

MAX_WIDTH = 110


def harmless(text: str) -> str:
    """Return text without the control characters that a file's name may hold, which a terminal obeys."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "\ufffd", text)


def plain(text: str, style: str = "") -> Text:
    """Return text for `rich`, which reads no markup in it."""
    return Text(harmless(text), style)


def show(blocks: Iterable[Block], stream: TextIO) -> None:
    """Print blocks: as plain text in a pipe, and with colour and wrapping in a terminal."""
    if not stream.isatty():
        print(harmless(as_text(blocks)), file=stream, flush=True)
        return
    console = Console(file=stream, highlight=False)
    console.width = min(console.width, MAX_WIDTH)
    shown = [block for block in blocks if block.text]
    for block in shown:
        console.print(block.terminal() if block.terminal else plain(block.text))
        if block is not shown[-1]:
            console.print()


def interject(text: str, stream: TextIO) -> None:
    """Print a line while a script may be drawing its progress bar. Like `warn`, it never raises.

    In a terminal the line is inserted above the cursor's row, so the bar moves down and stays whole.
    """
    line = f"labkit: {harmless(text)}"
    with contextlib.suppress(OSError, ValueError):
        if os.name == "nt" or not stream.isatty() or os.environ.get("TERM") == "dumb":
            stream.write(f"\n{line}\n")
        else:
            rows = math.ceil(cell_len(line) / (os.get_terminal_size(stream.fileno()).columns or 80))
            make_room = "\x1bD" * rows + f"\x1b[{rows}A"  # It scrolls if this is the last row.
            stream.write(f"{make_room}\x1b7\x1b[{rows}L\r{line}\x1b8\x1b[{rows}B")
        stream.flush()
