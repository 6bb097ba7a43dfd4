"""The evidence that a finding may need. Each function says why a run lacks it, or returns None."""

from collections.abc import Callable

from labkit.analysis.findings.evidence import Evidence, grouped
from labkit.analysis.tables.rows import Context, Epoch, Loader, Process, Reader
from labkit.probe import events

Need = Callable[[Evidence], str | None]


def a_whole_record(evidence: Evidence) -> str | None:
    if reason := evidence.trace.meta.get("incomplete"):
        return f"the record is incomplete, as {reason}"
    return "part of the probe failed" if evidence.trace.all(events.ProbeFault) else None


def every_loader(evidence: Evidence) -> str | None:
    for unseen in evidence.trace.unfollowed:
        where = f" at {unseen.lines[0]}" if unseen.lines else ""
        return f"the {unseen.kind}{where} could not be followed"
    return None if evidence.all(Loader) else "no torch DataLoader was seen"


def first_batches(evidence: Evidence) -> str | None:
    """A script that ends by itself may have loaders that it only looks at."""
    enough = [evidence.was_read(loader) for loader, *_ in evidence.loaders()]
    if any(enough) if evidence.trace.finished else all(enough):
        return None
    return "too few batches were read"


ALWAYS = (a_whole_record, every_loader, first_batches)


def the_end(evidence: Evidence) -> str | None:
    """For what can strike at any moment."""
    return None if evidence.trace.finished else "the run did not reach its end"


def all_reading(evidence: Evidence) -> str | None:
    """All that the script reads, or else a whole epoch of every loader."""
    if evidence.trace.meta.get("log_full"):
        return "the event log filled up"
    whole = all(evidence.whole_epochs(loader) for loader, *_ in evidence.loaders())
    return None if whole or evidence.trace.finished else "the run ended within an epoch"


def a_second_start(evidence: Evidence) -> str | None:
    """For what shows when workers are started again."""
    restarting = [one for one, *_ in evidence.loaders() if one.num_workers and not one.persistent]
    again = all(any(e.epoch and e.batches for e in evidence.of(one, Epoch)) for one in restarting)
    return None if again or evidence.trace.finished else "the run ended before a second epoch"


def workers(evidence: Evidence) -> str | None:
    found = any(loader.num_workers for loader in evidence.all(Loader))
    return None if found else "no loader has workers"


def every_rank(evidence: Evidence) -> str | None:
    seen = len({loader.rank for loader in evidence.all(Loader)})
    world = max((loader.world_size for loader in evidence.all(Loader)), default=0)
    return (
        f"only {seen} of {world} ranks were seen; load every node's folder"
        if seen < world
        else None
    )


def all_of_several_ranks(evidence: Evidence) -> str | None:
    alone = all(loader.world_size == 1 for loader in evidence.all(Loader))
    return "there is only one rank" if alone else every_rank(evidence)


def ranks_in_step(evidence: Evidence) -> str | None:
    found = all(evidence.in_step(loader) for loader, *_ in evidence.loaders())
    return None if found else "the ranks did not read a loader equally often"


def several_readers(evidence: Evidence) -> str | None:
    """A sampler never gives one index to two workers, but each can replay a stream."""
    loaders = evidence.all(Loader)
    found = any(one.world_size > 1 or (one.stream and one.num_workers > 1) for one in loaders)
    return every_rank(evidence) if found else "there is only one rank"


def two_starts(evidence: Evidence) -> str | None:
    """Two workers of a rank that each read something, or one worker in two epochs."""
    read = (one for one in evidence.all(Reader) if one.role == "worker" and one.fingerprints)
    found = any(len(same) > 1 for same in grouped(read, lambda one: (one.loader, one.rank)))
    return None if found else "it takes two workers or two epochs"


def indices(evidence: Evidence) -> str | None:
    streams = all(loader.stream for loader in evidence.all(Loader))
    return "a stream has no indices" if streams else None


def a_whole_epoch(evidence: Evidence) -> str | None:
    found = all(evidence.whole_epochs(loader) for loader in _judged(evidence))
    return None if found else "no epoch ran to its end"


def two_whole_epochs(evidence: Evidence) -> str | None:
    found = all(evidence.whole_epochs(loader) > 1 for loader in _judged(evidence))
    return None if found else "it takes two whole epochs"


def _judged(evidence: Evidence) -> list[Loader]:
    """The loaders that train, or else all that were read. One's epochs do not vouch for another."""
    read = [loader for loader, *_ in evidence.loaders() if evidence.was_read(loader)]
    return [loader for loader in read if evidence.trains(loader)] or read


def private_memory(evidence: Evidence) -> str | None:
    found = any(one.sizes.private_anon_mib is not None for one in evidence.all(Process))
    return None if found else "this system does not report private memory"


def a_cuda_context(evidence: Evidence) -> str | None:
    return None if evidence.all(Context) else "no process has a CUDA context"


def steady_time(evidence: Evidence) -> str | None:
    """A script that has finished has shown all its waiting. One that was stopped may not have."""
    paces = [evidence.pace(loader) for loader in _judged(evidence)]
    if not any(paces):
        return "no pass over a loader gave a second batch"
    long = all(pace and (pace.seconds >= 4 or pace.wait_share < 0.25) for pace in paces)
    return None if long or evidence.trace.finished else "the run was too short to time its steps"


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
    known = all(loader.pin_memory is not None for loader in evidence.all(Loader))
    return None if known else "this run was made before labkit recorded all of a loader's settings"


def a_closer_look(evidence: Evidence) -> str | None:
    found = any(event.probe > 1 for event in evidence.trace.all(events.Started))
    return None if found else "this run was made before labkit looked for it"


def readings_of_growth(evidence: Evidence) -> str | None:
    if evidence.trace.meta["machine"]["system"] != "Linux":
        return "growth is followed on Linux only"
    return a_closer_look(evidence)


def a_second_pass(evidence: Evidence) -> str | None:
    """Of each loader with persistent workers. Other workers cannot miss a change."""
    kept = [loader for loader, *_ in evidence.loaders() if loader.persistent]
    again = all(any(e.epoch and e.batches for e in evidence.of(one, Epoch)) for one in kept)
    return None if again else "it takes two epochs"
