"""Findings about host memory and the limits around it."""

import statistics
from collections.abc import Iterator

from labkit.diagnose.findings import Evidence, Found, Saving, finding, fixes, grouped, needs
from labkit.measure.tables.rows import LargeObject, Loader, Moment, Process, Worker
from labkit.probe.events import Cause
from labkit.text import counted, in_mib

LESSON = "07_one_copy"
LARGE_MIB = 16  # A dataset below this is not worth a word.
WASTE_MIB = 64  # Copies that add up to less than this are only a note.
IDLE_WORKER_MIB = 12  # What a forked worker makes private without reading anything.


def _at_once(started: list[Worker]) -> int:
    """Return how many workers were started for the first epoch, by all ranks."""
    return sum(worker.epoch == started[0].epoch for worker in started)


def _named(held: LargeObject) -> str:
    items = f" of {held.items:,} items" if held.items else ""
    return f"{held.path} ({held.type}{items})"


@finding(
    "dataset-copied-per-worker",
    lesson=LESSON,
    needs=[needs.workers, needs.private_memory, needs.all_reading],
    fix="Keep the records in a labkit.SharedList, or the numbers in one tensor or mapped file. "
    + fixes.MAP_IN_WORKERS,
    hidden_by=["compiled", "many objects"],
)
def copied_per_worker(evidence: Evidence) -> Iterator[Found]:
    """Find a large part of a dataset of which each worker holds a private copy."""
    for loader in evidence.loaders:
        started = evidence.of(loader, Worker)
        yield from _pickled_maps(evidence, loader, started)
        large = [held for held in evidence.of(loader, LargeObject) if held.pid == loader.pid]
        measured = [
            (worker.measured, worker.sizes.private_anon_mib)
            for worker in evidence.of(loader, Process)
            if worker.role == "worker" and worker.sizes.private_anon_mib is not None
        ]
        settled = [mib for moment, mib in measured if moment is Moment.END_OF_EPOCH]
        if not (started and large and measured):
            continue
        private = statistics.median(settled or [mib for _, mib in measured])
        if started[0].start_method == "fork":
            held = max(large, key=lambda part: part.object_mib)
            size = held.object_mib
            grown = private - IDLE_WORKER_MIB
            copied = min(size, grown) if grown > size / 4 or grown > 2 * WASTE_MIB else 0
            cause = "Reading a Python object writes its reference count, which copies its page."
        else:
            held = large[0]
            size = held.object_mib + held.buffer_mib
            sent = not held.pickled or (started[0].pickle_bytes or 0) / 2**20 > size / 20
            copied = size if sent and private > size / 2 else 0
            how = "unpickles" if held.pickled else "builds, as it imports the script again,"
            cause = f"Under {started[0].start_method}, each worker {how} a copy of its own."
        if copied < LARGE_MIB:
            continue
        count = _at_once(started)
        yield Found(
            f"Each of {counted(count, 'worker')} holds {in_mib(private)} of private memory, with "
            f"a copy of {_named(held)}, which takes about {in_mib(size)}. {cause}",
            held.path,
            problem=copied * count >= WASTE_MIB,
            weight=copied * count,
            saves=Saving(mib=copied * count),
        )


def _pickled_maps(evidence: Evidence, loader: Loader, started: list[Worker]) -> Iterator[Found]:
    """Find a mapped array that is pickled for each worker: NumPy sends its numbers, not its file."""
    about = next(
        event for event in evidence.trace.loaders.values() if event.loader == loader.loader
    )
    if not (started and about.mapped_mib):
        return
    path, size = max(about.mapped_mib.items(), key=lambda pair: pair[1])
    count = _at_once(started)
    if size >= LARGE_MIB and (started[0].pickle_bytes or 0) / 2**20 > 0.9 * size:
        yield Found(
            f"{path} is a mapped file of {in_mib(size)}, but under {started[0].start_method} it is "
            f"pickled whole, so each of {counted(count, 'worker')} gets a copy of its own.",
            path,
            problem=size * count >= WASTE_MIB,
            fix="Keep only the file's path in __init__, and map the file on first use in each worker.",
            weight=size * count,
            saves=Saving(mib=size * count),
        )


