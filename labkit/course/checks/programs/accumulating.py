"""Compares a learner's `update` with one large batch."""

import copy
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel


def compare(update: Any, count: int) -> dict[str, Any]:
    """Return what an update from `count` batches does, beside one from all of them at once."""
    torch.manual_seed(0)
    layer = torch.nn.Linear(8, 1)
    reference = DistributedDataParallel(copy.deepcopy(layer))
    model = DistributedDataParallel(layer)
    found = {"batches": count, "updates": 0, "all_reduces": 0}

    def counted_all_reduce(
        group: Any, bucket: dist.GradBucket
    ) -> torch.futures.Future[torch.Tensor]:
        found["all_reduces"] += 1
        return allreduce_hook(group, bucket)

    def count_an_update(*_: Any) -> None:
        found["updates"] += 1

    model.register_comm_hook(None, counted_all_reduce)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    optimizer.register_step_post_hook(count_an_update)
    torch.manual_seed(1 + dist.get_rank())
    inputs = torch.rand(count, 4, 8)
    targets = torch.rand(count, 4, 1)
    update(model, optimizer, list(zip(inputs, targets, strict=True)))
    torch.nn.functional.mse_loss(reference(inputs), targets).backward()
    torch.optim.SGD(reference.parameters(), lr=0.1).step()
    return {**found, "same": torch.allclose(layer.weight, reference.module.weight, atol=1e-6)}


def main(learners: Any) -> Any:
    return [compare(learners.update, count) for count in (4, 3)]
