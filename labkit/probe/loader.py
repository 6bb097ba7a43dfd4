"""The rank's side of a DataLoader: `iter`, each `next`, starting workers and stopping them."""

from __future__ import annotations

import os
import sys
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any

from . import errors, events, own_job, places, process, survey
from .epoch import Epoch, Followed
from .hooks import after_call, expect, wrap
from .log import WATCHING, emit, guard
from .walk import is_a

MODULE = "torch.utils.data.dataloader"
MOST_LOADERS = 1000


class _Starting(threading.local):
    """What this thread is doing inside `iter(loader)`."""

    epoch: Epoch | None = None
    loader: Any = None
    pickled: tuple[float, int | None] | None = None


starting = _Starting()
_built_at: weakref.WeakKeyDictionary[Any, list[str]] = weakref.WeakKeyDictionary()
_loaders: dict[Any, Followed] = {}


def install() -> None:
    expect(MODULE, "DataLoader.__init__", "_iterator")
    expect(MODULE, "DataLoader._index_sampler")
    expect(MODULE, "_MultiProcessingDataLoaderIter.__init__", "_workers")
    wrap(MODULE, "DataLoader.__init__", _init)
    wrap(MODULE, "DataLoader.__iter__", _iter)
    wrap(MODULE, "_BaseDataLoaderIter.__next__", _next)
    wrap(MODULE, "_BaseDataLoaderIter._next_index", _next_index)
    wrap(MODULE, "_MultiProcessingDataLoaderIter._shutdown_workers", _shutdown)
    wrap(MODULE, "_MultiProcessingDataLoaderIter._mark_worker_as_unavailable", _retire_worker)
    after_call(MODULE, "_MultiProcessingDataLoaderIter._process_data", _received)
    wrap("multiprocessing.process", "BaseProcess.start", _start_worker)
    wrap("multiprocessing.reduction", "dump", _pickle)


def _epoch_of(iterator: Any) -> Epoch | None:
    return iterator.__dict__.get("_labkit_epoch")


def _init(original: Callable[..., None], loader: Any, *args: Any, **kwargs: Any) -> None:
    with guard:
        process.stage("dataset")
        _built_at[loader] = places.callers()[:3]
    original(loader, *args, **kwargs)


def _follow(loader: Any) -> Followed | None:
    """One record per loader. A loader that is built anew each epoch still counts as one."""
    lines = _built_at.get(loader) or places.callers()[:3]
    context = loader.multiprocessing_context
    origin = "multiprocessing_context" if context else process.method_origin()
    settings = (loader.num_workers, loader.batch_size, loader.persistent_workers, origin)
    key = (os.getpid(), *lines, id(loader.dataset), id(context), *settings)
    if key not in _loaders and len(_loaders) < MOST_LOADERS:
        stream = is_a(loader.dataset, "torch.utils.data", "IterableDataset")
        about = events.Loader(
            loader=len(_loaders),
            lines=lines,
            num_workers=int(loader.num_workers),
            batch_size=loader.batch_size and int(loader.batch_size),
            persistent=bool(loader.persistent_workers),
            method_origin=origin,
            default_method=_default_method(),
            dataset=type(loader.dataset).__name__,
            stream=stream,
            length=None if stream else survey.size(loader.dataset),
            own_ids=not WATCHING and own_job.lists_sample_ids(loader),
            threads=sys.modules["torch"].get_num_threads(),
            rank_variable=os.environ.get("RANK"),
        )
        _loaders[key] = Followed(about)
        with guard:
            survey.dataset(loader, about)
        with guard:
            if not stream:
                survey.sampler(loader, about)
        emit(about)
    return _loaders.get(key)


def _default_method() -> str:
    module = sys.modules["multiprocessing"]
    return module.get_start_method(allow_none=True) or module.get_all_start_methods()[0]