@finding(
    "dataset-copied-per-rank",
    lesson=LESSON,
    needs=[needs.all_of_several_ranks, needs.private_memory],
    fix='Map it from a file, as with np.load(path, mmap_mode="r"), or use '
    f"labkit.SharedList.cached(path, build). The machine then holds it once. {fixes.MAP_IN_WORKERS}",
    hidden_by=["compiled", "many objects"],
)
def copied_per_rank(evidence: Evidence) -> Iterator[Found]:
    """Find a large part of a dataset that several ranks on one machine each hold."""
    in_ranks = (held for held in evidence.all(LargeObject) if held.role == "rank")
    for copies in grouped(in_ranks, lambda held: (held.host, held.digest, held.loader)):
        held = copies[0]
        ranks = {copy.rank for copy in copies}
        size = held.object_mib + held.buffer_mib
        if len(ranks) < 2 or size * (len(ranks) - 1) < WASTE_MIB:
            continue
        # Ranks forked after the data was loaded share it, and then their heaps add up to less.
        family = [p for p in evidence.all(Process) if p.host == held.host and p.rank in ranks]
        present = [p for p in family if p.in_total] or [p for p in family if p.role == "rank"]
        heaps = sum(p.heap_pss_mib or p.sizes.pss_mib or 0 for p in present)
        if heaps > 0.9 * size * len(ranks):
            yield Found(
                f"{len(ranks)} ranks on {held.host} each hold the same {_named(held)} of about "
                f"{in_mib(size)}. With their workers, their heaps take {in_mib(heaps)}.",
                held.path,
                weight=size,
                saves=Saving(mib=size * (len(ranks) - 1)),
            )
    yield from _shared_per_rank(evidence)


def _shared_per_rank(evidence: Evidence) -> Iterator[Found]:
    """Find the same data in shared memory, but in a separate segment for each rank."""
    trace = evidence.trace
    parts = [
        (trace.identity(pid), part)
        for (pid, _), loader in trace.loaders.items()
        for part in loader.shared_objects or ()
    ]
    for copies in grouped(
        parts, lambda pair: (pair[0]["host"], pair[1]["path"], pair[1]["digest"])
    ):
        who, part = copies[0]
        segments = {part["segment"] for _, part in copies}
        count = min(len(segments), len({who["rank"] for who, _ in copies}))
        if part["mib"] * (count - 1) >= WASTE_MIB:
            yield Found(
                f"{count} ranks on {who['host']} have each put the same {part['path']} of about "
                f"{in_mib(part['mib'])} in shared memory of their own. A rank shares that with its "
                "workers, but not with other ranks.",
                part["path"],
                fix="Save it to a file once, and map that in each rank with torch.load(path, "
                "mmap=True), on first use in each worker. Or make it before mp.spawn, and pass it "
                "as an argument.",
                weight=part["mib"],
                saves=Saving(mib=part["mib"] * (count - 1)),
            )


def _exhausted(evidence: Evidence, cause: Cause) -> Iterator[Found]:
    if error := evidence.first_error(cause):
        where = error.where or evidence.where()
        yield Found(f"A {error.role} exhausted {error.limit}.", where, fix=error.fix)


@finding(
    "shared-memory-full",
    lesson=LESSON,
    needs=[needs.workers, needs.the_end],
    fix="Enlarge /dev/shm.",
)
def shared_memory_full(evidence: Evidence) -> Iterator[Found]:
    return _exhausted(evidence, "shared-memory")


@finding(
    "too-many-open-files",
    lesson=LESSON,
    needs=[needs.the_end],
    fix="Raise the limit with `ulimit -n`.",
)
def too_many_open_files(evidence: Evidence) -> Iterator[Found]:
    return _exhausted(evidence, "open-files")
