"""A thread that answers the caller's requests: where this process is, and on macOS its memory.

It needs no signal and no rights, but it needs the GIL. So native code that keeps the GIL gives no
stack. A signal could fetch one, but it would also cut that code's system calls short.
"""

from __future__ import annotations

import contextlib
import json
import os
import sys
import threading
from collections.abc import Callable
from typing import Any

from .. import channels, events
from . import callbacks, stacks
from .background import Background
from .hooks import after_call, at_fork
from .log import scratch_file

_answers: dict[str, Callable[[], Any]] = {}  # By topic.


class Responder(Background):
    def __init__(self) -> None:
        super().__init__()
        self.crash_dump: int | None = None  # A descriptor, which only a rank or a worker has.
        self._in_rank_or_worker = False
        self._answered: dict[str, int] = {}

    def start_in_rank_or_worker(self) -> None:
        """Start the thread, and make the file by which the caller knows to expect a stack."""
        if not self._in_rank_or_worker:
            self._in_rank_or_worker = True
            with contextlib.suppress(OSError):
                flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT
                self.crash_dump = os.open(scratch_file(channels.CRASH_DUMP), flags, 0o600)
        self.start()

    def resume(self, *_: Any) -> None:
        """Start the thread again after a fork, if this process has anything to answer."""
        if self._in_rank_or_worker or channels.MEMORY in _answers:
            self.start()

    def _run(self) -> None:
        """Answer requests until the thread is stopped."""
        pause_s = 0.25
        if channels.MEMORY in _answers:
            pause_s = 0.05
            with contextlib.suppress(OSError):  # The caller waits only for those who have the file.
                open(scratch_file(channels.REPLY, topic=channels.MEMORY), "a").close()
        while self._wait(pause_s):
            for topic in _answers:
                with contextlib.suppress(OSError):
                    self._reply(topic)

    def _reply(self, topic: str) -> None:
        """Answer the latest request about a topic, unless that has been done."""
        number = os.stat(scratch_file(channels.REQUEST, topic=topic)).st_size
        if number != self._answered.get(topic):
            self._answered[topic] = number
            text = json.dumps([number, _answers[topic]()])
            with open(scratch_file(channels.REPLY, topic=topic), "w") as file:
                file.write(text)


responder = Responder()


def install() -> None:
    _answers[channels.STACK] = _stack
    if os.environ.get(channels.REPORTS_OWN_MEMORY):
        # The script's Python may lack psutil. USS is then missing.
        with contextlib.suppress(ImportError):
            import psutil

            _answers[channels.MEMORY] = lambda: _uss_bytes(psutil.Process())
    at_fork(before=responder.stop, after_in_child=_forked)
    # Not in a hook of the fork itself: Python 3.13 counts threads after those, and would warn.
    after_call("multiprocessing.process", "BaseProcess.start", responder.resume)
    after_call("torch.distributed.distributed_c10d", "_update_default_pg", _joined_group)
    responder.resume()


def _forked() -> None:
    Responder.__init__(responder)
    responder.resume()


def _joined_group(_: Any) -> None:
    responder.start_in_rank_or_worker()


def _uss_bytes(process: Any) -> int:
    read = getattr(process, "memory_footprint", None) or process.memory_full_info
    return read().uss


def _stack() -> dict[str, Any]:
    """Return where the main thread is, and the other threads that run the user's or a loader's code."""
    main = threading.main_thread().ident or 0
    stack = events.Stack(frames=stacks.of_thread(main), sample=_sample_being_read(main))
    for thread in threading.enumerate():
        frames = stacks.of_thread(thread.ident) if thread.ident and thread.ident != main else []
        if any(frame.is_users or stacks.DATA in frame.place for frame in frames):
            stack.threads = [*(stack.threads or [])[:3], frames]
    callbacks.stack_read(stack, main)
    return vars(stack)


def _sample_being_read(thread: int) -> int | None:
    """Return the index that torch is asking the dataset for. Only torch's own frames are opened."""
    in_fetch = False
    for frame in reversed(stacks.read(thread)):
        in_fetch = in_fetch or frame.f_code.co_filename.endswith(stacks.FETCH)
        if in_fetch and stacks.DATA in frame.f_code.co_filename:
            index = frame.f_locals.get("idx", frame.f_locals.get("possibly_batched_index"))
            numpy = sys.modules.get("numpy")
            if type(index) is int or (numpy and isinstance(index, numpy.integer)):
                return int(index)
    return None
