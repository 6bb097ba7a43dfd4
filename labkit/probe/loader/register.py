"""Which loaders a process has: where each was built, and which of them could not be followed."""

from __future__ import annotations

import os
import sys
import traceback
import weakref
from collections.abc import Callable
from typing import Any

from .. import events
from ..core import callbacks, own_job, places, process, progress
from ..core.garbage import uncounted
from ..core.hooks import expect, wrap, wrap_in_family
from ..core.log import WATCHING, emit, guard
from ..core.walk import DATASET, is_a, walk
from . import blind_spots, choices, flags, streams, survey
from .epoch import Followed

MODULE = "torch.utils.data.dataloader"
MAX_LOADERS = 1000


class _Known:
    def __init__(self) -> None:
        self.lines = places.callers()[:3]
        self.followed = False
        frames = [frame for frame, _ in traceback.walk_stack(sys._getframe(1))]
        self.names_in_use = {name for frame in frames for name in frame.f_code.co_names}
        self.functions = choices.functions_at_hand(frames) if WATCHING else []


_known: weakref.WeakKeyDictionary[Any, _Known] = weakref.WeakKeyDictionary()
_unseen: weakref.WeakKeyDictionary[Any, events.OwnIterator] = weakref.WeakKeyDictionary()
_said: set[Any] = set()
_loaders: dict[Any, tuple[Followed, Callable[[], Any]]] = {}
_count = 0


def install() -> None:
    expect(MODULE, "DataLoader._index_sampler")
    wrap(MODULE, "DataLoader.__setattr__", _note_dataset)
    wrap_in_family(MODULE, "DataLoader", {"__iter__": _iter})


def _note_dataset(original: Callable[..., None], loader: Any, name: str, value: Any) -> None:
    """Note where a loader is built. Not every subclass calls `__init__`, but each sets its dataset."""
    original(loader, name, value)
    if name == "dataset":
        with guard:
            process.stage("dataset")
            _about(loader)


@uncounted
def _about(loader: Any) -> _Known:
    return _known.get(loader) or _known.setdefault(loader, _Known())


def lines_of(loader: Any) -> list[str]:
    return _about(loader).lines


def in_worker() -> bool:
    return sys.modules["torch.utils.data"].get_worker_info() is not None


def _iter(original: Callable[..., Any], loader: Any, *args: Any, **kwargs: Any) -> Any:
    """Report a loader as unseen if neither it nor a loader inside it has made one of torch's iterators."""
    iterator = original(loader, *args, **kwargs)
    with guard:
        known = _about(loader)
        kind = type(loader).__name__
        inner = (_known.get(value) for value in _inner_loaders(loader))
        seen = known.followed or any(record and record.followed for record in inner)
        if not seen and not in_worker() and (os.getpid(), kind, *known.lines) not in _said:
            _said.add((os.getpid(), kind, *known.lines))
            _unseen[loader] = events.OwnIterator(kind, known.lines, followed=False)
            emit(_unseen[loader])
    return iterator


def _inner_loaders(loader: Any) -> list[Any]:
    return [v for v in vars(loader).values() if is_a(v, "torch.utils.data", "DataLoader")]


@uncounted
def follow(loader: Any) -> Followed | None:
    """Return a loader's record. One that is built anew over the same dataset has the same one."""
    global _count
    known = _about(loader)
    dataset = loader.dataset
    context = loader.multiprocessing_context
    origin = "multiprocessing_context" if context else process.method_origin()
    settings = (loader.num_workers, loader.batch_size, loader.persistent_workers, origin)
    # A dataset that has been freed leaves its id to the next. A list cannot be asked whether it was.
    weak = bool(type(dataset).__weakrefoffset__)
    identity = id(dataset), None if weak else survey.fingerprint(dataset)
    key = (os.getpid(), *known.lines, *identity, id(context), type(loader.sampler), *settings)
    key += (vars(loader).get("_labkit_trial"),)
    if key not in _loaders or (weak and _loaders[key][1]() is not dataset):
        if _count >= MAX_LOADERS:
            return None
        _count += 1
        ids = own_job.ids_of_share(loader)
        followed = Followed(_describe(loader, known, origin, own_ids=ids is not None), ids)
        _loaders[key] = followed, weakref.ref(dataset) if weak else lambda: None
    known.followed = True
    for outer in [o for o in _unseen if o is loader or any(v is loader for v in _inner_loaders(o))]:
        unseen = _unseen.pop(outer)
        emit(events.OwnIterator(unseen.kind, unseen.lines, followed=True))
    return _loaders[key][0]


def report_lengths(iterator: Any, about: events.Loader) -> None:
    """Report the lengths that torch has asked for since the loader was described."""
    before = about.length, about.expected_batches
    survey.add_lengths(iterator._dataset, iterator._index_sampler, about)
    if (about.length, about.expected_batches) != before:
        emit(events.Lengths(about.loader, about.length, about.expected_batches))


def _describe(loader: Any, known: _Known, origin: str, own_ids: bool) -> events.Loader:
    """Report a loader's settings, dataset and sampler, and return that event."""
    stream = is_a(loader.dataset, "torch.utils.data", "IterableDataset")
    module = sys.modules["multiprocessing"]
    about = events.Loader(
        loader=_count - 1,
        lines=known.lines,
        num_workers=int(loader.num_workers),
        batch_size=loader.batch_size and int(loader.batch_size),
        persistent=bool(loader.persistent_workers),
        method_origin=origin,
        default_method=module.get_start_method(True) or module.get_all_start_methods()[0],
        dataset=type(loader.dataset).__name__,
        stream=stream,
        length=None,
        own_ids=own_ids,
        threads=sys.modules["torch"].get_num_threads(),
        rank_variable=os.environ.get("RANK"),
        prefetch_factor=loader.prefetch_factor and int(loader.prefetch_factor),
        pin_memory=bool(loader.pin_memory),
        in_order=bool(getattr(loader, "in_order", True)),
        framework=places.framework(),
        workers_option=flags.for_workers(int(loader.num_workers), known.names_in_use),
        under_trainer=places.under_trainer(),
    )
    with guard:
        nodes = list(walk(survey.parts(loader), DATASET))
        survey.dataset(nodes, about)
        blind_spots.survey_dataset(loader, nodes, about)
        about.chosen_at = choices.chosen_at(nodes, known.functions) or None
        if stream:
            streams.survey(nodes, about)
    with guard:
        if not stream:
            survey.sampler(loader, about)
            survey.add_lengths(loader.dataset, loader._index_sampler, about)
    progress.table()  # The recorder opens it when it hears of the loader.
    emit(about)
    callbacks.loader_described(loader, about)
    return about
