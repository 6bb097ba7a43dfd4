"""Samples that one rank validates on and another trains on."""

import itertools
from collections.abc import Iterator

from labkit.diagnose.findings import Evidence, Found, finding, needs
from labkit.diagnose.findings.shares import LESSON
from labkit.measure.tables.rows import Loader
from labkit.probe import events

MIN_SAMPLES = 4
_BY_SEED = "The split must come out the same on every rank. "
_FIXES = {
    "random_split": "Give random_split generator=torch.Generator().manual_seed(0), with no rank in "
    "that seed.",
    "other": "Give it a fixed seed with no rank in it, such as seed=0 in datasets' train_test_split or "
    "random_state=0 in scikit-learn's, and sort any list of files before you shuffle it.",
}


def _members(evidence: Evidence, loader: Loader) -> dict[int | None, events.Members]:
    """Return the members of a loader's dataset on each rank."""
    trace = evidence.trace
    return {
        trace.who(event.pid).rank: event
        for event in trace.all(events.Members)
        if trace.loader_number(event.pid, event.loader) == loader.loader
    }


def _pairs(evidence: Evidence) -> Iterator[tuple[Loader, Loader]]:
    """Return each pair of a loader that evaluates and one that trains."""
    training = [loader for loader in evidence.loaders if evidence.trains(loader)]
    others = [loader for loader in evidence.loaders if loader not in training]
    return itertools.product(others, training)


def _comparable(evidence: Evidence) -> str | None:
    """Return why the ranks' splits could differ unnoticed."""
    if evidence.run.lacks("collectives"):
        return "this run was made before labkit looked for it"
    pairs = list(_pairs(evidence))
    if not pairs:
        return "no validation loader was read"
    for held_out, training in pairs:
        copies = [evidence.copies(loader) for loader in (held_out, training)]
        is_alike = all(len({copy.digest for copy in same}) == 1 < len(same) for same in copies)
        members = [*_members(evidence, held_out).values(), *_members(evidence, training).values()]
        is_known = len(members) == sum(map(len, copies)) and len({m.source for m in members}) == 1
        if held_out.stream or not (is_alike or is_known):
            return "the ranks' training and validation samples cannot be compared"
    return None


def _overlap(held_out: events.Members, training: events.Members) -> tuple[int, int]:
    """Return how many validation samples are also for training, and how many could be compared."""
    if held_out.source != training.source:
        return 0, 0
    limits = [
        members.keys[-1] for members in (held_out, training) if len(members.keys) >= events.KEYS
    ]
    compared = {key for key in held_out.keys if key <= min(limits, default=key)}
    return len(compared & set(training.keys)), len(compared)


def overlap_between_ranks(evidence: Evidence, loader: Loader) -> bool:
    """Return whether the ranks' datasets for a loader are known to have samples in common."""
    pairs = itertools.combinations(_members(evidence, loader).values(), 2)
    return any(_overlap(first, second)[0] for first, second in pairs)


@finding(
    "validation-leak",
    lesson=LESSON,
    needs=[needs.all_of_several_ranks, _comparable],
    fix=_BY_SEED + _FIXES["other"],
)
def validation_leak(evidence: Evidence) -> Iterator[Found]:
    """Find a split that keeps validation and training apart on each rank, but not between the ranks."""
    # Ranks that train separate models, as in cross-validation, may well split differently.
    if not evidence.trace.all(events.DataParallel) and evidence.syncing is None:
        return
    for held_out, training in _pairs(evidence):
        trained = _members(evidence, training)
        for rank, members in _members(evidence, held_out).items():
            if rank not in trained:
                continue
            at_home, compared = _overlap(members, trained[rank])
            if not compared or at_home > compared / 50:
                continue
            overlaps = {other: _overlap(members, trained[other]) for other in trained}
            other = max(overlaps, key=lambda other: overlaps[other][0])
            shared, compared = overlaps[other]
            if shared - at_home >= max(MIN_SAMPLES, compared / 20):
                looked_at = "" if compared == held_out.length else " that were compared"
                yield Found(
                    f"The ranks split the data differently: {shared} of rank {rank}'s {compared} "
                    f"validation samples{looked_at} are in rank {other}'s training set. The ranks "
                    "train one model, so the validation score looks better than it is.",
                    members.split_at or held_out.where,
                    fix=_BY_SEED + _FIXES["random_split" if members.split_at else "other"],
                    weight=shared / compared,
                )
