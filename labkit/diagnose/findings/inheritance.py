"""Findings about what workers inherit: generators, files and connections."""

from collections import defaultdict
from collections.abc import Iterator

from labkit.diagnose.findings import Evidence, Found, finding, fixes, grouped, needs
from labkit.measure.records.run import NODE
from labkit.measure.tables.rows import Loader, Reader
from labkit.probe import events

UNSEEN_IN_WORKERS: list[events.Blindness] = [
    "compiled",
    "many objects for a worker",
    "long container",
]


@finding(
    "repeated-randomness",
    lesson="13_your_own_script",
    needs=[needs.workers, needs.two_starts, needs.all_reading],
    fix="Give it another seed in each worker.",
    hidden_by=UNSEEN_IN_WORKERS,
)
def repeated_randomness(evidence: Evidence) -> Iterator[Found]:
    """Find a generator that is drawn from, and that starts in one state in two workers or epochs.

    Separate trainings, as in a search, may be seeded alike on purpose.
    """
    for loader in evidence.loaders:
        starts = defaultdict(list)
        trainings = evidence.trainings(loader)
        for reader in (
            r for r in evidence.of(loader, Reader) if r.rank == loader.rank and r.role == "worker"
        ):
            for path, trail in (reader.generators or {}).items():
                training = trainings.get(reader.epoch or 0)
                starts[path, trail[0], training].append((reader, tuple(trail[:2])))
        for (path, _state, _training), same in starts.items():
            first = same[0][0]
            workers = len({reader.worker for reader, _ in same})
            # Code that seeds per sample starts alike too, but then its workers go separate ways.
            in_step = workers > 1 and len({trail for _, trail in same}) < workers
            if len(same) < 2 or (first.reseeds and not in_step):
                continue
            # Workers of a stream may shuffle alike on purpose, and then each take a share.
            meant = (loader.stream and first.reorders) or not evidence.trains(loader)
            who = f"{workers} workers" if workers > 1 else f"The workers of {len(same)} epochs"
            yield Found(
                f"{who} start with {path} in the same state, and so draw the same numbers.",
                path,
                problem=not meant,
                fix=fixes.reseed_workers(loader, path),
            )
        yield from _between_ranks(evidence, loader)


def _between_ranks(evidence: Evidence, loader: Loader) -> Iterator[Found]:
    """Note ranks that read different samples with the same random draws.

    Ranks that read the same samples are meant to draw alike, or have a worse fault.
    """
    starts = defaultdict(list)
    if evidence.trains(loader):
        for reader in evidence.of(loader, Reader):
            for path, trail in (reader.generators or {}).items():
                if not (loader.stream and reader.reorders):
                    starts[path, tuple(trail[:2])].append(reader)
    for (path, _state), same in starts.items():
        ranks = len({reader.rank for reader in same})
        differ = len({reader.first_indices or tuple(reader.fingerprints) for reader in same}) > 1
        if ranks > 1 and differ:
            yield Found(
                f"{ranks} ranks start reading with {path} in the same state, so different samples "
                "get the same random draws. Training works, with less variety than it seems to have.",
                path,
                problem=False,
                fix=fixes.reseed_ranks(loader, path),
            )


@finding(
    "shared-file-offset",
    lesson="07_one_copy",
    needs=[needs.workers, needs.two_starts, needs.all_reading],
    fix="Open the file in each worker (in worker_init_fn), or read with os.pread.",
    hidden_by=[*UNSEEN_IN_WORKERS, "descriptor"],
)
def shared_file_offset(evidence: Evidence) -> Iterator[Found]:
    """Find a file that forked workers read through one shared position."""
    for loader in evidence.loaders:
        if loader.num_workers > 1:
            for reader in evidence.of(loader, Reader):
                for path in reader.files or ():
                    yield Found(
                        f"{path} is a file that was opened before the fork, so {loader.num_workers} "
                        "workers move one read position and can read each other's records.",
                        path,
                        problem=not reader.locks,
                    )


@finding(
    "shared-connection",
    lesson="12_when_workers_go_wrong",
    needs=[needs.workers, needs.two_starts, needs.the_detectors],
    fix="Connect in each worker: in worker_init_fn, or on first use in that process.",
    hidden_by=["compiled", "many objects"],
)
def shared_connection(evidence: Evidence) -> Iterator[Found]:
    """Find a socket or pipe from which several forked workers read."""
    trace = evidence.trace

    def together(event: events.ReadsConnection) -> object:
        return event.pid // NODE, event.inode, trace.who(event.pid).epoch

    for same in grouped(trace.all(events.ReadsConnection), together):
        if (count := len({event.pid for event in same})) > 1:
            first = same[0]
            yield Found(
                f"{count} workers read from one connection, which was opened before the fork"
                f"{f' ({first.path})' if first.path else ''}. They can take each other's answers"
                f"{f' at {first.where}' if first.where else ''}.",
                first.path or first.where,
                problem=not first.locks,
            )
