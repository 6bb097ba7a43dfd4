"""Counts a rank's collectives, DDP's among them, so that a hang shows which call has no partner."""

from __future__ import annotations

import functools
import itertools
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any

from ... import events
from ...core import callbacks, places
from ...core.hooks import after_call, at_fork, wrap
from ...core.log import clock, guard
from ...core.walk import is_a, is_tensor
from .timing import timer

C10D = "torch.distributed.distributed_c10d"
DDP = "torch.nn.parallel.distributed"
# The collectives of objects are built on these. Not every version of torch has them all.
_FUNCTIONS = (
    "all_reduce barrier monitored_barrier broadcast reduce gather scatter all_gather "
    "all_gather_into_tensor all_gather_single reduce_scatter reduce_scatter_tensor "
    "reduce_scatter_single all_to_all all_to_all_single"
)
_LIGHTNING = "{}.trainer.connectors.logger_connector.result"


class _Thread(threading.local):
    in_a_call = False  # One function of torch's may call another.


class _Rank:
    """What this process has called. A forked child starts afresh."""

    def __init__(self) -> None:
        self.members: dict[str, list[int]] = {}  # The ranks of each group, by its name.
        # By group and function: the count, and the place and time of the latest call.
        self.calls: dict[tuple[str, str], tuple[int, tuple[str, int] | None, float]] = {}
        self.models: list[weakref.ref[Any]] = []
        self.backward_passes = 0
        self.synced_logs: list[str] = []
        self.world_size = 0


_thread = _Thread()
_rank = _Rank()
_counts_backward = False


def install() -> None:
    # The warm launcher has imported torch already, so the package has its own names for them.
    modules = [C10D, "torch.distributed"] if C10D in sys.modules else [C10D]
    for module, name in itertools.product(modules, _FUNCTIONS.split()):
        wrap(module, name, functools.partial(_function, name), optional=True)
    wrap(DDP, "DistributedDataParallel._distributed_broadcast_coalesced", _buffers)
    after_call(DDP, "DistributedDataParallel.__init__", _wrapped_in_ddp)
    after_call(C10D, "_update_default_pg", _joined_group)
    for package in ("lightning.pytorch", "pytorch_lightning"):
        after_call(_LIGHTNING.format(package), "_ResultMetric.__init__", _logged, optional=True)
    callbacks.stack_read.subscribe(_add_the_counts)
    at_fork(after_in_child=lambda: _Rank.__init__(_rank))


def _joined_group(group: Any) -> None:
    """Begin to count. A script with one rank never has its backward pass wrapped."""
    global _counts_backward
    if group is None:
        timer.report()
        return
    _rank.world_size = group.size()
    _rank.members.clear()
    if group.size() > 1 and not _counts_backward:
        _counts_backward = True
        wrap("torch.autograd", "_engine_run_backward", _backward)
        callbacks.every_batch.subscribe(timer.batch_given)


def _wrapped_in_ddp(model: Any, *_: Any, **__: Any) -> None:
    _rank.models = [*(one for one in _rank.models if one() is not None), weakref.ref(model)]


def _in_backward() -> bool:
    return sys.modules["torch"]._C._current_graph_task_id() != -1


def _count(name: str, group: Any) -> bool:
    """Count a call. Return whether all ranks make it, and in the same order, so that it can be timed."""
    group_name = group.group_name
    if group_name not in _rank.members:
        _rank.members[group_name] = sys.modules[C10D].get_process_group_ranks(group)
    count = _rank.calls.get((group_name, name), (0,))[0]
    _rank.calls[group_name, name] = count + 1, places.quick_caller(), clock()
    trains = threading.get_ident() == threading.main_thread().ident or _in_backward()
    return trains and len(_rank.members[group_name]) == _rank.world_size


