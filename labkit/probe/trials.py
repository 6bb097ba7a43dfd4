"""`labkit tune`, inside a rank: which loaders can be tried with other settings, and the orders.

The script's own loader is never changed. Its batches are read through copies of it.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import sys
import weakref
from collections.abc import Callable
from typing import Any

from . import digests, events, fetches, register, survey
from .hooks import wrap, wrap_in_family
from .log import SCRATCH, emit, guard
from .register import MODULE
from .switching import Switching, Tuned, handles
from .walk import is_a

ORDERS = "orders"
_tuned: weakref.WeakKeyDictionary[Any, Tuned | None] = weakref.WeakKeyDictionary()
_by_key: dict[str, tuple[list[int], list[str]]] = {}  # Its long passes, and its first open files.


def install() -> None:
    wrap(MODULE, "DataLoader.__setattr__", register.note_dataset)
    wrap_in_family(MODULE, "DataLoader", {"__iter__": _iter})
    wrap("torch.utils.data._utils.worker", "get_worker_info", _worker_info)


def _worker_info(original: Callable[[], Any]) -> Any:
    """A stream that never asks which worker it is in gives each of them the same samples."""
    asker = sys._getframe(2).f_globals.get("__name__", "")
    if not asker.startswith(("torch.utils.data._utils", __name__.rpartition(".")[0])):
        fetches.asked_for_worker.add(os.getpid())
    return original()


def _iter(original: Callable[[Any], Any], loader: Any) -> Any:
    """A subclass's own `__iter__` usually leads to DataLoader's, and that is the one to replace."""
    tuned = None
    with guard:
        ours = original.__module__ == MODULE or _has_own_iterator(loader)
        if ours and sys.modules["torch"].is_grad_enabled() and not register.in_worker():
            if loader not in _tuned:
                _tuned[loader] = _describe(loader, original)
            tuned = _tuned[loader]
    return original(loader) if tuned is None else Switching(tuned, loader)


def _describe(loader: Any, iterate: Callable[[Any], Any]) -> Tuned | None:
    """A loader that is built anew in each epoch keeps its key. Two from one line get one each."""
    lines, taken = register.lines_of(loader), {one.key for one in _tuned.values() if one}
    keys = (digests.digest([lines, number]) for number in itertools.count())
    stream = is_a(loader.dataset, "torch.utils.data", "IterableDataset")
    about = events.Tunable(
        key=next(key for key in keys if key not in taken),
        where=lines[0] if lines else None,
        settings={
            "num_workers": int(loader.num_workers),
            "prefetch_factor": int(loader.prefetch_factor or 2),
            "persistent_workers": bool(loader.persistent_workers),
            "pin_memory": bool(loader.pin_memory),
        },
        stream=stream,
        batches=None,
        sets_up_workers=loader.worker_init_fn is not None,
        names_a_method=loader.multiprocessing_context is not None,
        handles=handles(loader),
        refusal=_refusal(loader),
    )
    if not stream and not about.refusal:
        about.batches = survey.expected_batches(loader._index_sampler)
    passes, about.handles = _by_key.setdefault(about.key, ([0], about.handles))
    emit(about)
    return None if about.refusal else Tuned(about, iterate, passes, _orders)


def _has_own_iterator(loader: Any) -> bool:
    return type(loader)._get_iterator is not sys.modules[MODULE].DataLoader._get_iterator


def _refusal(loader: Any) -> str | None:
    if _has_own_iterator(loader):
        return f"{type(loader).__name__} reads through an iterator of its own"
    if os.environ.get("LOCAL_WORLD_SIZE") not in (None, os.environ.get("WORLD_SIZE")):
        return "the job spans several nodes. Tune it on one, since the settings count per rank"
    return None


def _orders(key: str, for_pass: int | None) -> dict[str, Any] | None:
    """The latest orders for a loader. All ranks get the same ones for one pass over a stream."""
    file = os.path.join(SCRATCH, ORDERS)
    with contextlib.suppress(OSError, ValueError):
        if for_pass is not None:
            latest, file = file, f"{file}-{key}-{for_pass}"
            with contextlib.suppress(FileExistsError):  # The first rank to come here decides.
                os.link(latest, file)
        with open(file, "rb") as opened:
            orders = json.load(opened)
        return orders if orders.get("key") == key else None
    return None
