"""Asks every process of a job about a topic, and reads the replies of `probe.core.responder`."""

import contextlib
import json
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from labkit.probe import channels


class Requests:
    def __init__(self, scratch: Path, topic: str) -> None:
        self.scratch = scratch
        self.topic = topic
        self.number = 0

    def ask(self) -> None:
        """Make the next request. The file gets longer without a write, which a full disk allows."""
        self.number += 1
        with (self.scratch / channels.REQUEST.format(topic=self.topic)).open("ab") as request:
            request.truncate(self.number)

    def reply(self, pid: int, may_lag: int = 0) -> Any:
        """Return a process's reply to the latest request, or to one of the `may_lag` before it."""
        with contextlib.suppress(OSError, ValueError):  # There is none yet, or it is being written.
            number, answer = json.loads(self._file(pid).read_bytes())
            if number >= self.number - may_lag:
                return answer
        return None

    def ask_and_wait(self, pids: Iterable[int], seconds: float) -> dict[int, Any]:
        """Ask, and return the replies that come within so many seconds, by pid."""
        self.ask()
        replies = {pid: None for pid in pids if self._file(pid).exists()}
        deadline = time.time() + seconds
        while None in replies.values() and time.time() < deadline:
            time.sleep(0.01)
            replies = {pid: known or self.reply(pid) for pid, known in replies.items()}
        return {pid: answer for pid, answer in replies.items() if answer is not None}

    def _file(self, pid: int) -> Path:
        return self.scratch / channels.REPLY.format(topic=self.topic, pid=pid)