def _iter(original: Callable[[Any], Any], loader: Any) -> Any:
    epoch = None
    with guard:
        if loader._iterator is not None and (earlier := _epoch_of(loader._iterator)):
            earlier.end()
        in_worker = sys.modules["torch.utils.data"].get_worker_info() is not None
        if not in_worker and (followed := _follow(loader)):
            epoch = Epoch(followed)
    if epoch is None:
        return original(loader)
    outer = starting.epoch, starting.loader
    starting.epoch, starting.loader = epoch, loader
    try:
        iterator = original(loader)
    except Exception as error:
        errors.record(error, "iter")
        raise
    finally:
        starting.epoch, starting.loader = outer
    with guard:
        workers = getattr(iterator, "_workers", [])
        epoch.workers = [worker.pid for worker in workers]
        emit(events.IterReturned(*epoch.key, began=epoch.began, workers=epoch.workers))
        iterator._labkit_epoch = epoch
        if not workers:
            weakref.finalize(iterator, epoch.end)
    return iterator


def _next(original: Callable[[Any], Any], iterator: Any) -> Any:
    epoch = _epoch_of(iterator)
    if epoch is None or epoch.ended:
        return original(iterator)
    epoch.asked, epoch.fetching = time.time(), True
    try:
        batch = original(iterator)
    except StopIteration:
        epoch.end(exhausted=True)
        raise
    except Exception as error:
        errors.record(error, "next")
        raise
    finally:
        epoch.fetching = False
    with guard:
        epoch.batch_given(batch, time.time())
    return batch


def _next_index(original: Callable[..., Any], iterator: Any, *args: Any, **kwargs: Any) -> Any:
    index = original(iterator, *args, **kwargs)
    with guard:
        if epoch := starting.epoch or _epoch_of(iterator):
            epoch.index_drawn(index)
    return index


def _received(iterator: Any, data: Any, worker: int = -1) -> None:
    if epoch := _epoch_of(iterator):
        epoch.last_worker = worker


def _retire_worker(original: Callable[..., Any], iterator: Any, *args: Any, **kwargs: Any) -> Any:
    """A stream's workers stop one by one, so its epoch is measured before the first goes."""
    with guard:
        epoch = _epoch_of(iterator)
        # A worker that has run out is alive. One that has died is retired here too.
        running = epoch and not epoch.stopping and epoch.pid == os.getpid()
        if epoch and running and iterator._workers[args[0]].is_alive():
            epoch.measure()
    return original(iterator, *args, **kwargs)


def _shutdown(original: Callable[..., Any], iterator: Any, *args: Any, **kwargs: Any) -> Any:
    epoch = _epoch_of(iterator)
    if epoch is None or epoch.stopping or epoch.pid != os.getpid():
        return original(iterator, *args, **kwargs)
    epoch.stopping = True
    with guard:
        # The caller is the last `next` of the epoch, or else the script dropped the iterator.
        epoch.end(exhausted=epoch.fetching)
        if epoch.batches > 1:
            epoch.measure()
    began = time.time()
    result = original(iterator, *args, **kwargs)
    with guard:
        emit(events.Shutdown(*epoch.key, seconds=time.time() - began))
    return result


def _start_worker(original: Callable[[Any], None], worker: Any) -> None:
    epoch = starting.epoch
    if epoch is None:
        return original(worker)
    starting.pickled = None
    with guard:
        emit(events.StartingWorker(*epoch.key, worker=len(epoch.workers)))
    began = time.time()
    try:
        original(worker)
    except BrokenPipeError as error:
        errors.record(error, "starting")
        raise
    with guard:
        pickled, size = starting.pickled or (began, None)
        started = events.WorkerStarted(
            *epoch.key,
            worker=len(epoch.workers),
            worker_pid=worker.pid,
            start_method=type(worker._popen).method,
            began=began,
            pickled=pickled,
            pickle_bytes=size,
        )
        emit(started)
        epoch.workers.append(worker.pid)


def _pickle(original: Callable[..., None], value: Any, file: Any, *args: Any, **kw: Any) -> None:
    if starting.epoch is None:
        return original(value, file, *args, **kw)
    try:
        original(value, file, *args, **kw)
    except Exception as error:
        errors.record(error, "pickling", starting.loader)
        raise
    with guard:  # On Windows the file is a pipe, which has no position.
        starting.pickled = time.time(), file.tell() if os.name != "nt" else None
