"""summary.csv: written so that a spreadsheet keeps text as text, and read back after one."""

import codecs
import csv
import io
import re
from pathlib import Path
from typing import Any

import pandas as pd

from labkit.errors import Unreadable
from labkit.measure.tables.columns import COLUMNS, FLAG, REAL, TEXT, WHOLE

_TYPES = {"run_id": TEXT, **COLUMNS["summary"]}
_NEEDED = ("run_id", "status", "num_workers")
# A spreadsheet would run these as formulas, or turn them into numbers, dates or truth values.
_ACTIVE = re.compile(r"[\s=+\-@'.\d]|(true|false)$", re.IGNORECASE)
_EMPTY = {"", "na", "n/a", "#n/a", "nan", "null", "none", "-"}
_FLAGS = dict.fromkeys(("true", "1", "yes", "wahr", "vrai", "verdadero"), True)
_FLAGS |= dict.fromkeys(("false", "0", "no", "falsch", "faux", "falso"), False)
_NUMBER = {
    ".": re.compile(r"[+-]?(\d*|[1-9]\d{0,2}(,\d{3})+)(\.\d*)?(e[+-]?\d+)?", re.IGNORECASE),
    ",": re.compile(r"[+-]?(\d*|[1-9]\d{0,2}(\.\d{3})+)(,\d*)?(e[+-]?\d+)?", re.IGNORECASE),
}


def text(summary: pd.DataFrame) -> str:
    """Return the summary table as the text of a CSV file."""
    safe = summary.copy()
    for column in (name for name, kind in _TYPES.items() if kind == TEXT):
        safe[column] = [
            f"'{v}" if isinstance(v, str) and _ACTIVE.match(v) else v for v in safe[column]
        ]
    # The byte-order mark makes Excel read accents as UTF-8.
    return "\ufeff" + safe.to_csv(index=False, float_format="%.6f", lineterminator="\r\n")


def read(file: Path) -> list[dict[str, Any]]:
    """Return the rows of a summary.csv, with each cell as its column's type."""
    names, records = _split(file, _decode(file))
    numeric = [position for position, name in enumerate(names) if _TYPES.get(name) in (WHOLE, REAL)]
    decimal = _decimal_mark(
        file, [_bare(cells[position]) for _, cells in records for position in numeric]
    )
    rows = []
    for line, cells in records:
        row: dict[str, Any] = {}
        for name, cell in zip(names, cells, strict=True):
            try:
                row[name] = _value(cell, _TYPES[name], decimal) if name in _TYPES else None
            except (ValueError, KeyError):
                wanted = {FLAG: "TRUE or FALSE", WHOLE: "a whole number"}.get(
                    _TYPES[name], "a number"
                )
                raise Unreadable(
                    f"{file}, line {line}: {name} is {cell!r}, which is not {wanted}. Correct that "
                    "cell, or load the run folder instead."
                ) from None
        row["status"] = str(row["status"]).lower()
        if not row["run_id"] or row["status"] not in ("ok", "failed", "timeout", "cancelled"):
            raise Unreadable(f"{file}, line {line} is not a run: remove that line.")
        rows.append(row)
    return rows


def _decode(file: Path) -> str:
    """Return a file's text, in the encodings that spreadsheets save."""
    data = file.read_bytes()
    if data.startswith(b"PK"):
        raise Unreadable(f"{file} is a workbook. Save it as CSV, then load that.")
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16", errors="replace")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        return data.decode("cp1252", errors="replace")


def _split(file: Path, content: str) -> tuple[list[str], list[tuple[int, list[str]]]]:
    """Return the header, wherever it stands, and the numbered records below it."""
    for delimiter in ",;\t|":
        reader = csv.reader(
            io.StringIO(content, newline=""), delimiter=delimiter, skipinitialspace=True
        )
        try:
            lines = [(reader.line_num, cells) for cells in reader if "".join(cells).strip(" \x1a")]
        except csv.Error:
            continue
        for position, (_, header) in enumerate(lines):
            names = [re.sub(r"[\s-]+", "_", cell.strip().lower()) for cell in header]
            if all(needed in names for needed in _NEEDED):
                records = [
                    (line, cells) for line, cells in lines[position + 1 :] if cells != header
                ]
                return names, [(n, _fit(file, n, cells, names)) for n, cells in records]
    raise Unreadable(f"{file} is not a labkit summary.csv: no line names {', '.join(_NEEDED)}.")


def _fit(file: Path, line: int, cells: list[str], names: list[str]) -> list[str]:
    """Return a line with a cell for each column. Spreadsheets add and drop empty cells at its end."""
    short = any(name not in ("", "error") for name in names[len(cells) :])
    if short or any(cell.strip() for cell in cells[len(names) :]):
        raise Unreadable(
            f"{file}, line {line} has {len(cells)} cells for {len(names)} columns. It is cut or is "
            "not a run: remove that line, or load the run folder instead."
        )
    return (cells + [""] * len(names))[: len(names)]


def _bare(cell: str) -> str:
    return re.sub(r"[\s'’]", "", cell).replace("−", "-")


def _decimal_mark(file: Path, cells: list[str]) -> str:
    """Return the mark under which more of the numbers can be read. A tie such as 1,234 is an error."""
    marked = [cell for cell in cells if "." in cell or "," in cell]
    points, commas = (sum(bool(_NUMBER[mark].fullmatch(c)) for c in marked) for mark in ".,")
    if marked and points == commas == len(marked):
        raise Unreadable(
            f"{file}: {marked[0]!r} could have a decimal mark or a thousands separator. Save the "
            "file without thousands separators and with at least 4 decimals."
        )
    return "," if commas > points else "."


def _value(cell: str, kind: str, decimal: str) -> Any:
    """Return a cell as a value of its column's kind, or None if it is empty."""
    if kind == TEXT:
        cell = cell.replace("\r\n", "\n")
        return cell[1:] if cell.startswith("'") else cell.strip() or None
    bare = _bare(cell).lower()
    if bare in _EMPTY:
        return None
    if kind == FLAG:
        return _FLAGS[bare]
    if not _NUMBER[decimal].fullmatch(bare):
        raise ValueError(cell)
    number = float(bare.replace("," if decimal == "." else ".", "").replace(",", "."))
    if kind == WHOLE and not number.is_integer():
        raise ValueError(cell)
    return int(number) if kind == WHOLE else number
