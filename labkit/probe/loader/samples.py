"""Which samples one rank read in one epoch, in bounded memory."""

from __future__ import annotations

import base64
import sys
import zlib
from array import array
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

    def add(self, ids: Any, worker: int) -> None:
        """Note one batch. Ids that are not whole numbers end the log."""
        try:
            batch = array("q", ids)
        except (TypeError, OverflowError):
            self.keep_ids = False
            self.rows = array("q")
            return
        self.order = zlib.crc32(batch, self.order)
        if not self.keep_ids:
            return
        stride = self.stride
        kept = batch if stride == 1 else array("q", [i for i in ids if not i % stride])
        pairs = array("q", [worker]) * (2 * len(kept))
        pairs[::2] = kept
        self.rows += pairs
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
        stride = self.stride
        for number in [position for position, sample in enumerate(old[::2]) if not sample % stride]:
            self.rows += old[2 * number : 2 * number + 2]

    def packed(self) -> str | None:
        if not self.keep_ids or sys.byteorder != "little":
            return None
        return base64.b64encode(zlib.compress(self.rows, 1)).decode()
