"""Findings about state that workers inherit and should not: generators and file positions."""

from collections import defaultdict
from collections.abc import Iterator

from labkit.analysis.findings import needs
from labkit.analysis.findings.check import Found, finding
from labkit.analysis.findings.evidence import Evidence
from labkit.analysis.tables.rows import Reader


@finding(
    "repeated-randomness",
    lesson="04_splitting_data",
    needs=[needs.workers, needs.two_starts],
    fix="Seed it in worker_init_fn from torch.utils.data.get_worker_info().seed, which "
    "differs for each worker. If all ranks set the same seed, mix in the rank.",
)
def repeated_randomness(evidence: Evidence) -> Iterator[Found]:
    """A generator that is drawn from, and that starts in one state in two workers or epochs."""
    for loader, *_ in evidence.loaders():
        starts = defaultdict(list)
        for reader in (r for r in evidence.of(loader, Reader) if r.rank == loader.rank):
            for path, trail in (reader.generators or {}).items():
                starts[path, trail[0]].append((reader, tuple(trail[:2])))
        for (path, _state), same in starts.items():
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
            )


@finding(
    "shared-file-offset",
    lesson="03_one_copy",
    needs=[needs.workers, needs.two_starts],
    fix="Open the file in each worker (in worker_init_fn), or read with os.pread.",
)
def shared_file_offset(evidence: Evidence) -> Iterator[Found]:
    for loader, *_ in evidence.loaders():
        for reader in evidence.of(loader, Reader) if loader.num_workers > 1 else ():
            for path in reader.files or ():
                yield Found(
                    f"{path} is a file that was opened before the fork, so {loader.num_workers} "
                    "workers move one read position and can read each other's records.",
                    path,
                    problem=not reader.locks,
                )
