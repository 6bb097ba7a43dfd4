"""Watches the script take its first real steps, and holds it inside `next` once those are timed."""

from __future__ import annotations

import ast
import json
import os
import sys
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

from .. import channels
from ..core import places
from ..core.hooks import wrap
from ..core.log import SCRATCH, WATCHING, clock, emit, guard
from ..core.walk import attributes, is_a
from ..loader import flags, register, survey
from ..loader.epoch import Epoch, graph_nodes
from ..loader.register import MODULE
from . import messages, orders, steps, trials
from .state import State

LOADER_AT = os.environ.get(channels.LOADER_TO_TUNE, "")
TIMED_S = 0.7  # Steps are timed for at least this long.
# Reading without steps may be a pass for statistics, or the start of a burst. So it gets longer.
STEPLESS_S = 2
STEPLESS_BATCHES = 130
STEPLESS_AT_MOST_S = 20
MAX_GAPS = 400
READ_AHEAD = 12

_observers: dict[int, Observer] = {}  # By the probe's number for the loader.
_built_at: dict[int, list[str]] = {}  # By the id of a dataset: where its latest loader was built.
_read_ahead: weakref.WeakKeyDictionary[Any, _ReadAhead] = weakref.WeakKeyDictionary()


def install() -> None:
    wrap(MODULE, "DataLoader.__init__", _build)
    wrap(MODULE, "_BaseDataLoaderIter.__init__", _begin)
    wrap(MODULE, "_BaseDataLoaderIter._next_index", _next_index)
    wrap(MODULE, "_BaseDataLoaderIter.__next__", _next)


def _build(original: Callable[..., None], loader: Any, *args: Any, **kwargs: Any) -> None:
    """Note where a loader is built. If a framework builds it anew, keep the place of the user's own."""
    original(loader, *args, **kwargs)
    with guard:
        callers = (place.module for place in places.stack())
        builder = next(name for name in callers if not name.startswith(("torch", "_labkit")))
        if builder.partition(".")[0] not in places.FRAMEWORKS and not trials.running:
            _built_at[id(loader.dataset)] = register.lines_of(loader)
        elif lines := _built_at.get(id(loader.dataset)):
            register.lines_of(loader)[:] = lines


class _Clocks(NamedTuple):
    """The clocks and autograd's count of nodes, as the script was given a batch."""

    wall_s: float
    cpu_s: float
    graph_nodes: int | None


