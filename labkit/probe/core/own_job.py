"""All that the probe knows of labkit's own job. To the rest of the probe it is any script."""

from __future__ import annotations

import os
import sys
from typing import Any

PACKAGE = os.path.abspath(os.path.join(__file__, "..", "..", ".."))
FOLDER = os.path.join(PACKAGE, "job", "")
MODULES = "labkit.job."
PRODUCER = "labkit.job.producer"
# The stand-in device. Its file plays the part of torch.cuda, so its lines are never to blame.
DEVICE_FILE = os.path.join(FOLDER, "gpu.py")
MAKES_CONTEXT = ("labkit.job.gpu", "make_stand_in_context")
DEVICE_TENSOR = ("labkit.job.gpu", "StandInTensor")
UNPICKLES_TENSOR = "unpickle_stand_in"
# The class that wraps a learner's dataset, and its attribute. Neither is part of their paths.
WRAPPER = ("labkit.job.datasets", "Own")
WRAPPED = "own"


def is_place(where: str) -> bool:
    return where.startswith(os.path.join("labkit", "job", ""))


def current_device() -> int:
    return sys.modules["labkit.job.gpu"].current


def lists_sample_ids(loader: Any) -> bool:
    return getattr(loader.collate_fn, "lists_sample_ids", False)


def sample_ids(batch: Any) -> list[int]:
    return batch["sample_ids"]


def tensor_in(value: Any) -> Any:
    """Return the tensor that a stand-in holds. Anything else is given back."""
    stands_in = (type(value).__module__, type(value).__name__) == DEVICE_TENSOR
    return value.values if stands_in else value
