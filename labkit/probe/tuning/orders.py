"""Reads the two files through which a tuning's ranks learn what to do."""

from __future__ import annotations

import contextlib
import json
from typing import Any

from .. import channels
from ..core.log import scratch_file


def read() -> dict[str, Any]:
    """Return the latest order from `labkit.tuning.session`."""
    with (
        contextlib.suppress(OSError, ValueError),
        open(scratch_file(channels.TRIAL_ORDERS)) as file,
    ):
        return json.load(file)
    return {}


def propose(key: str) -> None:
    """Propose a loader for tuning, unless a rank has already proposed one."""
    with contextlib.suppress(OSError), open(scratch_file(channels.PROPOSAL), "x") as file:
        file.write(key)


def proposed() -> str | None:
    with contextlib.suppress(OSError), open(scratch_file(channels.PROPOSAL)) as file:
        return file.read()
    return None
