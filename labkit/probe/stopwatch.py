"""Times one stretch of a trial: from the start of its workers, or of a pass, to its end."""

from __future__ import annotations

import sys
import time
from collections.abc import Sized
from typing import Any

from . import events, survey
from .epoch import graph_nodes
from .log import clock, emit, guard

APART_S = 0.05
_warm_at: float | None = None  # A script's first steps compile, and choose their kernels.


class Stopwatch:
    """Workers deliver in rounds, one batch each. Marks that are whole rounds apart give their pace."""

    def __init__(
        self, key: str, trial: int, inner: Any, began: float, whole: bool, reused: bool, held: Sized
    ) -> None:
        workers = getattr(inner, "_workers", [])
        method = (
            type(workers[0]._popen).method if hasattr(workers and workers[0], "_popen") else None
        )
        self.mark = events.Mark(key, trial, began, whole, reused, method)
        self.mark.workers = [worker.pid for worker in workers if method]
        self.round = max(1, len(workers))
        # Workers that start one by one have filled some queues before the first batch is taken.
        ahead = getattr(inner, "_prefetch_factor", 1) if method not in (None, "fork") else 1
        self.skip = self.round * (1 if reused else ahead) + (len(held) > 2) * 2 * self.round
        self.batches = self.samples = 0
        self.wait_s = self.last = self.due = 0.0
        self.nodes = graph_nodes()
        self.ended = False

    def count(self, batch: Any, size: int, asked: float) -> None:
        self.last = now = clock()
        self.batches += 1
        self.samples += size
        if self.batches > 1:
            self.wait_s += now - asked
        if now > self.due and (self.batches - 1) % self.round == 0:
            with guard:
                self._lap(batch, now)

    def _lap(self, batch: Any, now: float) -> None:
        global _warm_at
        mark = self.mark
        if self.batches == 1:
            mark.first_batch = now
        if self.batches <= 1 + 4 * self.round:
            mark.batch_bytes = max(mark.batch_bytes, survey.tensor_bytes(batch))
        if _warm_at is None and self.batches > 1:
            _warm_at = now + 0.2
        mark.steady = self.batches > self.skip and _warm_at is not None and now > _warm_at
        if self.batches > self.skip:
            self.due = now + max(APART_S, (now - mark.began) / 50)
        self._emit(now)

    def end(self, asked: float | None, given: int) -> None:
        """`asked` is None for an iterator that was dropped. Its last batch got one usual step."""
        if not self.ended and self.batches > 1 and given > events.PEEK_BATCHES:
            step_s = (self.last - self.mark.first_batch - self.wait_s) / (self.batches - 1)
            self.mark.steady, self.mark.length = False, given
            self.mark.exit_s = clock() - asked if asked else 0
            self._emit((asked or self.last + step_s) + self.mark.exit_s)
        self.ended = True

    def _emit(self, now: float) -> None:
        mark = self.mark
        mark.batches, mark.samples, mark.wait_s = self.batches, self.samples, self.wait_s
        mark.cpu_s, mark.trains = time.process_time(), graph_nodes() != self.nodes
        mark.on_gpu = sys.modules["torch"].cuda.is_initialized()
        emit(mark, now)
