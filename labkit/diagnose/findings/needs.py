"""The evidence that a finding may need. Each function says why a run lacks it, or returns None."""

from collections import Counter
from collections.abc import Callable, Sequence

from labkit.diagnose.findings.evidence import Evidence, grouped
from labkit.measure.tables.rows import Context, Epoch, Loader, Process, Reader
from labkit.probe import events

Need = Callable[[Evidence], str | None]
_BLIND: dict[events.Blindness, str] = {
    "compiled": "{} is a compiled object, whose state cannot be read",
    "many objects": "a dataset has more objects than are looked at",
    "many objects for a worker": "a dataset has more objects than a worker looks at",
    "long container": "{} is too long for its generators and files to be followed",
    "descriptor": "the position of an inherited file moved, and its reader was not found",
    "partly compared": "{} is too large to be compared whole",
    "not compared": "the epochs were too short for each to be compared",
}


def a_whole_record(evidence: Evidence) -> str | None:
    if reason := evidence.run.meta.get("incomplete"):
        return f"the record is incomplete, as {reason}"
    return "part of the probe failed" if evidence.trace.all(events.ProbeFault) else None


def every_loader(evidence: Evidence) -> str | None:
    for unseen in evidence.trace.unfollowed:
        where = f" at {unseen.lines[0]}" if unseen.lines else ""
        return f"the {unseen.kind}{where} could not be followed"
    return None if evidence.all(Loader) else "no torch DataLoader was seen"


def first_batches(evidence: Evidence) -> str | None:
    """Need more than a few batches of each loader.

    A script that ends by itself may have loaders that it only looks at.
    """
    enough = [evidence.was_read(loader) for loader in evidence.loaders]
    if any(enough) if evidence.trace.finished else all(enough):
        return None
    return "too few batches were read"


ALWAYS = (a_whole_record, every_loader, first_batches)


def the_end(evidence: Evidence) -> str | None:
    """Need a run that finished, for a fault that can strike at any moment."""
    return None if evidence.trace.finished else "the run did not reach its end"


def all_reading(evidence: Evidence) -> str | None:
    """Need all that the script reads, or else a whole epoch of every loader."""
    if reason := room_in_the_log(evidence):
        return reason
    whole = all(evidence.whole_epochs(loader) for loader in evidence.loaders)
    return None if whole or evidence.trace.finished else "the run ended within an epoch"


def a_second_start(evidence: Evidence) -> str | None:
    """Need a second epoch of each loader that starts its workers anew."""
    restarting = [
        loader for loader in evidence.loaders if loader.num_workers and not loader.persistent
    ]
    again = _were_read_again(evidence, restarting)
    return None if again or evidence.trace.finished else "the run ended before a second epoch"


def _were_read_again(evidence: Evidence, loaders: list[Loader]) -> bool:
    """Return whether each of these loaders gave a batch after its first epoch."""
    again = {epoch.loader for epoch in evidence.all(Epoch) if epoch.epoch and epoch.batches}
    return all(loader.loader in again for loader in loaders)


def workers(evidence: Evidence) -> str | None:
    found = any(loader.num_workers for loader in evidence.all(Loader))
    return None if found else "no loader has workers"


def every_rank(evidence: Evidence) -> str | None:
    """Need the record of every rank."""
    seen = len({loader.rank for loader in evidence.all(Loader)})
    world = max((loader.world_size for loader in evidence.all(Loader)), default=0)
    if seen < world:
        return f"only {seen} of {world} ranks were seen; load every node's folder"
    return None


def all_of_several_ranks(evidence: Evidence) -> str | None:
    alone = all(loader.world_size == 1 for loader in evidence.all(Loader))
    return "there is only one rank" if alone else every_rank(evidence)


def ranks_in_step(evidence: Evidence) -> str | None:
    found = all(evidence.in_step(loader) for loader in evidence.loaders)
    return None if found else "the ranks did not read a loader equally often"


def several_readers(evidence: Evidence) -> str | None:
    """Need several ranks, or a stream with several workers. A sampler gives each index to one worker."""
    loaders = evidence.all(Loader)
    found = any(
        loader.world_size > 1 or (loader.stream and loader.num_workers > 1) for loader in loaders
    )
    return every_rank(evidence) if found else "there is only one rank"


