"""How a caller and its keeper talk: through one small file that both keep open.

It is written in full before the job starts and then only overwritten, so it goes on working when
its disk fills or its folder is removed. Each side has a part of its own, with one JSON object.
The caller also has a bell, with which a waiting rank wakes it.
"""

import contextlib
import json
import os
import time
from collections.abc import Mapping
from multiprocessing import connection
from pathlib import Path
from typing import Any, Literal, TypedDict

from labkit.probe.channels import BELL, LOST, MAILBOX

_PART = 4096  # The first part is the probe's, which sets one byte when it cannot write.
_ORDERS = 1
_NEWS = 2
ANSWER_S = 60  # A script that exits this soon after a signal to stop was stopped by it.


class Orders(TypedDict, total=False):
    """From the caller."""

    signals: list[tuple[float, int]]
    """The latest signals that are meant for the job, each after the time at which it came."""
    end: Literal["gently", "now"]
    only_workers_left: bool
    """What the job left running is DataLoader workers, which are of no use without their rank."""
    done: bool


class News(TypedDict, total=False):
    """From the keeper."""

    keeper: int
    job: int
    error: str
    """Why the job could not be started."""
    code: int
    exited: float
    left: list[tuple[int, str]]
    """The pids and names of what was still running after the job had exited by itself."""
    going_on: list[tuple[int, str]]
    """Those of them that had not ended when the keeper stopped waiting."""
    terminated: bool
    killed: bool
    cpu_s: float
    """This comes last, when there is nothing left to wait for."""


class Mailbox:
    def __init__(self, scratch: Path, *, create: bool = False) -> None:
        self.path = scratch / MAILBOX
        self._bell: int | None = None
        if create:
            self.path.write_bytes(b" " * 3 * _PART)
            with contextlib.suppress(AttributeError, OSError):  # Windows has no `mkfifo`.
                os.mkfifo(scratch / BELL)
                self._bell = os.open(scratch / BELL, os.O_RDWR | os.O_NONBLOCK)
        self._file = self.path.open("r+b", buffering=0)
        self.orders = Orders()
        self.news = News()

    def send_orders(self) -> None:
        self._write(_ORDERS, self.orders)

    def send_news(self) -> None:
        self._write(_NEWS, self.news)

    def fetch_orders(self) -> Orders:
        self.orders = self._read(_ORDERS) or self.orders
        return self.orders

    def fetch_news(self) -> News:
        self.news = self._read(_NEWS) or self.news
        return self.news

    def probe_could_not_write(self) -> bool:
        self._file.seek(0)
        return self._file.read(1) == LOST

    def wait(self, seconds: float) -> bool:
        """Sleep for this long, and return True as soon as a rank may be waiting."""
        if self._bell is None:
            time.sleep(seconds)
            return True
        return bool(connection.wait([self._bell], seconds) and os.read(self._bell, 4096))

    def close(self) -> None:
        self._file.close()
        if self._bell is not None:
            os.close(self._bell)

    def _write(self, part: int, message: Mapping[str, Any]) -> None:
        try:
            self._file.seek(part * _PART)
            self._file.write(json.dumps(message).encode().ljust(_PART))
        except OSError:
            pass  # A full copy-on-write disk refuses even this. The job must not suffer for it.

    def _read(self, part: int) -> Any:
        try:
            self._file.seek(part * _PART)
            return json.loads(self._file.read(_PART))
        except (OSError, ValueError):
            return None  # Nothing yet, or caught in the middle of a write.
