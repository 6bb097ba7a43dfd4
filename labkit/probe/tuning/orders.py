"""The two files in the scratch folder through which a tuning's ranks learn what to do."""

from __future__ import annotations

import contextlib
import json
import os
from typing import Any

from ..log import SCRATCH

ORDERS = "orders"  # From `labkit.tuning.session`.
_PROPOSAL = os.path.join(SCRATCH, "loader-to-tune")  # From the first rank that has timed its steps.


def read() -> dict[str, Any]:
    with contextlib.suppress(OSError, ValueError), open(os.path.join(SCRATCH, ORDERS)) as file:
        return json.load(file)
    return {}


def propose(key: str) -> None:
    with contextlib.suppress(OSError), open(_PROPOSAL, "x") as file:
        file.write(key)


def proposed() -> str | None:
    with contextlib.suppress(OSError), open(_PROPOSAL) as file:
        return file.read()
    return None