def two_starts(evidence: Evidence) -> str | None:
    """Need two workers of a rank that each read something, or one worker in two epochs."""
    read = (
        reader for reader in evidence.all(Reader) if reader.role == "worker" and reader.fingerprints
    )
    found = any(
        len(same) > 1 for same in grouped(read, lambda reader: (reader.loader, reader.rank))
    )
    return None if found else "it takes two workers or two epochs"


def indices(evidence: Evidence) -> str | None:
    if any(loader.stream for loader in evidence.judged()):
        return "a stream has no indices"
    return whole_numbers(evidence)


def whole_numbers(evidence: Evidence) -> str | None:
    for loader in evidence.judged():
        if not loader.stream and not any(epoch.order for epoch in evidence.of(loader, Epoch)):
            return "a sampler gives something other than whole numbers"
    return None


def a_whole_epoch(evidence: Evidence) -> str | None:
    found = all(evidence.whole_epochs(loader) for loader in evidence.judged())
    return None if found else "no epoch ran to its end"


def two_whole_epochs(evidence: Evidence) -> str | None:
    """Need two whole epochs of one training, from each loader that trains."""
    if not all(evidence.whole_epochs(loader) > 1 for loader in evidence.judged()):
        return "it takes two whole epochs"
    for loader in evidence.judged():
        training_of_epoch = evidence.trainings(loader)
        epochs_in_training = Counter(training_of_epoch.values())
        if set(epochs_in_training.values()) == {1}:
            return "each epoch had a new model or optimizer, as in separate trainings"
    return None


def private_memory(evidence: Evidence) -> str | None:
    found = any(process.sizes.private_anon_mib is not None for process in evidence.all(Process))
    return None if found else "this system does not report private memory"


def a_cuda_context(evidence: Evidence) -> str | None:
    return None if evidence.all(Context) else "no process has a CUDA context"


def timed_reading(evidence: Evidence) -> str | None:
    return None if evidence.fetches else "the reading of batches was not timed"


def workers_cores(evidence: Evidence) -> str | None:
    found = any(event.cores for event in evidence.trace.all(events.Fetches))
    return None if found else "the cores that workers may use were not recorded"


def queues(evidence: Evidence) -> str | None:
    if evidence.summary.measures.queued_mib is None:
        return "queued batches were not measured"
    return loader_settings(evidence)


def loader_settings(evidence: Evidence) -> str | None:
    if evidence.run.lacks("loader settings"):
        return "this run was made before labkit recorded all of a loader's settings"
    return None


def the_detectors(evidence: Evidence) -> str | None:
    return "this run was made before labkit looked for it" if evidence.run.lacks("hangs") else None


def readings_of_growth(evidence: Evidence) -> str | None:
    if evidence.run.meta["machine"]["system"] != "Linux":
        return "growth is followed on Linux only"
    return the_detectors(evidence)


def a_second_pass(evidence: Evidence) -> str | None:
    """Need a second epoch of each loader with persistent workers."""
    persistent = [loader for loader in evidence.loaders if loader.persistent]
    return None if _were_read_again(evidence, persistent) else "it takes two epochs"


def a_new_iterator_per_epoch(evidence: Evidence) -> str | None:
    """Need loaders that call `iter` in each epoch.

    The dataset is compared as an epoch begins, which one endless iterator never shows.
    """
    for loader in evidence.all(Loader):
        epochs = evidence.of(loader, Epoch)
        endless = not loader.expected_batches and any(not epoch.complete for epoch in epochs)
        share = (loader.length or 0) / (loader.replicas or 1) + (loader.batch_size or 1)
        if loader.num_workers and endless and any(epoch.samples > share for epoch in epochs):
            return "a loader may keep one iterator for all epochs"
    return None


def room_in_the_log(evidence: Evidence) -> str | None:
    return "the event log filled up" if evidence.run.meta.get("log_full") else None


def blind_spots(evidence: Evidence, kinds: Sequence[events.Blindness]) -> list[str]:
    """Return a reason for each of the run's blind spots that is of one of these kinds."""
    spots = evidence.trace.all(events.BlindSpot)
    return [_BLIND[spot.kind].format(spot.path) for spot in spots if spot.kind in kinds]
