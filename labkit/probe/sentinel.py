"""A thread in each rank and worker that says where its process is, when the recorder asks.

It needs no signal and no rights, but it needs the GIL. So native code that keeps the GIL gives no
stack. A signal could fetch one, but it would also cut that code's system calls short.
"""

from __future__ import annotations

import contextlib
import json
import os
import sys
import threading
from typing import Any

from . import events, inherited, progress, stacks
from .background import Background
from .hooks import after_call
from .log import SCRATCH, guard

# Files in the scratch folder. The question's size is its number; the others end in a pid.
QUESTION, ANSWER, DUMP = "question", "answer-", "dump-"
PAUSE_S = 0.25


def file_of(kind: str, pid: int | None = None) -> str:
    return os.path.join(SCRATCH, f"{kind}{pid or os.getpid()}")


class Sentinel(Background):
    def __init__(self) -> None:
        super().__init__()
        self.wanted = False
        self.slot: progress.Slot | None = None  # A worker's.
        self.dump: int | None = None  # The descriptor that faulthandler writes to.
        self.answered = 0

    def start(self) -> None:
        if not self.wanted:
            self.wanted = True
            with contextlib.suppress(OSError):
                self.dump = os.open(file_of(DUMP), os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
        super().start()

    def _run(self) -> None:
        with guard:
            while not self.stay.acquire(timeout=PAUSE_S):
                with contextlib.suppress(OSError):
                    self._answer(os.stat(os.path.join(SCRATCH, QUESTION)).st_size)
            self.running.release()  # After a fault it stays held, and no thread starts again.

    def _answer(self, question: int) -> None:
        if question != self.answered:
            self.answered = question
            text = json.dumps([question, vars(_where())])
            with open(file_of(ANSWER), "w") as file:
                file.write(text)


sentinel = Sentinel()


def install() -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(
            before=sentinel.stop, after_in_child=lambda: Sentinel.__init__(sentinel)
        )
    after_call(
        "torch.distributed.distributed_c10d", "_update_default_pg", lambda _: sentinel.start()
    )
    # Not in a hook of the fork itself: Python 3.13 counts threads after those, and would warn.
    after_call("multiprocessing.process", "BaseProcess.start", _go_on)


def _go_on(_: Any) -> None:
    if sentinel.wanted:
        sentinel.start()


def _where() -> events.Stack:
    main = threading.main_thread().ident or 0
    stack = events.Stack(frames=stacks.of_thread(main))
    others = [thread.ident for thread in threading.enumerate() if thread.ident not in (main, None)]
    for frames in map(stacks.of_thread, filter(None, others)):
        if any(own or stacks.DATA in place for place, _, own in frames):
            stack.threads = [*(stack.threads or [])[:3], frames]
    stack.sample = _sample(main)
    inherited.add_what_was_left(stack, main)
    return stack


def _sample(thread: int) -> int | None:
    """The index that torch is asking the dataset for. Only torch's own frames are opened."""
    inside = False
    for frame in stacks.read(thread)[::-1]:
        inside = inside or frame.f_code.co_filename.endswith(stacks.FETCH)
        if inside and stacks.DATA in frame.f_code.co_filename:
            index = frame.f_locals.get("idx", frame.f_locals.get("possibly_batched_index"))
            numpy = sys.modules.get("numpy")
            if type(index) is int or (numpy and isinstance(index, numpy.integer)):
                return int(index)
    return None
