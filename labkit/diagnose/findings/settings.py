"""Findings about a loader's settings, and about how the script iterates it."""

import math
import statistics
from collections import Counter
from collections.abc import Iterator

from labkit.diagnose.findings import Evidence, Found, Saving, finding, grouped, needs
from labkit.diagnose.findings.bottleneck import LESSON, TUNE
from labkit.measure.records.run import NODE
from labkit.measure.tables.rows import Context, Loader, Process, Startup
from labkit.probe.events import PEEK_BATCHES
from labkit.text import counted, in_mib
from labkit.views.labels import duration

WASTE_MIB = 256
MANY_ITERATORS = 10


@finding(
    "iterator-per-step",
    lesson=LESSON,
    needs=[],
    fix="Make one iterator before the loop, and call next on it. Make another only when it raises "
    "StopIteration.",
)
def iterator_per_step(evidence: Evidence) -> Iterator[Found]:
    """Find a loop that makes a new iterator for each batch."""
    for loader in evidence.loaders:
        passes = [p for p in evidence.trace.passes.values() if p.pid % NODE == loader.pid]
        of_loader = [pass_ for pass_ in passes if pass_.loader == loader.loader]
        short = [
            pass_ for pass_ in of_loader if 0 < pass_.batches <= PEEK_BATCHES and not pass_.complete
        ]
        if len(short) < MANY_ITERATORS:
            continue
        first = short[0].iter.began
        last = short[-1].iter.t
        # A look at one batch in each epoch is no fault: there, many other batches come between.
        between = [pass_ for pass_ in passes if pass_.progress and first < pass_.progress.t]
        others = sum(pass_.batches for pass_ in between if pass_.batches > PEEK_BATCHES)
        if others > 4 * len(short):
            continue
        lost_s = sum(
            (pass_.state and pass_.state.first_batch or pass_.iter.t)
            - pass_.iter.began
            + (pass_.shutdown_s or 0)
            for pass_ in short
        )
        lost_s = min(lost_s, last - first)
        share = lost_s / max(last - first, 1e-6)
        places = Counter(pass_.iter.where for pass_ in short if pass_.iter.where)
        waste = "Each starts over, so samples repeat before others have been read."
        if loader.num_workers:
            starts = (
                "" if loader.persistent else f"starts {counted(loader.num_workers, 'worker')}, "
            )
            waste = f"Each {starts}throws away what was prefetched, and begins the epoch anew."
        yield Found(
            f"{len(short):,} iterators were made for one batch each, which took {lost_s:.1f} s, or "
            f"{share:.0%} of that loop's time. {waste}",
            places.most_common(1)[0][0] if places else loader.where,
            problem=share > 0.1 and lost_s > 0.5,
            saves=Saving(seconds=lost_s),
        )


@finding(
    "too-many-workers",
    lesson=LESSON,
    needs=[needs.workers, needs.timed_reading],
    fix="Lower num_workers.",
)
def too_many_workers(evidence: Evidence) -> Iterator[Found]:
    """Find far more computing workers than cores. Those that wait for storage need no core."""
    for loader in evidence.loaders:
        effort = evidence.effort(loader)
        ranks = evidence.ranks_on_host(loader)
        count = ranks * loader.num_workers
        if effort is None or count <= 2 * loader.cores or loader.num_workers <= 2:
            continue
        # Where the system does not say who waited for a core, any of the time may be that.
        alone_s = effort.alone_s if effort.queued_s is not None else effort.seconds / effort.batches
        computing = effort.cpu_s / effort.batches / alone_s
        if computing < 0.5:
            continue
        useful = max(1, math.ceil(loader.cores / ranks / min(1, computing) - 0.25))
        extra = ranks * (loader.num_workers - useful)
        sizes = [p.sizes.uss_mib for p in evidence.of(loader, Process) if p.role == "worker"]
        extra_mib = extra * statistics.median([size for size in sizes if size] or [0])
        starts = [start for start in evidence.of(loader, Startup) if start.pid == loader.pid]
        lost_s = sum(start.iter_s + (start.shutdown_s or 0) for start in starts)
        memory = f" The {extra} that cannot be used take {in_mib(extra_mib)}." if extra_mib else ""
        yield Found(
            f"{count} workers share {counted(loader.cores, 'core')}, and their work is computing. "
            f"Starting and stopping them took {lost_s:.1f} s.{memory}",
            loader.where,
            problem=extra >= 8 and (lost_s > 1 or extra_mib > WASTE_MIB),
            fix=f"Set num_workers={useful} or fewer; it counts per rank. {TUNE}",
            saves=Saving(seconds=lost_s * extra / count, mib=extra_mib),
        )


