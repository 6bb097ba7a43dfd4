"""The job's two CUDA calls, and the stand-in that takes their place without a GPU.

The stand-in follows CUDA's rules for when a process gets a context. It holds no GPU memory and
computes on the CPU, so it shows who and why, never how much.
"""

import os
from typing import Any

import torch

KIND = os.environ.get("LABKIT_DEVICE", "cpu")
current = 0
_initialised_in: int | None = None


def set_device(rank: int) -> None:
    """`torch.cuda.set_device`. Ranks share GPUs if there are too few; stand-ins never run out."""
    global current
    if KIND == "cuda":
        current = rank % torch.cuda.device_count()
        torch.cuda.set_device(current)
    elif KIND == "stand-in":
        current = rank
        make_stand_in_context(current)


def move(tensor: Any, device: int | None = None) -> Any:
    """`tensor.to("cuda")`, or `tensor.to(f"cuda:{device}")`."""
    device = current if device is None else device
    if KIND == "stand-in":
        make_stand_in_context(device)
        return StandInTensor(values(tensor), device)
    return tensor.to(f"cuda:{device}", non_blocking=True) if KIND == "cuda" else tensor


def values(tensor: Any) -> torch.Tensor:
    """Return the tensor to compute with: a stand-in's values, or the tensor itself."""
    return tensor.values if isinstance(tensor, StandInTensor) else tensor


def make_stand_in_context(device: int) -> None:
    global _initialised_in
    if _initialised_in not in (None, os.getpid()):
        raise RuntimeError(
            "Cannot re-initialize CUDA in forked subprocess. (The stand-in device refuses this "
            "as CUDA does: the parent process had already initialised it.)"
        )
    _initialised_in = os.getpid()


class StandInTensor:
    """Like a CUDA tensor, it makes a context in any process that unpickles it."""

    def __init__(self, values: torch.Tensor, device: int) -> None:
        self.values = values
        self.device = device

    def cpu(self) -> torch.Tensor:
        return self.values

    def to(self, device: Any) -> Any:
        device = torch.device(device)
        return self.values if device.type == "cpu" else move(self, device.index)

    def __reduce__(self) -> tuple[Any, ...]:
        return unpickle_stand_in, (self.values, self.device)


def unpickle_stand_in(values: torch.Tensor, device: int) -> StandInTensor:
    make_stand_in_context(device)
    return StandInTensor(values, device)
