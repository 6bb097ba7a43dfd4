"""Trains two copies of a model on each rank, one under DDP and one with a learner's two functions."""

import copy
from typing import Any

import torch
import torch.distributed as dist
from torch import nn


def flat(model: nn.Module) -> list[float]:
    return nn.utils.parameters_to_vector(model.parameters()).tolist()


def main(learners: Any) -> Any:
    torch.manual_seed(dist.get_rank())  # Each rank has weights and data of its own.
    by_hand = nn.Sequential(nn.Linear(2, 3), nn.Tanh(), nn.Linear(3, 1))
    under_ddp = nn.parallel.DistributedDataParallel(copy.deepcopy(by_hand))
    learners.copy_weights_from_rank_0(by_hand)
    weights = [[flat(by_hand), flat(under_ddp)]]
    for _ in range(5):
        inputs = torch.randn(8, 2)
        for model in (by_hand, under_ddp):
            optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
            optimizer.zero_grad()
            (model(inputs) - 1).square().mean().backward()
            if model is by_hand:
                learners.average_gradients(model)
            optimizer.step()
    weights.append([flat(by_hand), flat(under_ddp)])
    return weights
