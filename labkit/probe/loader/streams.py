"""What a stream is built on, who splits it, and whether it is meant to shuffle."""

from __future__ import annotations

import re
import sys
import types
from collections.abc import Callable
from typing import Any

from .. import events
from ..core import places
from ..core.digests import digest
from ..core.hooks import before_call, wrap
from ..core.log import emit
from ..core.process import in_a_group
from ..core.walk import (
    BY_NAME,
    FINGERPRINT,
    Node,
    attributes,
    is_a,
    is_array,
    is_tensor,
    names_used,
    walk,
)
from .survey import content, fingerprint

UNSPLIT_SAMPLES = 16
_LIBRARIES = ("datasets", "webdataset")
_STAGES = re.compile(r"BufferShuffledExamplesIterable|detshuffle\d?|_shuffle|Shuffler\w*")
_DRAWS = {"choice", "choices", "randint", "randrange", "integers", "multinomial"}
_SWITCHES = re.compile(r"shuffl|random|permut|train", re.IGNORECASE)
_CALLS = {"shuffle", "permutation", "randperm"}
_ASK_FOR_THEMSELVES = ("torch", "torchdata", __name__.partition(".")[0])

knows_its_worker = False


def install() -> None:
    before_call("datasets.iterable_dataset", "IterableDataset.shard", _shard, optional=True)
    before_call("datasets.distributed", "split_dataset_by_node", _split_by_node, optional=True)
    wrap("torch.utils.data._utils.worker", "get_worker_info", _worker_info)


def _worker_info(original: Callable[[], Any]) -> Any:
    """Note that a dataset has asked which worker it is in. One that never does cannot take a share."""
    global knows_its_worker
    info = original()
    if info is not None and not knows_its_worker:
        caller = sys._getframe(1).f_back
        module = str(caller and caller.f_globals.get("__name__"))
        knows_its_worker = module.partition(".")[0] not in _ASK_FOR_THEMSELVES
    return info


def _shard(dataset: Any, num_shards: Any = None, index: Any = None, *_: Any, **__: Any) -> None:
    """Report a call with which the user's own code takes this rank's share of a stream."""
    if not (is_a(dataset, "datasets.iterable_dataset", "IterableDataset") and in_a_group()):
        return
    distributed = sys.modules["torch"].distributed
    by_rank = (num_shards, index) == (distributed.get_world_size(), distributed.get_rank())
    if by_rank and num_shards > 1 and not places.framework() and (where := places.caller()):
        emit(events.ShardedByRank(where))


def _split_by_node(dataset: Any, rank: Any = None, world_size: Any = None, **_: Any) -> None:
    _shard(dataset, world_size, rank)


def survey(nodes: list[Node], about: events.Loader) -> None:
    """Add to `about` the stream's library, and whether a part of it shuffles."""
    packages = {str(type(node.value).__module__).partition(".")[0] for node in nodes}
    about.library = next((name for name in _LIBRARIES if name in packages), None)
    in_the_stream = [node for node in nodes if not node.path.startswith(("collate", "worker_init"))]
    has_a_stage = any(_STAGES.fullmatch(_name(node.value)) for node in in_the_stream)
    has_a_call = any(names_used(node.value) & _CALLS for node in in_the_stream)
    resamples = any("resampl" in _name(node.value).lower() for node in in_the_stream)
    about.draws = resamples or any(names_used(node.value) & _DRAWS for node in in_the_stream)
    about.shuffles = has_a_stage or (has_a_call and not any(map(_turns_it_off, in_the_stream)))


def _name(value: Any) -> str:
    """Return the name of a library's function, or of an object's class."""
    if type(value) is types.FunctionType:
        return "" if names_used(value) else value.__name__
    return type(value).__name__


def _turns_it_off(node: Node) -> bool:
    """Return whether a global, or a field of an object, is a switch such as `self.shuffle` that is off."""
    values = {node.path.rpartition(".")[2]: node.value}
    if not issubclass(type(node.value), BY_NAME):
        values |= attributes(node.value)  # A walk gives equal values, such as False, only once.
    return any(
        _SWITCHES.search(str(name))
        and (value is None or (type(value) in (bool, int) and not value))
        for name, value in values.items()
    )


def unsplit(fetcher: Any) -> list[str | None] | None:
    """Return fingerprints of the whole batch from which Accelerate has just taken this rank's part."""
    reading = getattr(fetcher, "dataset_iter", None)
    is_split = is_a(fetcher.dataset, "accelerate.data_loader", "IterableDatasetShard")
    if not is_split or type(reading) is not types.GeneratorType or reading.gi_frame is None:
        return None
    batch = reading.gi_frame.f_locals.get("current_batch", [])
    return [fingerprint(sample) for sample in batch[:UNSPLIT_SAMPLES]]


def labels(sample: Any) -> str | None:
    """Return a digest of a sample's texts and whole numbers, such as its key and its class.

    Random augmentation changes a sample's pixels, and leaves these as they are.
    """
    parts = [content(node.value) for node in walk({"": sample}, FINGERPRINT) if _is_label(node)]
    return digest(parts) if parts else None


def _is_label(node: Node) -> bool:
    value = node.value
    if is_tensor(value) or is_array(value):
        return value.ndim <= 1 and "int" in str(value.dtype)
    return node.pickled and (type(value) in (int, str) or is_a(value, "numpy", "integer"))
