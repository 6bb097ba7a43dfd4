"""The life of a process: how it started, which rank it is, and what each stage adds to it."""

from __future__ import annotations

import os
import sys
from typing import Any

from .. import events
from . import digests, own_job, places
from .hooks import after_call, after_import, at_fork, before_call
from .log import WATCHING, clock, emit, guard

# The only environment variables that are ever stored.
KNOWN_VARIABLES = (
    "RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_RANK", "MASTER_ADDR",
    "MASTER_PORT", "TORCHELASTIC_RUN_ID", "OMP_NUM_THREADS", "CUDA_VISIBLE_DEVICES",
    "CUDA_MODULE_LOADING",
)  # fmt: skip

# When this process passed each point of its start-up. A worker reports these once it is ready.
ready = events.WorkerReady(nth=0)
_stages: set[str] = set()
_method_origin = "the default of this platform and Python version"


def install() -> None:
    _born(forked=False)
    stage("Python")
    at_fork(after_in_child=lambda: _born(forked=True))
    if "torch" not in sys.modules:
        after_import("torch", lambda _: _imported("import torch"))
    after_call("multiprocessing.spawn", "prepare", lambda _: _imported(None))
    after_call("multiprocessing.context", "DefaultContext.set_start_method", _method_set)
    before_call("multiprocessing.process", "BaseProcess._bootstrap", _bootstrap)
    after_call("torch.distributed.distributed_c10d", "_update_default_pg", _joined_group)
    after_import("torch._dynamo.trace_rules", _keep_the_compiler_out)
    after_call("torch.distributed.algorithms.join", "Join.__enter__", _entered_join)


def stage(name: str) -> None:
    """Record the resident memory at the first time this process passes a stage. Linux only.

    As everywhere in the probe, `guard` logs an error of ours and lets the script go on.
    """
    if name in _stages or sys.platform != "linux":
        return
    _stages.add(name)
    with guard, open("/proc/self/status", "rb") as status:
        lines = [line.split() for line in status if line.endswith(b"kB\n")]
        sizes = {words[0]: int(words[1]) for words in lines}
        emit(events.Stage(name, rss_kib=sizes[b"VmRSS:"], anonymous_kib=sizes.get(b"RssAnon:")))


def in_a_group() -> bool:
    """Return whether this process has joined a process group. torch must have been imported."""
    distributed = sys.modules["torch"].distributed
    return distributed.is_available() and distributed.is_initialized()


def method_origin() -> str:
    """Return why this process has the default start method that it has."""
    return _method_origin


def _keep_the_compiler_out(rules: Any) -> None:
    """Have torch.compile skip the probe's files.

    torch.compile would trace the probe's wrappers, warn of them, and compile them again and again.
    """
    rules.add(sys.modules[__name__.partition(".")[0]])


def _born(forked: bool) -> None:
    with guard:
        ready.born = clock()
        ready.imported = None
        ready.unpickled = None
        emit(events.Started(parent=os.getppid(), forked=forked, probe=3))


def _imported(name: str | None) -> None:
    ready.imported = clock()
    if name:
        stage(name)


def _method_set(_: Any, method: str | None, force: bool = False) -> None:
    global _method_origin
    if where := places.caller():
        _method_origin = f"set_start_method({method!r}) at {where}"


def _bootstrap(process: Any, *_: Any, **__: Any) -> None:
    """Note why a new process has its start method, before it runs its target."""
    global _method_origin
    ready.unpickled = clock()
    target = getattr(process._target, "__module__", None)
    if target == "torch.multiprocessing.spawn":
        _method_origin = "inherited from torch.multiprocessing.spawn, which started this rank"
    elif process._start_method:
        _method_origin = "inherited from the way this process was itself started"
    if own_job.is_producer(process._target):
        emit(events.BecameProducer())
    if process._start_method == "spawn":
        stage("unpickled arguments")


def _joined_group(group: Any) -> None:
    """Report this process's rank, and agree on a salt if the group may span several nodes."""
    if group is None:
        return
    known = {name: os.environ[name] for name in KNOWN_VARIABLES if name in os.environ}
    on_one_node = known.get("LOCAL_WORLD_SIZE") == str(group.size())
    one_torchrun = on_one_node and "TORCHELASTIC_RUN_ID" in known
    if WATCHING and group.size() > 1 and not one_torchrun:
        digests.agree_on_a_salt()
    emit(events.JoinedGroup(group.rank(), group.size(), known, salt_id=digests.digest(None)))


def _entered_join(join: Any) -> None:
    if getattr(join, "_enable", True):
        emit(events.EnteredJoin())
