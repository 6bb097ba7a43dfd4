"""Unpacks a learner's own DataLoader, which `labkit.launch.packing` has written to a folder.

Pickle sends a class or function by name, and one from a cell has no module to be found in. Here
each gets a name in this module, so it passes between a rank and its workers as any other does.
"""

import gc
import json
import os
import pickle
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils import data

from labkit.experiment import Experiment

VARIABLE = "LABKIT_PACKED"


def load(e: Experiment, rank: int) -> tuple[data.DataLoader, Any]:
    """The loader with the experiment's settings, and the function that is its step, if any."""
    folder = Path(e.dataset)
    os.environ[VARIABLE] = str(folder)
    sys.path[:] = dict.fromkeys([*json.loads((folder / "about").read_text())["path"], *sys.path])
    with (folder / "loader").open("rb") as file:
        *_, loader, step, definitions = pickle.load(file)
    _adopt(definitions)
    gc.collect()  # The job's own imports leave one due, which each forked worker would then do.
    fields = vars(loader)  # A DataLoader refuses some changes once it is built.
    fields["persistent_workers"] = e.persistent_workers and e.num_workers > 0
    loader.num_workers, loader.pin_memory = e.num_workers, e.pin_memory
    loader.prefetch_factor = e.prefetch_factor if e.num_workers else None
    loader.multiprocessing_context = e.start_method if e.num_workers else None
    loader.timeout = loader.timeout if e.num_workers else 0
    if loader.batch_size:
        fields["batch_size"] = loader.batch_sampler.batch_size = e.batch_size
        plain = type(loader.sampler) in (data.RandomSampler, data.SequentialSampler)
        if plain and e.world_size > 1 and e.split == "sampler":
            shuffle = type(loader.sampler) is data.RandomSampler
            split: Any = data.DistributedSampler(loader.dataset, e.world_size, rank, shuffle)
            fields["sampler"] = loader.batch_sampler.sampler = split
    return loader, step


def _adopt(definitions: list[Any]) -> None:
    for number, definition in enumerate(definitions):
        definition.__module__, definition.__qualname__ = __name__, f"definition_{number}"
        globals()[definition.__qualname__] = definition


def __getattr__(name: str) -> Any:
    """A worker that was not forked loads them here, as it would import a script again."""
    if not name.startswith("definition_"):
        raise AttributeError(name)
    with Path(os.environ[VARIABLE], "definitions").open("rb") as file:
        _adopt(pickle.load(file))
    return globals()[name]


def storage_of(buffer: bytearray) -> torch.UntypedStorage:
    return torch.frombuffer(buffer, dtype=torch.uint8).untyped_storage()


def tensor_in(storage: torch.UntypedStorage, dtype: torch.dtype, *layout: Any) -> torch.Tensor:
    return torch.empty(0, dtype=dtype).set_(storage, *layout)


def array_in(file: str, mode: Any, offset: int, shape: Any, dtype: Any, strides: Any) -> Any:
    whole = np.memmap(file, np.uint8, mode)
    return np.ndarray(shape, dtype, whole, offset, strides).view(np.memmap)
