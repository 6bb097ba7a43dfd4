"""Reports what the probe could not look into, so that a finding it might hide counts as unchecked."""

from __future__ import annotations

import re
import types
from typing import Any

from .. import events
from ..core.log import emit
from ..core.walk import DATASET, IN_WORKER, Node, attributes, is_a, names_used, walk
from . import handles, survey

_RANDOM = re.compile(r"rand|shuffl|permut|choice|rng|uuid|secrets", re.IGNORECASE)
_SHUFFLES = re.compile(r"shuffl|permut|randperm")
_reported: set[str] = set()


def report(kind: events.Blindness, path: str | None = None) -> None:
    """Report the first blind spot of each kind."""
    if kind not in _reported:
        _reported.add(kind)
        emit(events.BlindSpot(kind, path))


def survey_dataset(loader: Any, nodes: list[Node], about: events.Loader) -> None:
    """Report a dataset's blind spots. `nodes` is a walk over what the loader hands to each worker."""
    held = []
    for node in nodes:
        if handles.is_compiled(node.value):
            report("compiled", node.container or node.path)
            held.append(node.container or node.path)
        elif _is_handle(node.value):
            held.append(node.container or node.path)
            if node.container:
                report("long container", node.container)
    about.handles = list(dict.fromkeys(held))[:3]
    if len(nodes) >= DATASET.objects:
        report("many objects")
    in_worker = walk(survey.parts(loader), IN_WORKER)
    if about.num_workers and len(list(in_worker)) >= IN_WORKER.objects:
        report("many objects for a worker")
    if about.stream:
        about.may_be_random = _may_be_random(loader.dataset)


def _is_handle(value: Any) -> bool:
    return handles.is_generator(value) or handles.is_file(value) or is_a(value, "socket", "socket")


def _may_be_random(stream: Any) -> bool:
    """Return whether a stream's code speaks of randomness. A generator in a local variable is unseen."""
    for node in walk({"": stream}, DATASET):
        kind = type(node.value)
        name = node.value.__name__ if kind is types.FunctionType else kind.__name__
        if any(map(_RANDOM.search, [name, *names_used(node.value)])):
            return True
        set_up = [vars(owner).get("__init__") for owner in kind.__mro__ if attributes(node.value)]
        if any(_SHUFFLES.search(name) for function in set_up for name in names_used(function)):
            return True
    return False