@finding(
    "workers-on-one-core",
    lesson=LESSON,
    needs=[needs.workers, needs.workers_cores],
    fix="Workers inherit the affinity of the thread that starts them. Unset OMP_PROC_BIND, "
    "GOMP_CPU_AFFINITY or KMP_AFFINITY, or widen it with os.sched_setaffinity in worker_init_fn.",
)
def workers_on_one_core(evidence: Evidence) -> Iterator[Found]:
    """Find workers whose CPU affinity holds them to a few of the machine's cores."""
    for loader in evidence.loaders:
        known = [event for event in evidence.fetches.get(loader.loader, ()) if event.cores]
        pace = evidence.pace(loader)
        effort = evidence.effort(loader)
        for same in grouped(known, lambda event: event.pid // NODE):
            cores = evidence.run.machines[same[0].pid // NODE]["cores"]
            allowed = {core for event in same for core in event.cores or ()}
            ranks = len({evidence.trace.who(event.pid).rank for event in same})
            count = ranks * loader.num_workers
            # One core may show as two, each a hardware thread.
            if len(allowed) > min(2 * ranks, cores / 2, 7) or count <= len(allowed) or not effort:
                continue
            yield Found(
                f"The CPU affinity of all {count} workers allows only core "
                f"{', '.join(map(str, sorted(allowed)))}, of {cores}. They waited for a core "
                f"{effort.queued_share:.0%} of the time that they read.",
                loader.where,
                problem=effort.queued_share > 0.1 and pace is not None and pace.wait_share > 0.1,
            )


@finding(
    "prefetch-memory",
    lesson=LESSON,
    needs=[needs.workers, needs.queues],
    fix="Lower prefetch_factor.",
)
def prefetch_memory(evidence: Evidence) -> Iterator[Found]:
    """Find queues that hold much more memory than they need to.

    A deep queue is of use only where it bridges batches that are slow to read.
    """
    nodes = evidence.trace.samples_by_node.values()
    queued = sum(max(sample.get("queued", 0) for sample in samples) for samples in nodes)
    for loader in evidence.loaders:
        pace = evidence.pace(loader)
        effort = evidence.effort(loader)
        depth = loader.prefetch_factor
        if not (depth and loader.batch_mib and pace and effort):
            continue
        layer_mib = len(evidence.copies(loader)) * loader.num_workers * loader.batch_mib
        enough = 2
        if effort.has_rare_slow:
            stall_s = effort.slow_s / effort.slow_batches
            enough += math.ceil(stall_s / pace.step_s / loader.num_workers)
        held = min(queued, (depth + 1) * layer_mib)  # The rest is another loader's.
        if depth >= 1.5 * enough and (spare := held - (enough + 0.5) * layer_mib) >= WASTE_MIB:
            yield Found(
                f"With prefetch_factor={depth}, {in_mib(held)} of finished batches waited in shared "
                f"memory. A batch is {in_mib(loader.batch_mib, 1)} and takes {duration(effort.alone_s)} to "
                "read. The queues are full, so more of them makes nothing faster.",
                loader.where,
                fix=f"Set prefetch_factor={enough}, which frees about {in_mib(spare)}.",
                weight=spare,
                saves=Saving(mib=spare),
            )


@finding(
    "unpinned-batches",
    lesson=LESSON,
    needs=[needs.a_cuda_context, needs.loader_settings],
    fix=f"Try pin_memory=True, and move batches with .to(device, non_blocking=True). {TUNE}",
)
def unpinned_batches(evidence: Evidence) -> Iterator[Found]:
    """Note a loader that feeds a GPU without pinning its batches."""
    contexts = evidence.all(Context)
    on_gpu = {
        context.pid for context in contexts if context.role == "rank" and not context.stand_in
    }
    for loader in evidence.all(Loader):
        unpinned = loader.pin_memory is False and loader.batch_mib != 0
        if unpinned and loader.pid in on_gpu and evidence.is_main(loader):
            yield Found(
                "The job uses a GPU, and its loader has pin_memory=False. Each copy to the GPU then "
                "holds the step up, and that time does not count as waiting for data.",
                loader.where,
                problem=False,
            )