def _function(name: str, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Count and time a call of one of `torch.distributed`'s functions."""
    if _thread.in_a_call or _rank.world_size < 2:
        return original(*args, **kwargs)
    call = None
    with guard:
        given = (*args, *kwargs.values())
        groups = (one for one in given if is_a(one, C10D, "ProcessGroup"))
        group = next(groups, None) or sys.modules[C10D].GroupMember.WORLD
        is_outsider = any(type(one) is int and one == -100 for one in given)  # NON_GROUP_MEMBER
        if group is not None and not is_outsider and _count(name, group):
            call = timer.begin(name, next((one.device for one in given if is_tensor(one)), None))
    _thread.in_a_call = True
    try:
        work = original(*args, **kwargs)
    finally:
        _thread.in_a_call = False
    if call is not None:
        with guard:
            timer.end(call, returned_at_once=is_a(work, C10D, "Work"))
    return work


def _buffers(original: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    """Count and time the broadcast of buffers, such as BatchNorm's, with which DDP begins a step."""
    call = None
    with guard:
        if _rank.world_size > 1 and _count("forward", model.process_group):
            call = timer.begin("forward", model.device)
    result = original(model, *args, **kwargs)
    if call is not None:
        with guard:
            timer.end(call)
    return result


class _Pass:
    """A backward pass under DDP. It is timed from when every gradient is computed.

    Autograd runs its queued callbacks in order. This one is queued at the first node, and DDP's, which
    waits for the all-reduce, at the last.
    """

    def __init__(self, model: Any, node: Any) -> None:
        self.device = model.device
        self.call: Any = None
        self.hook = node.register_prehook(self._queue)

    def _queue(self, _: Any) -> None:
        sys.modules["torch"].autograd.Variable._execution_engine.queue_callback(self._begin)

    def _begin(self) -> None:
        try:
            self.call = timer.begin("backward", self.device)
        except Exception:
            guard.caught()


def _backward(original: Callable[..., Any], losses: Any, *args: Any, **kwargs: Any) -> Any:
    """Count a backward pass, and under DDP time its end, where it waits for the last gradients."""
    timed = None
    try:
        if kwargs.get("accumulate_grad") and not _in_backward():  # Checkpointing nests them.
            _rank.backward_passes += 1
            timed = _follow(losses[0])
    except Exception:
        guard.caught()
    if timed is None:
        return original(losses, *args, **kwargs)
    try:
        result = original(losses, *args, **kwargs)
    finally:
        timed.hook.remove()
    try:
        if timed.call is not None:
            timer.end(timed.call)
    except Exception:
        guard.caught()
    return result


def _follow(loss: Any) -> _Pass | None:
    """Count the all-reduce that a backward pass makes, if any, and prepare to time it."""
    for reference in _rank.models:
        model = reference()
        # DDP turns this off in a forward pass under `no_sync`.
        if model is not None and model.require_forward_param_sync:
            break
    else:
        return None
    if not _count("backward", model.process_group):
        return None
    compiler = sys.modules.get("torch._dynamo.compiled_autograd")
    if getattr(compiler, "compiled_autograd_enabled", False):  # It would trace the hook.
        return None
    node = getattr(loss, "grad_fn", None)
    return None if node is None else _Pass(model, node)


def _logged(metric: Any, *_: Any, **__: Any) -> None:
    """Note the line of a `self.log` that Lightning will reduce, perhaps only at the end of the epoch."""
    if metric.meta.sync.should and len(_rank.synced_logs) < 100 and (line := places.caller()):
        _rank.synced_logs.append(line)


def _add_the_counts(stack: events.Stack, _: int) -> None:
    """Add the counts to a rank's answer about where it is."""
    if _rank.world_size < 2:
        return
    stack.backward_passes = _rank.backward_passes
    stack.synced_logs = _rank.synced_logs[:]
    stack.calls = [
        events.Calls(
            name=name,
            group=group,
            ranks=_rank.members.get(group, []),
            count=count,
            where=places.name(events.Place(*place)) if place else None,
            age_s=round(clock() - t, 2),
        )
        for (group, name), (count, place, t) in _rank.calls.copy().items()
    ]
