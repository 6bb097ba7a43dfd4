"""The course's one visual language. Every drawing is made of these boxes, arrows and labels.

A drawing brings its own white background, so it reads the same in a light and a dark theme.
"""

from html import escape

INK = "#1A1A1A"
# The same colours mean the same things in the plots.
FILLS = {
    "rank": "#A9DAF5",
    "worker": "#F8D488",
    "other": "#E4E4E4",
    "data": "#FFFFFF",
    "shared": "#BFE8D9",
    "private": "#D55E00",
    "gpu": "#E9C4DA",
    "step": "#332288",
    "wait": "#E69F00",
    "sync": "#CC79A7",
    "read": "#56B4E9",
}
_DARK_FILLS = ("private", "step")
WIDTH = 860
TEXT = 17


class Drawing:
    def __init__(self, height: int) -> None:
        self.height = height
        self.parts: list[str] = []

    def box(self, x: float, y: float, width: float, height: float, text: str, kind: str) -> None:
        """Add a box with its text in the middle. `kind` is a key of FILLS."""
        self.parts.append(
            f'<rect x="{x:g}" y="{y:g}" width="{width:g}" height="{height:g}" rx="{min(6, height / 6):.0f}" '
            f'fill="{FILLS[kind]}" stroke="#555"/>'
        )
        if text:
            top = y + height / 2 - 10.5 * text.count("\n") + 6
            self.label(x + width / 2, top, text, colour="#FFF" if kind in _DARK_FILLS else INK)

    def squares(self, corners: list[tuple[int, int]], side: int, kind: str) -> None:
        """Add many small squares, each by its upper left corner."""
        path = "".join(f"M{x} {y}h{side}v{side}h-{side}z" for x, y in corners)
        self.parts.append(f'<path d="{path}" fill="{FILLS[kind]}" stroke="#888"/>')

    def label(
        self, x: float, y: float, text: str, anchor: str = "middle", colour: str = INK
    ) -> None:
        """Add lines of text. One that begins with * is bold."""
        for number, line in enumerate(text.split("\n")):
            bold = ' font-weight="bold"' if line.startswith("*") else ""
            self.parts.append(
                f'<text x="{x:g}" y="{y + 21 * number:g}" text-anchor="{anchor}" fill="{colour}"{bold}>'
                f"{escape(line.removeprefix('*'))}</text>"
            )

    def arrow(self, *points: tuple[float, float], dashed: bool = False) -> None:
        """Add a line through these points, with a head at the last."""
        path = " ".join(f"{x:g},{y:g}" for x, y in points)
        dashes = ' stroke-dasharray="6 5"' if dashed else ""
        self.parts.append(
            f'<polyline points="{path}" fill="none" stroke="{INK}" stroke-width="2"{dashes} '
            'marker-end="url(#head)"/>'
        )

    def key(self, y: float, meanings: dict[str, str]) -> None:
        """Add a row that says what each kind of box means."""
        x = 20.0
        for kind, meaning in meanings.items():
            self.box(x, y - 15, 18, 18, "", kind)
            self.label(x + 26, y, meaning, "start")
            x += 58 + 9 * len(meaning)

    def svg(self) -> str:
        return "\n".join(
            [
                f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{self.height}" '
                f'viewBox="0 0 {WIDTH} {self.height}" font-family="Helvetica,Arial,sans-serif" '
                f'font-size="{TEXT}">',
                '<marker id="head" viewBox="0 0 10 10" refX="9" refY="5" markerWidth="5" '
                f'markerHeight="5" orient="auto"><path d="M0 0L10 5L0 10z" fill="{INK}"/></marker>',
                f'<rect width="{WIDTH}" height="{self.height}" rx="10" fill="#FFF"/>',
                *self.parts,
                "</svg>\n",
            ]
        )
