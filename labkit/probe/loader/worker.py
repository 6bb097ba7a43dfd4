"""The side of a DataLoader that reads samples: a worker, or the rank itself if there are none.

torch makes a fetcher for each pass over the dataset, and calls its `fetch` for each batch. The probe
hangs a `Meter` on the fetcher, and for the start of a pass also a `FirstBatches`.
"""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import threading
from collections.abc import Callable
from typing import Any

from .. import channels
from ..core import callbacks, process, progress
from ..core.garbage import uncounted
from ..core.hooks import after_call, at_fork, wrap
from ..core.log import clock, emit, guard, scratch_file
from ..core.responder import responder
from ..core.walk import IN_WORKER, walk
from . import handles
from .fetches import Meter, queued_s
from .first_batches import FirstBatches, inherited_files
from .lines import sampler
from .rank import starting
from .register import MODULE, in_worker
from .survey import parts


class _Worker:
    """What this process has, if it is a worker. A forked child starts afresh."""

    def __init__(self) -> None:
        self.passes = 0
        self.slot: progress.Slot | None = None
        self.meter: Meter | None = None
        self.first_batches: FirstBatches | None = None  # Of the present pass.


_worker = _Worker()


def install() -> None:
    wrap(MODULE, "_DatasetKind.create_fetcher", _create_fetcher)
    wrap("torch.utils.data._utils.fetch", "_MapDatasetFetcher.fetch", _fetch)
    wrap("torch.utils.data._utils.fetch", "_IterableDatasetFetcher.fetch", _fetch)
    after_call("torch.utils.data._utils.signal_handling", "_set_worker_signal_handlers", _begins)
    after_call("multiprocessing.process", "BaseProcess.run", _ends)
    at_fork(after_in_child=_forked)


@uncounted
def _forked() -> None:
    """Start afresh. If the child is a worker, note what it has inherited with its loader."""
    with guard:
        _Worker.__init__(_worker)
        if starting.loader is not None:
            roots = parts(starting.loader)
            nodes = list(walk(roots, IN_WORKER))
            inherited_files[:] = [node.value for node in nodes if handles.is_file(node.value)]
            callbacks.worker_forked(roots, nodes)
        starting.epoch = starting.loader = None


def _begins() -> None:
    """Set up a worker, as torch's loop in it begins."""
    if threading.current_thread() is not threading.main_thread():
        return  # A loader may use threads for workers.
    _worker.slot = progress.Slot(sys.modules["multiprocessing"].parent_process().pid)
    responder.start_in_rank_or_worker()
    callbacks.worker_begins()


def _ends(_: Any) -> None:
    """Report what is left, once a worker's loop has returned."""
    if _worker.meter is not None:
        with guard:
            _worker.meter.report()
            callbacks.worker_ends()
            _pass_ends()
    if _worker.slot is not None:
        _worker.slot.finish()
        for channel in (channels.CRASH_DUMP, channels.REPLY):
            with contextlib.suppress(OSError):
                os.unlink(scratch_file(channel, topic=channels.STACK))


def _pass_ends() -> None:
    if _worker.first_batches is not None:
        _worker.first_batches.pass_ends()
        _worker.first_batches = None
    callbacks.pass_ended()


def _create_fetcher(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Begin to follow a pass over the dataset."""
    with guard:
        if _worker.passes and in_worker():  # Before a stream's `__iter__`, which may change it.
            _pass_ends()
            _, dataset, _, collate, *_ = args
            callbacks.next_pass_begins(dataset, collate, _worker.passes)
    fetcher = original(*args, **kwargs)
    with guard:
        first = _follow_in_worker(fetcher) if in_worker() else _follow_in_rank(fetcher)
        if first is not None:
            fetcher._labkit_first = first
            fetcher.collate_fn = first.fingerprint_and_collate
    return fetcher


@uncounted
def _follow_in_worker(fetcher: Any) -> FirstBatches | None:
    """Report that the worker is ready, and give its fetcher the worker's meter."""
    process.ready.nth = _worker.passes
    process.ready.queued_s = queued_s()
    _worker.passes += 1
    if _worker.meter is None:
        workers = sys.modules["torch.utils.data"].get_worker_info().num_workers
        sampler.workers_per_core = max(1.0, workers / (os.cpu_count() or 1))
        _worker.meter = Meter(workers=workers)
    fetcher._labkit_meter = _worker.meter
    if emit(process.ready):
        _worker.first_batches = FirstBatches(fetcher, process.ready.nth)
    return _worker.first_batches


@uncounted
def _follow_in_rank(fetcher: Any) -> FirstBatches | None:
    """Give a fetcher its loader's meter. First batches are followed in the first epochs only."""
    if (epoch := starting.epoch) is None:
        return None
    fetcher._labkit_meter = epoch.followed.meter
    if epoch.followed.long_epochs < 2 and epoch.number < 8:
        return FirstBatches(fetcher, -1, epoch.key)
    return None


def _fetch(original: Callable[..., Any], fetcher: Any, *args: Any, **kwargs: Any) -> Any:
    """Read one batch, with its time measured and its indices noted in the worker's slot."""
    meter = getattr(fetcher, "_labkit_meter", None)
    first = getattr(fetcher, "_labkit_first", None)
    if meter is not None and meter.skip:
        meter.skip -= 1
    elif meter is not None:
        original = functools.partial(meter.timed, original)
    # A dataset may have a loader of its own, whose batches are not the worker's.
    slot = _worker.slot if meter is _worker.meter else None
    if slot is not None:
        callbacks.fetch_begins(fetcher)
    if slot is None and first is None:
        return original(fetcher, *args, **kwargs)
    with guard:
        if first is not None:
            first.fetching()
        if slot is not None:
            slot.begin(args[0])
    began = clock()
    failed = True
    try:
        batch = original(fetcher, *args, **kwargs)
        failed = False
        return batch
    finally:
        with guard:
            if first is not None:
                first.fetched(fetcher, args[0], began, ended=failed)
                if first.has_seen_enough():
                    fetcher._labkit_first = None
                    fetcher.collate_fn = first.collate
        if slot is not None:
            slot.end()
            callbacks.fetch_ended(first is not None and first.fetches == 1)
