"""Reads fresh loaders inside a rank that is held. After the first of them, the script never goes on."""

from __future__ import annotations

import contextlib
import gc
import itertools
import os
import sys
import tempfile
import time
import warnings
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from ..core import places, progress
from ..core.hooks import after_import
from ..core.log import SCRATCH, clock, emit
from ..core.stacks import DATA, PROBE
from ..core.walk import attributes
from ..loader import errors, register, survey
from . import messages, orders, steps

if TYPE_CHECKING:
    from .observer import Observer

COMPARED = 8  # Each trial begins with this many of the script's own batches of indices.
MAX_PASSES = 8
running = False
_asked: set[str] = set()


def install() -> None:
    after_import("torch.utils.data._utils.worker", _note_what_a_worker_asks)


def _note_what_a_worker_asks(module: Any) -> None:
    """Report a worker's first use of `id` and `num_workers` in its `WorkerInfo`.

    A stream that never asks how many workers there are cannot be sharing itself out.
    """

    def attribute(info: Any, name: str) -> Any:
        if name in ("id", "num_workers") and name not in _asked:
            file = sys._getframe(1).f_code.co_filename
            if DATA not in file and not file.startswith(PROBE):
                _asked.add(name)
                emit(messages.AskedWorkerInfo(name, by_library=not places.is_users(file)))
        return object.__getattribute__(info, name)

    module.WorkerInfo.__getattribute__ = attribute


def hold(observer: Observer, iterator: Any) -> None:
    """Wait for trials and run them. Return only if the script must first take another step."""
    global running
    sys.stdout.flush()
    round_ = orders.read().get("round", 0)
    trials = None
    number = 0
    emit(observer.describe(round_))
    while True:
        try:
            order = orders.read()
            if order.get("round", round_) != round_:
                return
            if order.get("number", 0) > number:
                number = order["number"]
                running = True
                trials = trials or _Trials(observer, iterator, order)
                trials.run(order)
            time.sleep(0.005)
        except BaseException as error:  # The script's own signal handlers may raise here too.
            if not running:
                raise
            emit(messages.TrialEnded(number, clock(), [], failure=errors.brief(error)))


class _Indices:
    """A trial's sampler: the script's first indices again, and then some that no trial has read."""

    def __init__(self, sampler: Any, first: list[Any]) -> None:
        # Accelerate wraps the sampler of a resumed epoch. The later epochs are whole.
        resumed = type(sampler).__name__ == "SkipBatchSampler"
        self.sampler = attributes(sampler)["batch_sampler"] if resumed else sampler
        self.first = first
        self.length: int | None = None
        with contextlib.suppress(TypeError, NotImplementedError):
            self.length = len(self.sampler)
        self.unread = self._later_epochs()

    def _later_epochs(self) -> Iterator[Any]:
        """Yield the sampler's indices, epoch after epoch, without those that the script has read."""
        for epoch in itertools.count():
            count = 0
            for count, index in enumerate(self.sampler, 1):
                if count > len(self.first):
                    yield index
            self.length = self.length or (None if epoch else count)
            if count <= len(self.first):
                return

    def __iter__(self) -> Iterator[Any]:
        for count, index in enumerate(itertools.chain(self.first, self.unread)):
            if self.length and count >= self.length:
                return
            yield index


