"""An iterator that changes its workers on order, and gives each batch of the sampler exactly once.

It draws the indices itself. At a change, those that were on their way go to the new workers first.
A stream has no indices, so its workers change only between passes.
"""

from __future__ import annotations

import sys
import traceback
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from . import errors, events, survey
from .epoch import rows_in
from .fetches import Meter
from .log import clock, emit, guard, in_signal_handler
from .stopwatch import Stopwatch
from .walk import is_a, walk

LOOK_S = 0.02
_HANDLES = {
    "sqlite3": ("Connection", "Cursor"),
    "socket": ("socket",),
    "h5py": ("File", "Group", "Dataset"),
}


def handles(loader: Any) -> list[str]:
    """The open files and connections that forked workers would share."""
    return [
        node.path
        for node in walk(survey.parts(loader), budget=600, peek=2)
        if any(is_a(node.value, module, *names) for module, names in _HANDLES.items())
        or (
            is_a(node.value, "io", "FileIO", "BufferedReader", "BufferedRandom", "TextIOWrapper")
            and not node.value.closed
            and node.value.readable()
            and node.value is not sys.stdin
        )
    ]


class _Feed:
    """A copy's sampler. `sent` has the batches of indices that the script has not yet got."""

    source: Iterator[Any]
    again: deque[Any]

    def __init__(self) -> None:
        self.sent: dict[int, Any] = {}

    def __iter__(self) -> Iterator[Any]:
        return self._numbered(self.source, self.again, self.sent)

    @staticmethod
    def _numbered(source: Iterator[Any], again: deque[Any], sent: dict[int, Any]) -> Iterator[Any]:
        number = 0
        while again:
            sent[number] = again.popleft()
            yield sent[number]
            number += 1
        for index in source:
            sent[number] = index[:] if type(index) is list else index  # It may be filled anew.
            yield index
            number += 1


class Tuned:
    """A loader over all its passes, with the copy that has its present settings."""

    def __init__(
        self,
        about: events.Tunable,
        iterate: Callable[[Any], Any],
        passes: list[int],
        orders: Callable[[str, int | None], dict[str, Any] | None],
    ) -> None:
        self.about, self.key, self.iterate = about, about.key, iterate
        self.passes, self.orders = passes, orders
        self.today: dict[str, Any] = {"trial": 0, "settings": about.settings, "timeout_s": 0}
        self.order = self.today
        self.heard = 0  # The latest trial that was ordered, whether or not it could be run.
        self.copy: Any = None
        self.state: str | None = None

    def new_order(self) -> dict[str, Any] | None:
        order = self.orders(self.key, self.passes[0] if self.about.stream else None)
        if order is None or order["trial"] == self.heard:
            return None
        self.heard = order["trial"]
        return order

    def reader(self, loader: Any) -> Any:
        """A plain DataLoader with the order's settings. One with persistent workers is kept."""
        settings = self.order["settings"]
        persistent = settings["persistent_workers"] and settings["num_workers"] > 0
        if persistent and not self.about.settings["persistent_workers"]:
            before, self.state = self.state, survey.fingerprint(survey.parts(loader), budget=400)
            if self.copy is not None and self.state != before:
                emit(events.Obstacle(self.heard, "stale"))
                self.copy = None
        if self.copy is not None:
            return self.copy
        base = sys.modules["torch.utils.data"].DataLoader
        copy = base.__new__(base)
        vars(copy).update(vars(loader), **settings, _iterator=None)
        vars(copy).update(persistent_workers=persistent)
        vars(copy)["check_worker_number_rationality"] = lambda: None
        copy.timeout = (loader.timeout or self.order["timeout_s"]) if copy.num_workers else 0
        if not self.about.stream:
            vars(copy)["sampler" if loader.batch_sampler is None else "batch_sampler"] = _Feed()
        self.copy = copy if persistent else None
        return copy


