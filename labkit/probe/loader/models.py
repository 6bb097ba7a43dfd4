"""What a rank trains: when it begins anew, and which other ranks hold a copy of its model."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable
from typing import Any

from .. import events
from ..core.hooks import after_call, before_call, wrap
from ..core.log import emit, guard
from ..core.process import in_a_group, stage
from ..core.walk import attributes
from . import survey

MAX_PARAMETERS = 40

# How many optimizers and parameters have been made. It changes between separate trainings.
made = 0
_optimizer: weakref.ref[Any] | None = None
_first_ranks: set[int] = set()


def install() -> None:
    after_call("torch.nn.parallel.distributed", "DistributedDataParallel.__init__", _wrapped_in_ddp)
    wrap("torch.optim.optimizer", "Optimizer.__init__", _make_optimizer)
    before_call("torch.nn.modules.module", "Module.register_parameter", _register_parameter)
    fsdp = "torch.distributed.fsdp"
    after_call(fsdp, "FullyShardedDataParallel.__init__", _wrapped_in_fsdp, optional=True)
    after_call(fsdp, "fully_shard", _fully_sharded, optional=True)


def weights() -> str | None:
    """Return a digest of the weights of a rank without DDP or FSDP, to show whether it has a copy.

    Those on a GPU are not read, since that would wait for it.
    """
    if _first_ranks or not in_a_group():
        return None
    groups = attributes(_optimizer and _optimizer()).get("param_groups", [])
    parameters = [parameter for group in groups for parameter in group["params"]][:MAX_PARAMETERS]
    plain = sys.modules["torch"].nn.Parameter
    if not parameters or any(
        type(parameter) is not plain or not parameter.is_cpu for parameter in parameters
    ):
        return None
    return survey.fingerprint(parameters)


def _make_optimizer(
    original: Callable[..., None], optimizer: Any, *args: Any, **kwargs: Any
) -> None:
    """Count a new optimizer, and note the memory before and after it is made."""
    global made, _optimizer
    stage("model")
    original(optimizer, *args, **kwargs)
    stage("optimizer")
    with guard:
        made += 1
        _optimizer = weakref.ref(optimizer)


def _register_parameter(module: Any, name: str, param: Any) -> None:
    global made
    if name not in vars(module).get("_parameters", ()):
        made += 1


def _wrapped_in_ddp(model: Any, *_: Any, **__: Any) -> None:
    emit(events.WrappedModel())
    stage("model")
    _data_parallel(model.process_group)


def _wrapped_in_fsdp(model: Any, *_: Any, **__: Any) -> None:
    _data_parallel(model.process_group)


def _fully_sharded(*_: Any, mesh: Any = None, **__: Any) -> None:
    _data_parallel(None if mesh is None else mesh.get_all_groups()[-1])


def _data_parallel(group: Any) -> None:
    distributed = sys.modules["torch"].distributed
    first = 0 if group is None else min(distributed.get_process_group_ranks(group))
    if first not in _first_ranks:
        _first_ranks.add(first)
        emit(events.DataParallel(first_rank=first))