class _Trials:
    def __init__(self, observer: Observer, iterator: Any, order: dict[str, Any]) -> None:
        _keep_sockets_in_the_scratch_folder()
        warnings.simplefilter("ignore")  # The script has had those that are about its settings.
        iterator._labkit_epoch.ended = iterator._labkit_epoch.stopping = True
        iterator._sampler_iter = None  # Its list of indices would count twice.
        if hasattr(iterator, "_shutdown_workers"):  # Their cores and memory go to the trials.
            iterator._shutdown_workers()
            getattr(iterator, "_task_info", {}).clear()
        gc.collect()  # Else one may fall due in some trial's forked workers, and not in another's.
        self.observer = observer
        self.indices = None
        if not observer.state.stream:
            self.indices = _Indices(observer.loader._index_sampler, observer.indices)
        self.step = steps.Imitation(order["step"], sys.modules["torch"].cuda.is_initialized())

    def run(self, order: dict[str, Any]) -> None:
        """Run one trial, and report its end."""
        ended = messages.TrialEnded(order["number"], clock(), [])
        ended.failure = order.get("refusal")
        if ended.failure:
            emit(ended)
            return
        loader = None
        try:
            self.observer.state.restore()
            if order.get("times_the_start"):
                _end_the_forkserver()
            loader = self._loader(order)
            for count in range(1, MAX_PASSES + 1):
                whole = self._read(loader, order, ended.digests if count == 1 else [])
                if not whole or (
                    count >= order["passes"] and clock() > ended.began + order["seconds"]
                ):
                    break
        except Exception as error:
            ended.failure = errors.brief(error)
        if loader is not None and loader._iterator is not None:
            loader._iterator._shutdown_workers()
        ended.length = self.indices.length if self.indices else None
        emit(ended)

    def _loader(self, order: dict[str, Any]) -> Any:
        """Return a plain DataLoader that differs from the script's in the order's settings alone."""
        user_loader = self.observer.loader
        options = dict(order["settings"])
        method = options.pop("start_method")
        if options["num_workers"]:
            options["multiprocessing_context"] = method or user_loader.multiprocessing_context
            options["timeout"] = user_loader.timeout or order["timeout_s"]
        else:
            del options["prefetch_factor"], options["persistent_workers"]
        if self.indices is None:
            options.update(batch_size=user_loader.batch_size, drop_last=user_loader.drop_last)
        elif user_loader.batch_sampler is None:
            options.update(batch_size=None, sampler=self.indices)
        else:
            options["batch_sampler"] = self.indices
        if not getattr(user_loader, "in_order", True):
            options["in_order"] = False
        loader = sys.modules["torch.utils.data"].DataLoader(
            user_loader.dataset,
            collate_fn=user_loader.collate_fn,
            worker_init_fn=user_loader.worker_init_fn,
            **options,
        )
        loader._labkit_trial = order["number"]
        register.lines_of(loader)[:] = self.observer.lines
        return loader

    def _read(self, loader: Any, order: dict[str, Any], digests: list[str | None]) -> bool:
        """Read one pass, or the order's number of batches. Return whether the pass came to its end."""
        iterator = iter(loader)
        epoch = iterator._labkit_epoch
        burst = self.step.burst
        try:
            asked = getattr(iterator, "_send_idx", 0)  # Any further workers have no batch.
            starting = [] if epoch.number else getattr(iterator, "_workers", [])[:asked]
            if not order.get("times_the_start"):
                _wait_until_begun(starting, order["timeout_s"])
            # Each later burst finds the queues filled too. And workers that are still filling them
            # slow a step on several threads down, which a short trial would take for the usual pace.
            if burst > 1 or (self.step.parallel_share and order["batches"]):
                wait_until_idle(epoch.workers)
            with_step = order["with_step"] and self.step.wall_s > steps.NO_STEP_S / 10
            look_at = 0.0
            late = clock() + order["at_most_s"]
            for count, batch in enumerate(iterator, 1):
                if count == 1 and order.get("times_the_start"):
                    _wait_until_begun(starting, order["timeout_s"])
                    late = clock() + order["at_most_s"]
                if count <= COMPARED:
                    digests.append(survey.fingerprint(batch))
                if count % burst == 0 and with_step:
                    self.step(batch)
                if count == order["batches"]:
                    return False
                if (now := clock()) > look_at:
                    look_at = now + 0.05
                    if (now > late and count >= order["at_least"]) or orders.read().get("stop"):
                        return False
            return True
        finally:
            epoch.end(measure=False)
            epoch.measure()
            if epoch.workers and not loader.persistent_workers:
                iterator._shutdown_workers()


def _keep_sockets_in_the_scratch_folder() -> None:
    """Give multiprocessing a folder for its sockets that goes with the run.

    A held rank is killed, so it would never remove the one that it makes in TMPDIR.
    """
    settings = sys.modules["multiprocessing.process"].current_process()._config
    if settings.get("tempdir") is None:
        with contextlib.suppress(OSError):
            settings["tempdir"] = tempfile.mkdtemp(prefix="", dir=SCRATCH)


def _end_the_forkserver() -> None:
    """Let the forkserver go, so that the next worker waits for a new one, as a script's first does."""
    server = getattr(sys.modules.get("multiprocessing.forkserver"), "_forkserver", None)
    if server is None or server._forkserver_pid is None:
        return
    os.close(server._forkserver_alive_fd)
    deadline = clock() + 3  # It stays for as long as another loader's workers do.
    while clock() < deadline and not os.waitpid(server._forkserver_pid, os.WNOHANG)[0]:
        time.sleep(0.01)
    server._forkserver_pid = None


def _wait_until_begun(workers: list[Any], timeout_s: float) -> None:
    """Wait until every worker reads. Until then, imports take the cores and the pace says nothing."""
    deadline = clock() + timeout_s
    busy = [worker for worker in workers if hasattr(worker, "pid")]
    while clock() < deadline and any(
        worker.is_alive() and not progress.batch_of(worker.pid) for worker in busy
    ):
        time.sleep(0.002)


def wait_until_idle(workers: list[int]) -> None:
    idle = 0
    deadline = clock() + 30
    while workers and idle < 3 and clock() < deadline:
        batches = filter(None, map(progress.batch_of, workers))
        idle = 0 if any(batch["reading"] for batch in batches) else idle + 1
        time.sleep(0.003)