class Switching:
    inner: Any = None
    watch: Stopwatch | None = None

    def __init__(self, tuned: Tuned, loader: Any) -> None:
        self.tuned, self.loader, self.stream = tuned, loader, tuned.about.stream
        self.source = iter(()) if self.stream else iter(loader._index_sampler)
        self.batched = loader.batch_sampler is not None
        self.again: deque[Any] = deque()
        self.sent: dict[int, Any] = {}
        self.held: deque[Any] = deque()
        self.given, self.look_at = 0, clock() + LOOK_S
        self._take(tuned.new_order())
        self._start()

    def __iter__(self) -> Switching:
        return self

    def __len__(self) -> int:
        return len(self.loader)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.inner, name)

    def __del__(self) -> None:
        if self.watch is not None and not sys.is_finalizing():
            with guard:
                self.watch.end(None, self.given)

    def __next__(self) -> Any:
        asked = clock()
        if asked > self.look_at and not self.stream:
            self.look_at = asked + LOOK_S
            order = self.tuned.orders(self.tuned.key, None)
            if order and not order["between_passes"] and self._take(self.tuned.new_order()):
                self._start()
        assert self.watch is not None
        try:
            batch = self.held.popleft() if self.held else next(self.inner)
        except StopIteration:
            self.watch.end(asked, self.given)
            raise
        except Exception as error:
            if not self._give_up(error) or (self.stream and self.given):
                self._delivered()
                raise
            self._start()
            return next(self)
        self.given += 1
        if self.given == events.PEEK_BATCHES + 1:
            self.tuned.passes[0] += 1
        size = (rows_in(batch) or self.loader.batch_size or 1) if self.stream else self._delivered()
        self.watch.count(batch, size, asked)
        return batch

    def _delivered(self) -> int:
        """Take a batch off those that are on their way, and give its size."""
        waiting = getattr(self.inner, "_task_info", ())
        for number in self.sent:
            if number not in waiting:
                index = self.sent.pop(number)
                return len(index) if self.batched and hasattr(index, "__len__") else 1
        return 0

    def _take(self, order: dict[str, Any] | None) -> bool:
        if order is None:
            return False
        if order["settings"]["num_workers"] and self._opened_since():
            emit(events.Obstacle(order["trial"], "restart"))
            return False
        self.tuned.order, self.tuned.copy = order, None
        return True

    def _opened_since(self) -> bool:
        """A dataset that opens a file on first use has done so in the rank, and cannot be forked."""
        return bool(set(handles(self.loader)) - set(self.tuned.about.handles))

    def _give_up(self, error: Exception) -> bool:
        """Go back to today's settings, unless the error came with those or is the script's own."""
        tuned, frames = self.tuned, list(traceback.walk_tb(error.__traceback__))
        sampling = any(frame.f_code is _Feed._numbered.__code__ for frame, _ in frames)
        signalled = in_signal_handler(frames) and "DataLoader worker" not in str(error)
        if sampling or signalled or tuned.order["settings"] == tuned.about.settings:
            return False
        with guard:
            emit(events.Obstacle(tuned.order["trial"], "error", errors.brief(error)))
        tuned.order, tuned.copy = tuned.today, None
        if tuned.about.settings["num_workers"] and self._opened_since():
            raise error
        return True

    def _start(self) -> None:
        self.again.extendleft(reversed(self.sent.values()))
        self.sent, self.watch = {}, None
        self.held.clear()
        if hasattr(self.inner, "_shutdown_workers"):
            self.inner._shutdown_workers()
        self.inner, began = None, clock()
        copy = self.tuned.reader(self.loader)
        reused = copy._iterator is not None
        if not self.stream:
            feed = copy._index_sampler
            feed.source, feed.again, feed.sent = self.source, self.again, self.sent
        try:
            self.inner = self.tuned.iterate(copy)
            replays = self.stream and self._replays(copy.num_workers)
        except Exception as error:
            if not self._give_up(error):
                raise
            return self._start()
        if replays:
            emit(events.Obstacle(self.tuned.order["trial"], "replays"))
            self.tuned.order, self.tuned.copy = self.tuned.today, None
            return self._start()
        if not copy.num_workers:
            self.inner._dataset_fetcher._labkit_meter = Meter(loader=0)
        trial, whole = self.tuned.order["trial"], not self.given
        self.watch = Stopwatch(self.tuned.key, trial, self.inner, began, whole, reused, self.held)

    def _replays(self, workers: int) -> bool:
        """Hold the first batches back, to see whether two workers give the same one.

        Where a worker's second batch equals its first, the data repeats anyway.
        """
        if workers < 2 or workers == self.tuned.about.settings["num_workers"]:
            return False
        prints: list[str | None] = []
        for batch in self.inner:
            self.held.append(batch)
            prints.append(survey.fingerprint(batch))
            if len(prints) > workers or len(set(prints)) > 1:
                break
        return (
            len(prints) > 1
            and prints[0] == prints[1]
            and (len(prints) <= workers or prints[-1] != prints[0])
        )
