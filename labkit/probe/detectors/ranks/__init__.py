"""What a rank does with the others: which collectives it calls, and how long it waits in them."""

from . import calls, lines, timing


def install() -> None:
    calls.install()
    timing.install()
    lines.install()
