"""The time that a rank spends pinning batches. With workers, a thread of torch's does that."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

from ..core.hooks import wrap
from ..core.log import clock

seconds = 0.0


class _Thread(threading.local):
    is_pinning = False  # torch's function calls itself for each part of a batch.


_thread = _Thread()


def install() -> None:
    wrap("torch.utils.data._utils.pin_memory", "pin_memory", _pin)


def _pin(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    global seconds
    if _thread.is_pinning:
        return original(*args, **kwargs)
    _thread.is_pinning = True
    began = clock()
    try:
        return original(*args, **kwargs)
    finally:
        _thread.is_pinning = False
        seconds += clock() - began
