"""Which samples belong to each of a rank's datasets, so that the ranks' splits can be compared.

Only the smallest keys are kept. Below the largest of them, the list is complete, and that is enough
to tell whether two datasets overlap.
"""

from __future__ import annotations

import hashlib
import heapq
import os
from collections.abc import Iterable
from typing import Any

from .. import events
from ..core import callbacks, places
from ..core.digests import digest, job_salt
from ..core.hooks import before_call
from ..core.log import WATCHING, emit
from ..core.process import in_a_group
from ..core.walk import DATASET, IN_WORKER, attributes, is_a, is_array, is_tensor, walk
from ..loader import lengths, survey

MAX_LOADERS = 8
MAX_INDICES = 2_000_000
MAX_ROWS = 100_000
MAX_BYTES = 64 * 2**20

_split_at: str | None = None


def install() -> None:
    if WATCHING:
        before_call("torch.utils.data.dataset", "random_split", _note_the_split)
        callbacks.loader_described.subscribe(_report)


def _note_the_split(*_: Any, **__: Any) -> None:
    global _split_at
    _split_at = places.caller()


def _report(loader: Any, about: events.Loader) -> None:
    """Report a dataset's members: by their indices in a larger one, or else by their contents."""
    if about.stream or about.loader >= MAX_LOADERS or not in_a_group():
        return
    parts = [node.value for node in walk({"": loader.dataset}, IN_WORKER) if node.pickled]
    samplers = [node.value for node in walk({"": loader._index_sampler}, IN_WORKER)]
    chosen = [one for one in samplers if is_a(one, "torch.utils.data", "SubsetRandomSampler")]
    subsets = [part for part in parts if is_a(part, "torch.utils.data", "Subset")]
    tables = [part for part in parts if is_a(part, "datasets", "Dataset")]
    if chosen:
        found = _of_subset(loader.dataset, attributes(chosen[0])["indices"])
    elif subsets:
        found = _of_subset(attributes(subsets[0])["dataset"], attributes(subsets[0])["indices"])
    elif tables:
        found = _of_table(tables[0])
    else:
        found = _of_rows(parts)
    if found:
        source, keys = found
        split_at = _split_at if subsets else None
        emit(
            events.Members(about.loader, source, heapq.nsmallest(events.KEYS, set(keys)), split_at)
        )


def _as_list(indices: Any) -> Any:
    """Return indices as a plain sequence, or an empty one if they are too many or of another kind."""
    is_buffer = is_array(indices) or (is_tensor(indices) and indices.is_cpu)
    if not (is_buffer or type(indices) in (list, tuple, range)) or len(indices) > MAX_INDICES:
        return []
    return indices.tolist() if is_buffer else indices


def _of_subset(whole: Any, indices: Any) -> tuple[str, Iterable[int]] | None:
    """Return a digest of the dataset from which a subset was cut, and the subset's indices in it."""
    indices = _as_list(indices)
    while indices and is_a(whole, "torch.utils.data", "Subset"):
        outer = _as_list(attributes(whole)["indices"])
        indices = [outer[index] for index in indices] if outer else []
        whole = attributes(whole)["dataset"]
    if not indices:
        return None
    nodes = (node for node in walk({"": whole}, DATASET) if node.pickled)
    # Single numbers and flags are settings, such as a seed, in which two copies may differ.
    data = [node.value for node in nodes if node.container or survey.buffer(node.value)[1]]
    texts = [value for value in attributes(whole).values() if type(value) is str]
    return digest([lengths.of(whole), *map(survey.content, data + texts)]), map(int, indices)


def _of_table(dataset: Any) -> tuple[str, Iterable[int]] | None:
    """Return the same for a Hugging Face dataset, whose `train_test_split` also keeps indices."""
    fields = attributes(dataset)
    if fields["_indices"] is None or fields["_indices"].num_rows > MAX_INDICES:
        return None
    table = fields["_data"]
    first_rows = table.table.slice(0, 2).to_pylist()
    return digest([table.num_rows, first_rows]), fields["_indices"].column(0).to_pylist()


def _of_rows(parts: list[Any]) -> tuple[str, Iterable[int]] | None:
    """Return keys for the items of a list of file names, or else for the rows of the largest array."""
    for part in parts:
        if type(part) is list and 16 < len(part) <= MAX_ROWS:
            names = [item[0] if type(item) in (tuple, list) and item else item for item in part]
            if all(type(name) is str or is_a(name, "pathlib", "PurePath") for name in names):
                return "names", _keys(os.fspath(name).encode(errors="replace") for name in names)
    arrays = [part for part in parts if type(part) is not bytes and survey.buffer(part)[1]]
    largest: Any = max(arrays, key=lambda array: survey.buffer(array)[1], default=None)
    if not (is_tensor(largest) or is_array(largest)) or is_a(largest, "numpy", "memmap"):
        return None
    if largest.ndim < 2 or len(largest) > MAX_ROWS or survey.buffer(largest)[1] > MAX_BYTES:
        return None
    try:
        rows = largest.detach().numpy() if is_tensor(largest) else largest
    except (TypeError, RuntimeError):  # NumPy lacks its dtype, or is not installed.
        return None
    return "rows", _keys(row.tobytes() for row in rows)


def _keys(items: Iterable[bytes]) -> Iterable[int]:
    salt = job_salt()
    for item in items:
        yield int.from_bytes(hashlib.blake2b(item, digest_size=6, key=salt).digest(), "little")