class Observer:
    def __init__(self, loader: Any, epoch: Epoch) -> None:
        self.loader = loader
        self.first_epoch = epoch
        self.state = State(loader)
        self.lines = register.lines_of(loader)
        self.key = json.dumps([self.lines[:1], type(loader.dataset).__name__])
        self.wanted: bool | None = None
        self.indices: list[Any] = []  # This and the next are of its first batches.
        self.digests: list[str | None] = []
        self.gaps: list[steps.Gap] = []
        self.crowded: list[steps.Gap] = []  # Steps that were timed beside busy threads.
        self.crowd: steps.Crowd | None = None
        self.batches = 0
        self.began = clock()
        self.given: _Clocks | None = None

    def asked(self) -> None:
        """End the step that began with the last batch, and decide whether this loader is `wanted`."""
        torch = sys.modules["torch"]
        if self.given is not None and len(self.gaps) < MAX_GAPS:
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()  # Else part of the step hides in the wait for data.
            wall_s = time.perf_counter() - self.given.wall_s
            cpu_s = time.process_time() - self.given.cpu_s
            gap = steps.Gap(wall_s, cpu_s, graph_nodes() != self.given.graph_nodes)
            (self.crowded if self.crowd else self.gaps).append(gap)
        if self.crowd:
            self.crowd.stop()
        self.given = self.crowd = None
        if self.wanted is None or (not self.wanted and torch.is_grad_enabled() and not LOADER_AT):
            named = any(f"/{line}".endswith(f"/{LOADER_AT}") for line in self.lines)
            self.wanted = named if LOADER_AT else torch.is_grad_enabled()
            emit(messages.Seen(self.key, "".join(self.lines[:1]), self.wanted))

    def got(self, batch: Any, epoch: Epoch) -> None:
        """Note a batch that the script is about to get, and begin to time its step."""
        self.batches += 1
        if self.batches == 1:
            self.began = clock()
        if epoch is self.first_epoch and len(self.digests) < trials.COMPARED:
            self.digests.append(survey.fingerprint(batch))
        if self.gaps and self.gaps[-1].cpu_s > max(steps.WORK_S, self.gaps[-1].wall_s / 4):
            trials.wait_until_idle(epoch.workers)  # So the step has the cores to itself.
        if self._needs_a_crowd():
            self.crowd = steps.Crowd(at_most_s=10 * self.gaps[-1].wall_s)
        self.given = _Clocks(time.perf_counter(), time.process_time(), graph_nodes())

    def _needs_a_crowd(self) -> bool:
        """Return whether the step computes on several cores, and has been timed only alone."""
        timed = self.gaps[steps.WARM_UP :]
        if len(timed) < steps.ENOUGH or len(self.crowded) == steps.ENOUGH:
            return False
        parallel = all(gap.cpu_s > 1.2 * gap.wall_s > steps.WORK_S for gap in timed[-3:])
        return parallel and not sys.modules["torch"].cuda.is_initialized()

    def is_timed(self, epoch: Epoch, at_end: bool) -> bool:
        """Return whether enough of the script's steps have been seen."""
        count = len(self.gaps)
        seconds = clock() - self.began
        if count == MAX_GAPS and self.batches % 100 and not at_end:
            return False
        if burst := steps.burst(self.gaps):
            if burst > 1:
                return True
            enough = count >= steps.WARM_UP + steps.ENOUGH and (seconds > TIMED_S or count > 100)
            return (enough and not self._needs_a_crowd()) or (at_end and count > steps.WARM_UP)
        if at_end:
            return epoch is not self.first_epoch or bool(LOADER_AT)
        left = (epoch.about.expected_batches or sys.maxsize) - self.batches
        ends_soon = epoch is self.first_epoch and left * seconds < STEPLESS_AT_MOST_S * self.batches
        long = seconds > (STEPLESS_S if count >= STEPLESS_BATCHES else STEPLESS_AT_MOST_S)
        return count > steps.WARM_UP and long and not ends_soon

    def describe(self, round_: int) -> messages.Held:
        """Return all that `tune` needs to know of the loader and its script."""
        loader = self.loader
        torch = sys.modules["torch"]
        context = loader.multiprocessing_context
        needing_workers = {
            "timeout": 0,
            "persistent_workers": False,
            "multiprocessing_context": None,
        }
        return messages.Held(
            round=round_,
            key=self.key,
            lines=self.lines,
            folder=os.getcwd() if WATCHING else SCRATCH,
            arguments=list(map(str, sys.argv[1:])),
            flags=flags.parsed,
            hydra="hydra" in sys.modules,
            settings={
                "num_workers": int(loader.num_workers),
                "prefetch_factor": int(loader.prefetch_factor or 2),
                "persistent_workers": bool(loader.persistent_workers),
                "pin_memory": bool(loader.pin_memory),
            },
            without_workers={k: v for k, v in needing_workers.items() if getattr(loader, k)},
            start_method=getattr(context, "_name", None) or self.first_epoch.about.default_method,
            guarded=_is_under_a_main_guard(),
            sets_up_workers=loader.worker_init_fn is not None,
            on_gpu=torch.cuda.is_initialized(),
            trains=any(gap.trained for gap in self.gaps),
            step=steps.usual(self.gaps, self.crowded),
            period_s=(clock() - self.began) / max(1, self.batches),
            digests=self.digests if getattr(loader, "in_order", True) else [],
            changed=self.state.changed(),
            closable=self.state.closable(),
            uneven_stream=_uneven_stream(loader),
            plainly_split=self.state.is_plainly_split(),
        )


