"""Which samples one rank read in one epoch, in bounded memory."""

from __future__ import annotations

import base64
import sys
import zlib
from array import array
from collections.abc import Iterable, Sequence
from typing import Any

MAX_IDS = 20_000
# Thinning keeps the ids divisible by 7, then by 49, and so on. Every rank thins alike, so overlap
# still shows, and ranks seldom come in sevens, so a strided split does not hide a rank.
THINNING = 7


class SampleLog:
    def __init__(self, keep_ids: bool) -> None:
        self.order = 0
        self.stride = 1
        self.keep_ids = keep_ids
        self.rows = array("q")  # Pairs: a sample's id, then its worker or -1.

    def add(self, batches: list[Sequence[Any]], workers: Iterable[int]) -> None:
        """Note some batches, and the worker of each. Ids that are not whole numbers end the log."""
        ids = array("q")
        try:
            for batch in batches:
                ids.extend(batch)
        except (TypeError, OverflowError):
            self.keep_ids = False
            self.rows = array("q")
            return
        self.order = zlib.crc32(ids, self.order)
        if not self.keep_ids:
            return
        readers = array("q")
        for batch, worker in zip(batches, workers):  # noqa: B905
            readers += array("q", [worker]) * len(batch)
        self.rows += _pairs(ids, readers, self.stride)
        while len(self.rows) > 2 * MAX_IDS:
            self._thin()

    def _thin(self) -> None:
        """Keep only one in THINNING of the ids that are kept now."""
        self.stride *= THINNING
        old = self.rows
        self.rows = array("q")
        if self.stride > 2**40:  # The same few ids, again and again: thinning cannot help.
            self.keep_ids = False
            return
        self.rows = _pairs(old[::2], old[1::2], self.stride)

    def packed(self) -> str | None:
        if not self.keep_ids or sys.byteorder != "little":
            return None
        return base64.b64encode(zlib.compress(self.rows, 1)).decode()


def _pairs(ids: array[int], workers: array[int], stride: int) -> array[int]:
    """Return each id that is a multiple of `stride`, followed by its worker."""
    if stride > 1:
        kept = _multiples(ids, stride)
        ids = array("q", map(ids.__getitem__, kept))
        workers = array("q", map(workers.__getitem__, kept))
    pairs = ids * 2
    pairs[::2] = ids
    pairs[1::2] = workers
    return pairs


def _multiples(ids: array[int], stride: int) -> list[int]:
    """Return the positions of the multiples of `stride`. NumPy is far quicker, if the script has it."""
    if (numpy := sys.modules.get("numpy")) and ids:
        return numpy.flatnonzero(numpy.frombuffer(ids, "q") % stride == 0).tolist()
    return [position for position, sample in enumerate(ids) if not sample % stride]
