"""From typed rows to DataFrames. A row's fields become columns, and so do those of its parts."""

from collections.abc import Iterable
from dataclasses import is_dataclass
from enum import Enum
from types import UnionType
from typing import Any, get_args, get_type_hints

import pandas as pd

from labkit.experiment import SETTINGS
from labkit.measure.tables import rows
from labkit.probe.events import STORED_AS

WHOLE = "Int64"
REAL = "float64"
FLAG = "boolean"
TEXT = "object"
_KINDS: dict[Any, str] = {int: WHOLE, float: REAL, bool: FLAG}


def _columns(row: type) -> dict[str, str]:
    """Return the pandas type of each column that a kind of row has."""
    found: dict[str, str] = {}
    for name, hint in get_type_hints(row).items():
        if name == "settings":
            found |= {key: _KINDS.get(setting.type, TEXT) for key, setting in SETTINGS.items()}
        elif isinstance(hint, type) and is_dataclass(hint):
            found |= _columns(hint)
        else:
            plain = get_args(hint)[0] if isinstance(hint, UnionType) else hint
            found[STORED_AS.get(name, name)] = _KINDS.get(plain, TEXT)
    return found


COLUMNS = {name: _columns(row) for name, row in rows.TABLES.items()}
MEASURES = _columns(rows.Measures)
MEMORY = tuple(_columns(rows.Sizes))
PHASES = tuple(_columns(rows.Phases))


def cells(row: object) -> dict[str, Any]:
    """Return a row's values by column."""
    found: dict[str, Any] = {}
    for name, value in vars(row).items():
        if name == "settings":
            found |= value
        elif isinstance(value, rows.Measures | rows.Phases | rows.Sizes):
            found |= vars(value)
        else:
            found[STORED_AS.get(name, name)] = value.value if isinstance(value, Enum) else value
    return found


def frame(name: str, table: Iterable[dict[str, Any]]) -> pd.DataFrame:
    """Return a DataFrame with the table's columns and types, also when it has no rows."""
    types: dict[str, Any] = {"run_id": object, **COLUMNS[name]}
    listed = list(table)
    return pd.DataFrame(
        {
            column: pd.Series([row.get(column) for row in listed], dtype=kind)
            for column, kind in types.items()
        }
    )