def _uneven_stream(loader: Any) -> str | None:
    if not is_a(loader.dataset, "torch.utils.data", "IterableDataset"):
        return None
    quota = attributes(loader.dataset).get("nsamples")
    if type(quota) is int and quota > 0:
        return "with_epoch counts for each worker"
    return "drop_last=True drops each worker's last batch" if loader.drop_last else None


def _is_under_a_main_guard() -> bool:
    """Return whether the script's top level is at a line under `if __name__ == "__main__":`."""
    if sys.modules["multiprocessing"].parent_process() is not None:
        return True
    for place in places.of_main_thread():
        at_top = place.module == "__main__" and place.function == "<module>"
        if at_top and places.is_users(place.file):
            with open(place.file, "rb") as source:
                tests = [n for n in ast.walk(ast.parse(source.read())) if isinstance(n, ast.If)]
            guards = [test for test in tests if "'__name__'" in ast.dump(test.test)]
            return any(test.lineno <= place.line <= (test.end_lineno or 0) for test in guards)
    return True


def _begin(original: Callable[..., None], iterator: Any, loader: Any) -> None:
    with guard:
        epoch = vars(iterator).get("_labkit_epoch")
        if epoch is not None and not trials.running:
            number = epoch.about.loader
            _observers[number] = _observers.get(number) or Observer(loader, epoch)
    original(iterator, loader)


def _observer_of(iterator: Any) -> tuple[Observer | None, Any]:
    epoch = vars(iterator).get("_labkit_epoch")
    return _observers.get(epoch.about.loader) if epoch else None, epoch


def _next_index(original: Callable[..., Any], iterator: Any, *args: Any, **kwargs: Any) -> Any:
    """Note the script's first batches of indices, which each trial reads again."""
    index = original(iterator, *args, **kwargs)
    if trials.running:
        return index
    observer, epoch = _observer_of(iterator)
    if observer and epoch is observer.first_epoch and len(observer.indices) < trials.COMPARED:
        observer.indices.append(index[:] if type(index) is list else index)
    return index


def _next(original: Callable[[Any], Any], iterator: Any) -> Any:
    """Time the script's steps around `next`, and hold it here when enough have been timed."""
    observer, epoch = (None, None) if trials.running else _observer_of(iterator)
    if observer is None or epoch is None:
        return original(iterator)
    with guard:
        observer.asked()
    if not observer.wanted:
        return original(iterator)
    _hold_if_due(observer, iterator, at_end=False)
    try:
        if threading.current_thread() is not threading.main_thread() and not observer.batches:
            # The script reads in a thread, which hands batches to its loop through a queue. The
            # time between two calls is a step only while that queue is full, so read some early.
            expected = epoch.about.expected_batches
            count = min(READ_AHEAD, expected - 1) if expected else READ_AHEAD  # Not the last one.
            if epoch.indexed and iterator not in _read_ahead:  # A stream may keep state.
                _read_ahead[iterator] = _ReadAhead(original, iterator, count)
        ahead = _read_ahead.get(iterator)  # It is false once it is empty.
        batch = ahead.take() if ahead else original(iterator)
    except StopIteration:
        _hold_if_due(observer, iterator, at_end=True)
        raise
    with guard:
        observer.got(batch, epoch)
    return batch


class _ReadAhead(deque[Any]):
    """Batches that were read early. An error, or the epoch's end, keeps its place behind them."""

    def __init__(self, read: Callable[[Any], Any], iterator: Any, count: int) -> None:
        try:
            for _ in range(count):
                self.append((read(iterator), None))
        except Exception as error:
            self.append((None, error))

    def take(self) -> Any:
        batch, error = self.popleft()
        if error is not None:
            raise error
        return batch


def _hold_if_due(observer: Observer, iterator: Any, at_end: bool) -> None:
    """Hold the script if a rank has proposed this loader, or if `tune` is stopping."""
    due = False
    with guard:
        if observer.is_timed(_observer_of(iterator)[1], at_end):
            orders.propose(observer.key)
        due = orders.proposed() == observer.key or orders.read().get("stop", False)
    if due:
        trials.hold(observer, iterator)
