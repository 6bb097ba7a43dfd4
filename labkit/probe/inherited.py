"""What a forked worker has of its rank, and cannot use: held locks, lost threads, connections."""

from __future__ import annotations

import _thread
import contextlib
import os
import re
import stat
import sys
import threading
from collections.abc import Callable
from typing import Any

from . import blind_spots, events, handles, places, stacks
from .hooks import wrap
from .log import emit, guard
from .walk import Node, is_a, walk


class _AtTheFork:
    roots: dict[str, Any] | None = None  # None in a process that is no forked worker.
    threads: list[str] = []
    locks: list[Node] = []
    sockets: dict[int, int] = {}  # Inodes by descriptor.
    positions: dict[int, tuple[int, int]] = {}  # Of files that no object of the dataset stands for.


fork = _AtTheFork()


def note_threads() -> None:
    """In the rank, as it forks a worker: where its other threads are in the user's code."""
    others = (one.ident for one in threading.enumerate() if one is not threading.current_thread())
    own = ([place for place, _, own in stacks.of_thread(one or 0) if own] for one in others)
    fork.threads = [lines[0] for lines in own if lines][:3]


def forked(roots: dict[str, Any], nodes: list[Node]) -> None:
    """In the new worker. `nodes` is a walk over `roots`."""
    fork.roots, fork.sockets, fork.positions = roots, {}, {}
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
            wrap("socket", name, _receive)
        wrap("ssl", "SSLSocket.read", _receive)
        for name in ("recv", "recv_bytes"):
            wrap("multiprocessing.connection", f"_ConnectionBase.{name}", _receive)


def _note_position(descriptor: int, inode: int) -> None:
    if sys.platform != "win32":
        import fcntl

        if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE != os.O_WRONLY:
            fork.positions[descriptor] = inode, os.lseek(descriptor, 0, os.SEEK_CUR)


def report_moved_descriptors() -> None:
    """Report an inherited file whose position has moved. The rank, too, may have moved it."""
    for descriptor, (inode, position) in fork.positions.items():
        with contextlib.suppress(OSError):
            same_file = os.fstat(descriptor).st_ino == inode
            if same_file and os.lseek(descriptor, 0, os.SEEK_CUR) != position:
                blind_spots.report("descriptor")


def has_a_shared_lock(nodes: list[Node]) -> bool:
    return any(is_a(node.value, "multiprocessing.synchronize", "SemLock") for node in nodes)


def _receive(original: Callable[..., Any], link: Any, *args: Any, **kwargs: Any) -> Any:
    """Workers may well write to one socket, as to a log. It is reading that mixes answers up."""
    with guard, contextlib.suppress(OSError):
        inode = fork.sockets.pop(link.fileno(), None)
        if inode is not None and os.fstat(link.fileno()).st_ino == inode:
            nodes = list(walk(fork.roots or {}, budget=1500, peek=0))
            path = next((node.path for node in nodes if node.value is link), None)
            emit(events.ReadsConnection(inode, path, places.caller(), has_a_shared_lock(nodes)))
    return original(link, *args, **kwargs)


def _is_held(value: Any, thread: int) -> bool:
    """A lock that this thread would wait for. A reentrant one names its owner only in its repr."""
    if type(value) is _thread.LockType:
        return value.locked()
    if is_a(value, "_thread", "RLock"):
        owner = re.match(r"<locked .* owner=(\d+)", repr(value))
        return bool(owner and int(owner[1]) != thread)
    return False


def _serves_queues(thread: threading.Thread) -> bool:
    target = getattr(thread, "_target", None)
    return getattr(target, "__module__", "").startswith("multiprocessing.")


def add_what_was_left(stack: events.Stack, thread: int) -> None:
    """Name the lock that a worker waits for: one that is held, and that its code mentions."""
    if fork.roots is None:
        return
    stack.threads_at_fork = fork.threads
    stack.alone = all(one.ident == thread or _serves_queues(one) for one in threading.enumerate())
    for frame in stacks.read(thread)[:1]:
        if frame.f_globals is vars(threading):
            stack.waits_for_thread = frame.f_locals.get("timeout") in (None, -1)
    frames = stacks.read(thread, "f_code", "f_globals")
    inside = next((n for n, (code, _) in enumerate(frames) if code.co_name == "_worker_loop"), 0)
    names = {name for code, _ in frames[:inside] for name in (*code.co_names, *code.co_freevars)}
    for node in fork.locks:
        if names & set(node.path.split(".")[-2:]) and _is_held(node.value, thread):
            stack.lock, stack.held_at_fork = node.path, True
            return
    for code, variables in frames[: min(1, inside)]:  # A library's own lock is not in the dataset.
        stack.lock = next(
            (name for name in code.co_names if _is_held(variables.get(name), thread)), None
        )
