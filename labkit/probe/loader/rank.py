"""The rank's side of a DataLoader: `iter`, each `next`, starting workers and stopping them."""

from __future__ import annotations

import atexit
import os
import signal
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any

from .. import events
from ..core import callbacks, indices, places
from ..core.hooks import after_call, at_fork, expect, replace, wrap, wrap_in_family
from ..core.log import WATCHING, clock, emit, guard
from ..core.responder import responder
from ..core.walk import is_a
from . import errors, models, register
from .epoch import Epoch, looks
from .register import MODULE


class _Starting(threading.local):
    """What this thread is doing inside `iter(loader)`."""

    epoch: Epoch | None = None
    loader: Any = None
    pickled: tuple[float, int] | None = None


starting = _Starting()
_open: weakref.WeakSet[Any] = weakref.WeakSet()


def install() -> None:
    """Hook torch's iterators, not its loaders: a subclass may wrap its iterator, or make it early."""
    expect(MODULE, "_MultiProcessingDataLoaderIter.__init__", "_workers")
    expect(MODULE, "_BaseDataLoaderIter.__init__", "_num_yielded", "_dataset", "_index_sampler")
    hooks: dict[str, Callable[..., Any]] = {
        "_reset": _begin,
        "_shutdown_workers": _shutdown,
        "_mark_worker_as_unavailable": _retire_worker,
    }
    if not WATCHING:  # Only an experiment's stream says which samples a batch holds.
        hooks["_process_data"] = _received
    for name in hooks:
        expect(MODULE, f"_MultiProcessingDataLoaderIter.{name}")
    wrap_in_family(MODULE, "_BaseDataLoaderIter", {"__init__": _begin, **hooks})
    replace(MODULE, "_BaseDataLoaderIter.__next__", _timed_next)
    replace(MODULE, "_BaseDataLoaderIter._next_index", _noting_next_index)
    at_fork(after_in_parent=lambda: looks.look_by(0))
    wrap("multiprocessing.process", "BaseProcess.start", _start_worker)
    after_call("multiprocessing.process", "BaseProcess.run", _at_exit)  # It may skip `atexit`.
    wrap("multiprocessing.reduction", "dump", _pickle)


def _epoch_of(iterator: Any) -> Epoch | None:
    return iterator.__dict__.get("_labkit_epoch")


def _begin(original: Callable[..., Any], iterator: Any, *args: Any, **kwargs: Any) -> Any:
    """Begin an epoch, as an iterator is made or one with persistent workers is reset."""
    epoch = None
    with guard:
        earlier = _epoch_of(iterator)
        given = (*args, *kwargs.values())
        loader = next(
            (argument for argument in given if is_a(argument, "torch.utils.data", "DataLoader")),
            None,
        )
        inner = earlier is not None and earlier is starting.epoch
        if loader is not None and not inner and not register.in_worker():
            if earlier is not None:
                earlier.end()
            if followed := register.follow(loader):
                epoch = iterator._labkit_epoch = Epoch(followed)
    if epoch is None:
        return original(iterator, *args, **kwargs)
    with guard:
        responder.start_in_rank_or_worker()
    callbacks.epoch_begins(iterator, loader, earlier)
    outer = starting.epoch, starting.loader
    starting.epoch = epoch
    starting.loader = loader
    try:
        result = original(iterator, *args, **kwargs)
    except Exception as error:
        errors.record(error, "iter")
        raise
    finally:
        starting.epoch, starting.loader = outer
        epoch.beginning = False
    with guard:
        # A loader may use threads for workers, as MONAI's can.
        workers = getattr(iterator, "_workers", [])
        epoch.workers = [w.pid for w in workers if not isinstance(w, threading.Thread)]
        epoch.resumed = bool(getattr(iterator, "_num_yielded", 0))
        where = places.caller() if 0 < epoch.number < 100 else None
        returned = events.IterReturned(*epoch.key, epoch.began, epoch.workers, where, models.made)
        if epoch.number == 0 and WATCHING:
            returned.weights = models.weights()
        emit(returned)
        if not workers:
            weakref.finalize(iterator, epoch.end)
        if WATCHING:
            _open.add(iterator)
            atexit.unregister(_at_exit)
            atexit.register(_at_exit)  # Last, so that it runs before the workers are ended.
    return result


def _at_exit(*_: Any) -> None:
    """Close the epochs whose iterators the script leaves open."""
    with guard:
        for epoch in filter(None, map(_epoch_of, list(_open))):
            if not epoch.workers:
                epoch.end()
            elif not epoch.stopping:
                epoch.stopping = True
                _close(epoch, left_running=True)


def _close(epoch: Epoch, left_running: bool = False) -> None:
    """End and measure an epoch whose workers are about to go, in its last `next` or outside any."""
    epoch.end(exhausted=epoch.fetching and not left_running, measure=False)
    if epoch.batches > 1 or epoch.fetching or epoch.batches == epoch.about.expected_batches:
        epoch.measure(last=left_running or (WATCHING and epoch.about.persistent))


