"""What a forked worker has of its rank, and cannot use: held locks, lost threads, connections."""

from __future__ import annotations

import _thread
import contextlib
import os
import re
import stat
import sys
import threading
from typing import Any

from .. import events
from ..core import callbacks, places, stacks
from ..core.hooks import before_call
from ..core.log import emit
from ..core.walk import VARIABLES, Node, is_a, walk
from ..loader import blind_spots, handles


class _AtTheFork:
    roots: dict[str, Any] | None = None  # None in a process that is no forked worker.
    threads: list[str] = []
    locks: list[Node] = []
    sockets: dict[int, int] = {}  # Inodes by descriptor.
    positions: dict[int, tuple[int, int]] = {}  # Of files that no object of the dataset stands for.


fork = _AtTheFork()


def install() -> None:
    callbacks.worker_starts.subscribe(_note_threads)
    callbacks.worker_forked.subscribe(_note_locks_and_descriptors)
    callbacks.pass_ended.subscribe(_report_moved_descriptors)
    callbacks.stack_read.subscribe(_add_what_was_left)


def _note_threads() -> None:
    """Note where the rank's other threads are in the user's code, as it starts a worker."""
    lines = []
    for thread in threading.enumerate():
        if thread is not threading.current_thread():
            frames = stacks.of_thread(thread.ident or 0)
            lines += [frame.place for frame in frames if frame.is_users][:1]
    fork.threads = lines[:3]


def _note_locks_and_descriptors(roots: dict[str, Any], nodes: list[Node]) -> None:
    """Note the held locks, the sockets and the files that a new worker has inherited."""
    fork.roots = roots
    fork.sockets = {}
    fork.positions = {}
    fork.locks = [node for node in nodes if _is_held(node.value, threading.get_ident())]
    followed = {node.value.fileno() for node in nodes if handles.is_file(node.value)}
    with contextlib.suppress(OSError):
        for descriptor in map(int, os.listdir("/dev/fd")):
            with contextlib.suppress(OSError):  # The listing's own is closed by now.
                status = os.fstat(descriptor)
                if stat.S_ISSOCK(status.st_mode):
                    fork.sockets[descriptor] = status.st_ino
                elif stat.S_ISREG(status.st_mode) and descriptor not in (1, 2, *followed):
                    _note_position(descriptor, status.st_ino)
    if fork.sockets:
        for name in ("socket.recv", "socket.recv_into"):
            before_call("socket", name, _receive)
        before_call("ssl", "SSLSocket.read", _receive)
        for name in ("recv", "recv_bytes"):
            before_call("multiprocessing.connection", f"_ConnectionBase.{name}", _receive)


def _note_position(descriptor: int, inode: int) -> None:
    if sys.platform != "win32":
        import fcntl

        if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE != os.O_WRONLY:
            fork.positions[descriptor] = inode, os.lseek(descriptor, 0, os.SEEK_CUR)


def _report_moved_descriptors() -> None:
    """Report an inherited file whose position has moved. The rank, too, may have moved it."""
    for descriptor, (inode, position) in fork.positions.items():
        with contextlib.suppress(OSError):
            same_file = os.fstat(descriptor).st_ino == inode
            if same_file and os.lseek(descriptor, 0, os.SEEK_CUR) != position:
                blind_spots.report("descriptor")


def _receive(link: Any, *_: Any, **__: Any) -> None:
    """Report the first read from an inherited socket. Writing to one, as to a log, mixes nothing up."""
    with contextlib.suppress(OSError):
        inode = fork.sockets.pop(link.fileno(), None)
        if inode is not None and os.fstat(link.fileno()).st_ino == inode:
            nodes = list(walk(fork.roots or {}, VARIABLES))
            path = next((node.path for node in nodes if node.value is link), None)
            emit(
                events.ReadsConnection(
                    inode, path, places.caller(), handles.has_a_shared_lock(nodes)
                )
            )


def _is_held(value: Any, thread: int) -> bool:
    """Return whether a thread would wait for this lock. A reentrant one has its owner in its repr."""
    if type(value) is _thread.LockType:
        return value.locked()
    if is_a(value, "_thread", "RLock"):
        owner = re.match(r"<locked .* owner=(\d+)", repr(value))
        return bool(owner and int(owner[1]) != thread)
    return False


def _serves_queues(thread: threading.Thread) -> bool:
    target = getattr(thread, "_target", None)
    return getattr(target, "__module__", "").startswith("multiprocessing.")


def _add_what_was_left(stack: events.Stack, thread: int) -> None:
    """Name the lock that a worker waits for: one that is held, and that its code mentions."""
    if fork.roots is None:
        return
    stack.threads_at_fork = fork.threads
    stack.alone = all(
        other.ident == thread or _serves_queues(other) for other in threading.enumerate()
    )
    for frame in stacks.read(thread)[:1]:
        if frame.f_globals is vars(threading):
            stack.waits_for_thread = frame.f_locals.get("timeout") in (None, -1)
    frames = stacks.read(thread, "f_code", "f_globals")
    inside = next((n for n, (code, _) in enumerate(frames) if code.co_name == "_worker_loop"), 0)
    names = {name for code, _ in frames[:inside] for name in (*code.co_names, *code.co_freevars)}
    for node in fork.locks:
        if names & set(node.path.split(".")[-2:]) and _is_held(node.value, thread):
            stack.lock = node.path
            stack.held_at_fork = True
            return
    for code, variables in frames[: min(1, inside)]:  # A library's own lock is not in the dataset.
        stack.lock = next(
            (name for name in code.co_names if _is_held(variables.get(name), thread)), None
        )
