"""The built-in datasets. They differ in how they keep their samples in memory.

`arrays`, `flat` and `tensor` hold the same corpus, and `dicts` and `shared` the same annotations.
"""

import contextlib
import importlib
import numbers
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import Dataset, IterableDataset, get_worker_info

from labkit.shared_list import SharedList

VOCABULARY = 30_011
LONGEST = 60


class Sample(NamedTuple):
    id: int
    tokens: np.ndarray


def corpus(samples: int) -> tuple[np.ndarray, np.ndarray]:
    """Return made-up sentences: all their tokens end to end, and where each sentence starts."""
    generator = np.random.default_rng(0)
    starts = np.concatenate([[0], generator.integers(10, LONGEST, samples).cumsum()])
    return generator.integers(0, VOCABULARY, starts[-1]), starts


def annotations(samples: int) -> Iterator[dict[str, Any]]:
    """Yield made-up image annotations, about 600 bytes each when pickled."""
    generator = np.random.default_rng(0)
    for index in range(samples):
        points = (640 * generator.random(56)).tolist()
        file = f"images/{index:09d}.jpg"
        yield {"id": index, "file": file, "box": points[:4], "outline": points[4:]}


class Arrays(Dataset):
    """A list with one small NumPy array per sentence."""

    def __init__(self, samples: int) -> None:
        tokens, starts = corpus(samples)
        self.sentences = [tokens[start:end].copy() for start, end in pairwise(starts.tolist())]

    def __len__(self) -> int:
        return len(self.sentences)

    def __getitem__(self, index: int) -> Sample:
        return Sample(index, self.sentences[index])


class Flat(Dataset):
    """One NumPy array for all tokens, and one that says where each sentence starts."""

    def __init__(self, tokens: Any, starts: Any) -> None:
        self.tokens = tokens
        self.starts = starts

    def __len__(self) -> int:
        return len(self.starts) - 1

    def __getitem__(self, index: int) -> Sample:
        return Sample(index, self.tokens[self.starts[index] : self.starts[index + 1]])


class Tensors(Flat):
    """The same two arrays as tensors, which reach a spawned worker through shared memory."""

    def __getitem__(self, index: int) -> Sample:
        starts = self.starts.numpy()
        return Sample(index, self.tokens.numpy()[starts[index] : starts[index + 1]])


class Strings(Dataset):
    """A list of captions."""

    def __init__(self, samples: int) -> None:
        self.captions = [f"picture {index:09d} of the set, " * 6 for index in range(samples)]

    def __len__(self) -> int:
        return len(self.captions)

    def __getitem__(self, index: int) -> Sample:
        return Sample(index, np.frombuffer(self.captions[index].encode()[:LONGEST], np.uint8))


class Annotations(Dataset):
    """One dict per image, in a plain list or in a SharedList."""

    def __init__(self, records: Any) -> None:
        self.annotations = records

    def __len__(self) -> int:
        return len(self.annotations)

    def __getitem__(self, index: int) -> Sample:
        record = self.annotations[index]
        return Sample(record["id"], np.array(record["box"] + record["outline"], np.int64))


class Stream(IterableDataset):
    """Sentences that can only be read in order. Each reader must skip the others' share."""

    def __init__(self, samples: int, rank: int, ranks: int, split: bool) -> None:
        self.samples = samples
        self.rank = rank
        self.ranks = ranks
        self.split = split

    def __iter__(self) -> Iterator[Sample]:
        first = 0
        readers = 1
        if self.split:
            worker = get_worker_info()
            first = self.rank + self.ranks * (worker.id if worker else 0)
            readers = self.ranks * (worker.num_workers if worker else 1)
        for index in range(first, self.samples, readers):
            yield Sample(index, np.arange(1, 11 + index % 50) * (index + 1) * 7919 % VOCABULARY)


class Own(Dataset):
    """Numbers the samples of a learner's dataset, and turns each into tokens."""

    def __init__(self, own: Any) -> None:
        self.own = own

    def __len__(self) -> int:
        return len(self.own)

    def __getitem__(self, index: int) -> Sample:
        return Sample(index, tokens_of(self.own[index]))


def tokens_of(sample: Any) -> np.ndarray:
    """Return the first numbers in a sample of any type, so that the model has something to train on."""
    found: list[float] = []
    waiting = [sample]
    for part in waiting:
        if isinstance(part, numbers.Real):
            found.append(float(part))
        elif isinstance(part, str | bytes):
            found += part[:LONGEST].encode(errors="replace") if isinstance(part, str) else part[:9]
        elif isinstance(part, torch.Tensor | np.ndarray):
            waiting += part.reshape(-1)[:LONGEST].tolist()
        elif isinstance(part, Mapping | list | tuple) and len(waiting) < 4 * LONGEST:
            waiting += part.values() if isinstance(part, Mapping) else part
    return (np.nan_to_num(found[:LONGEST]) % VOCABULARY).astype(np.int64)


def flatten(sentences: Iterable[np.ndarray]) -> Flat:
    parts = list(sentences)
    return Flat(np.concatenate(parts), np.cumsum([0, *map(len, parts)]))


@contextlib.contextmanager
def no_exit() -> Iterator[None]:
    """Turn sys.exit, as argparse calls it, into an error. It would look like a finished run."""
    try:
        yield
    except SystemExit as error:
        raise RuntimeError(f"The dataset's code called sys.exit({error.code!r}).") from error


def build(name: str, samples: int, rank: int, ranks: int, split: bool) -> Any:
    if name == "arrays":
        return Arrays(samples)
    if name == "flat":
        return Flat(*corpus(samples))
    if name == "tensor":
        return Tensors(*map(torch.from_numpy, corpus(samples)))
    if name == "strings":
        return Strings(samples)
    if name == "dicts":
        return Annotations(list(annotations(samples)))
    if name == "shared":
        path = Path(tempfile.gettempdir(), "annotations")
        return Annotations(SharedList.cached(path, lambda: annotations(samples)))
    if name == "stream":
        return Stream(samples, rank, ranks, split)
    path_text, _, class_name = name.rpartition(":")
    file = Path(path_text)
    sys.path.insert(0, str(file.parent))  # A spawned worker gets this path, and imports it again.
    own = getattr(importlib.import_module(file.stem), class_name)(samples)
    return own if isinstance(own, IterableDataset) else Own(own)