def _timed_next(original: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Return a `__next__` that times and counts each batch. It runs at every step, so it does little."""
    exiting = sys.is_finalizing  # The probe's modules may be gone by then.

    def __next__(iterator: Any) -> Any:
        epoch = iterator.__dict__.get("_labkit_epoch")
        if epoch is None or epoch.ended or exiting():
            return original(iterator)
        if epoch.met_other_ranks:
            epoch.excuse_the_step()
        epoch.asked = clock()
        looking = epoch.asked > looks.due or epoch.batches + 1 >= epoch.next_look
        if looking:
            callbacks.batch_asked(epoch)
            epoch.asked = clock()
        epoch.fetching = True
        try:
            batch = original(iterator)
        except BaseException as error:
            _no_batch(epoch, iterator, error)
            raise
        finally:
            epoch.fetching = False
        try:
            if epoch.beginning:  # A loader that resumes skips what it had already given.
                epoch.batch_lost()
            else:
                epoch.batch_given(batch, clock())
                if looking:
                    epoch.look_at(batch)
                    responder.start()  # A fork of the script's own may have stopped it.
        except Exception:
            guard.caught()
        return batch

    return __next__


def _no_batch(epoch: Epoch, iterator: Any, error: BaseException) -> None:
    """Note why `next` gave no batch: the loader ran out, or it failed."""
    if isinstance(error, StopIteration):
        epoch.end(exhausted=True)
    elif isinstance(error, SystemExit):
        errors.refuse_exit(error)
    elif isinstance(error, Exception):
        errors.record(error, "next")
        callbacks.batch_failed(iterator, error)
        epoch.batch_lost()


def _noting_next_index(original: Callable[..., Any]) -> Callable[..., Any]:
    """Return a `_next_index` that notes the sampler's indices, and the lengths that it asked for."""
    exiting = sys.is_finalizing

    def _next_index(iterator: Any, *args: Any, **kwargs: Any) -> Any:
        index = original(iterator, *args, **kwargs)
        epoch = iterator.__dict__.get("_labkit_epoch")
        if epoch is None or not epoch.indexed or exiting():
            return index
        try:
            epoch.drawn.append(indices.packed(index))
            if not epoch.followed.has_lengths:
                epoch.followed.has_lengths = True
                register.report_lengths(iterator, epoch.about)
        except Exception:
            guard.caught()
        return index

    return _next_index


def _received(original: Callable[..., Any], iterator: Any, *args: Any, **kwargs: Any) -> Any:
    if len(args) > 1 and (epoch := _epoch_of(iterator)):
        epoch.last_worker = args[1]
    return original(iterator, *args, **kwargs)


def _retire_worker(original: Callable[..., Any], iterator: Any, *args: Any, **kwargs: Any) -> Any:
    """Measure a stream's epoch before its first worker goes, since they stop one by one."""
    with guard:
        epoch = _epoch_of(iterator)
        if epoch and not epoch.stopping and epoch.pid == os.getpid():
            worker = iterator._workers[args[0]]
            if worker.is_alive():  # It has run out. One that has died is retired here too.
                epoch.measure()
            elif epoch.workers:
                callbacks.worker_exited(worker.pid, worker.exitcode)
    return original(iterator, *args, **kwargs)


def _shutdown(original: Callable[..., Any], iterator: Any, *args: Any, **kwargs: Any) -> Any:
    """Close the epoch, time the stopping of its workers, and pass on how each ended."""
    epoch = _epoch_of(iterator)
    # A forked process has a copy of the iterator, but the epoch is not its own.
    if epoch is None or epoch.stopping or epoch.pid != os.getpid():
        return original(iterator, *args, **kwargs)
    epoch.stopping = True
    with guard:
        _close(epoch)
    began = clock()
    result = original(iterator, *args, **kwargs)
    with guard:
        emit(events.Shutdown(*epoch.key, seconds=clock() - began))
        if epoch.workers:  # Workers that are threads have no exit code.
            for worker in iterator._workers:
                code = worker._popen and worker._popen.returncode  # None if it has not ended.
                if code != -signal.SIGTERM:  # That is how torch itself ends a slow worker.
                    callbacks.worker_exited(worker.pid, code)
    return result


def _start_worker(original: Callable[[Any], None], worker: Any) -> None:
    """Time the start of a process, if it is a worker of the epoch that is beginning."""
    epoch = starting.epoch
    if epoch is None:
        return original(worker)
    starting.pickled = None
    with guard:
        emit(events.StartingWorker(*epoch.key, worker=len(epoch.workers)))
    callbacks.worker_starts()
    began = clock()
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


class _Counted:
    """On Windows the file is the pipe itself, which has no position, and waits for the worker."""

    def __init__(self, file: Any) -> None:
        self.file = file
        self.size = 0
        self.waited_s = 0.0

    def write(self, data: Any) -> Any:
        began = clock()
        written = self.file.write(data)
        self.size += memoryview(data).nbytes
        self.waited_s += clock() - began
        return written


def _pickle(original: Callable[..., None], value: Any, file: Any, *args: Any, **kw: Any) -> None:
    """Time and count the pickle that a new worker is sent."""
    if starting.epoch is None:
        return original(value, file, *args, **kw)
    counted = _Counted(file)
    try:
        original(value, counted, *args, **kw)
    except Exception as error:
        errors.record(error, "pickling", starting.loader)
        raise
    earlier = starting.pickled[1] if starting.pickled else 0  # A new process is sent two pickles.
    starting.pickled = clock() - counted.waited_s, earlier + counted.size
