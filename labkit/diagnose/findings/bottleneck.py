"""Whether training waits for its loader, and why."""

import math
from collections.abc import Iterator

from labkit.diagnose.findings import CHECKS, Evidence, Found, Saving, finding, fixes, streams
from labkit.measure.tables import contexts
from labkit.measure.tables.rows import Line, Loader, ReadingStage
from labkit.measure.tables.waiting import Effort, Pace
from labkit.text import counted, when
from labkit.views.labels import duration

LESSON = "02_how_many_workers"
SHARE = 0.25
MIN_S = 2.0
BUSY_GPU = 0.9  # A step returns before its GPU is done, so a wait beside such a GPU costs nothing.
TUNE = "`labkit tune` measures the best settings."
_BEYOND_THE_CORES = "Make the slowest line cheaper, since the cores are too few to hide it. "
_CHEAPER = "do its work once beforehand, or on whole batches on the GPU."
FIX = f"Raise num_workers, or make a sample cheaper to read. {TUNE}"


def _steady_time(evidence: Evidence) -> str | None:
    """Return why a run without this finding has not shown that its loaders keep up."""
    timed = [(loader, pace) for loader in evidence.judged() if (pace := evidence.job_pace(loader))]
    if not timed:
        return "no pass over a loader gave a second batch"
    if len(timed) < len(evidence.judged()) and not evidence.trace.finished:
        return "the run was too short to time its steps"
    for loader, pace in timed:
        if pace.wait_share > SHARE and _others_may_be_the_cause(evidence, loader):
            return "other work kept the machine busy, which may explain the wait for data"
        slow_reads = (evidence.wait_share_alone(loader) or 0) > SHARE
        mostly_read_ahead = pace.batches < 4 * len(evidence.trainings(loader)) * _queued(loader)
        if pace.wait_s < MIN_S and (pace.wait_share > SHARE or (slow_reads and mostly_read_ahead)):
            return "the run was too short to time its steps"
    return None


def _queued(loader: Loader) -> int:
    return max(1, loader.num_workers) * (loader.prefetch_factor or 2)


def _others_may_be_the_cause(evidence: Evidence, loader: Loader) -> bool:
    """Return whether a loader might be no finding if no other job took its cores."""
    if not evidence.crowded:
        return False
    effort = evidence.effort(loader)
    if effort is not None and effort.has_rare_slow:
        return False
    share = evidence.wait_share_alone(loader) or 0
    pace = evidence.pace(loader)
    wait_s = share / max(1e-6, 1 - share) * pace.step_s * pace.batches if pace else 0
    return share <= SHARE or wait_s < MIN_S


@finding(
    "loader-bottleneck",
    lesson=LESSON,
    needs=[_steady_time],
    fix=FIX,
)
def loader_bottleneck(evidence: Evidence) -> Iterator[Found]:
    """Find each loader that its loop waits for, and say what its readers spend their time on."""
    for loader in evidence.loaders:
        pace = evidence.job_pace(loader)
        if pace is None or pace.wait_share <= SHARE or pace.wait_s < MIN_S:
            continue
        if _others_may_be_the_cause(evidence, loader):
            continue
        main = evidence.is_main(loader)
        measures = evidence.summary.measures
        busy = _gpu_at_work(evidence) if main else None
        matters = main or evidence.trains(loader)
        only_reads = evidence.only_reads(loader)
        parts = [
            f"{'Training' if matters else 'Evaluation'} waited for data {pace.wait_share:.0%} of its "
            f"time ({pace.wait_s:,.1f} of {pace.seconds:,.1f} s)."
        ]
        own = evidence.pace(loader)
        if own and own.wait_s < pace.wait_s:
            parts.append(
                f"No rank waited over {own.wait_share:.0%} for its own batches, but they stalled at "
                "different steps, and each stall held up all of them."
            )
        if only_reads:
            parts = [
                f"The loop only reads its loader, so it waits ({pace.wait_s:,.1f} s). Whether that "
                "is fast enough depends on a real step."
            ]
        elif busy is not None and busy >= BUSY_GPU:
            parts.append(f"But the GPU was {busy:.0%} busy, so it worked on through the waits.")
        else:
            parts.append(_ceiling(pace, measures.samples_per_s if main else None, busy))
        fix = FIX
        if effort := evidence.effort(loader):
            cause, fix = _cause(evidence, loader, pace, effort)
            on_one_core = [found.where for found in CHECKS["workers-on-one-core"].run(evidence)]
            if loader.where in on_one_core and effort.blocked_share < 0.5:
                fix = "Let the workers use every core first: see workers-on-one-core."
            if streams.idle(evidence, loader):
                fix = "More workers will not help, since some get nothing: see idle-workers."
            stages = evidence.of(loader, ReadingStage)
            parts += [cause, slow_places(evidence.of(loader, Line), stages)]
            fix = _with_the_stage(fix, stages)
        if "raise num_workers" in fix.lower():
            fix = f"{fix} {fixes.before_more_workers(loader)}".strip()
        if evidence.crowded and not only_reads:
            parts.append(
                "Other work kept the machine busy, but the loader is too slow without that."
            )
        yield Found(
            " ".join(filter(None, parts)),
            loader.where,
            problem=matters and not only_reads and (busy or 0) < BUSY_GPU,
            fix=fix,
            weight=pace.wait_s,
            saves=Saving() if only_reads else Saving(speedup=_speedup(pace, busy)),
        )


def _gpu_at_work(evidence: Evidence) -> float | None:
    """Return the share of its time that the least busy GPU worked.

    NVML counts a GPU as busy while it waits for another in NCCL, so that wait is taken off.
    """
    busy = contexts.least_busy_share(evidence.trace)
    if busy is None or evidence.syncing is None:
        return busy
    timed = evidence.syncing
    return max(0.01, busy - min(map(timed.share, timed.meetings[0].calls)))


def _speedup(pace: Pace, busy: float | None) -> float:
    gain = 1 / max(1e-3, 1 - pace.wait_share)
    return min(gain, 1 / busy) if busy else gain


def _ceiling(pace: Pace, samples_per_s: float | None, busy: float | None) -> str:
    gain = _speedup(pace, busy)
    speed = f", at {gain * samples_per_s:,.0f} samples a second" if samples_per_s else ""
    gpu = "" if busy is None else f"The GPU was {busy:.0%} busy. "
    return f"{gpu}With no wait it would be up to {gain:.1f} times as fast{speed}."


def slow_places(lines: list[Line], stages: list[ReadingStage]) -> str:
    """Return a sentence on where reading spends its time, with places that the user can edit.

    Where the user's own code is the slowest stage, or all that there is, its lines say most.
    """
    if not (stages and stages[0].library_line):
        return slow_lines(lines)
    if lines and lines[0].where == stages[0].where:  # That line calls the library itself.
        return slow_lines(lines)
    if len(stages) == 1 and lines and lines[0].where != stages[0].library_line and lines[0].calls:
        return slow_lines(lines)
    named = [
        f"{stage.share:.0%} in {stage.stage}, {'chosen ' if stage.library_line else ''}at {stage.where}"
        + when(stage.library_line, f" ({stage.library_line})")
        for stage in stages[:3]
        if stage.share >= 0.1 or stage is stages[0]
    ]
    return f"Reading spends {'; '.join(named)}."


def _with_the_stage(fix: str, stages: list[ReadingStage]) -> str:
    """Return a fix that names the library's stage to make cheaper, where it spoke of a line."""
    if not (stages and stages[0].library_line):
        return fix
    stage = stages[0].stage
    how = "store the pictures at a smaller size." if stage == "decode" else _CHEAPER
    if fix.startswith(_BEYOND_THE_CORES):
        then = f"That fills the cores, and some wait will be left. Then make {stage} cheaper: {how}"
        return fix.removeprefix(_BEYOND_THE_CORES).replace(TUNE, f"{then} {TUNE}")
    return fix.replace(f"the slowest line cheaper: {_CHEAPER}", f"{stage} cheaper: {how}")


def slow_lines(lines: list[Line]) -> str:
    """Return a sentence that names the lines at which reading spends most time."""
    named = [
        f"{line.share:.0%} at {line.where} ({line.function}"
        f"{f', calling {line.calls}' if line.calls else ''})"
        for line in lines[:3]
        if line.share >= 0.1 or line is lines[0]
    ]
    return f"Reading spends {'; '.join(named)}." if named else ""


def _cause(evidence: Evidence, loader: Loader, pace: Pace, effort: Effort) -> tuple[str, str]:
    """Return what the readers were doing, and the fix for that."""
    workers = loader.num_workers
    cores = max(1, loader.cores // evidence.ranks_on_host(loader))
    who = f"Its {counted(workers, 'worker')}" if workers else "With no workers, the rank itself"
    each = duration(effort.alone_s)
    needed = math.ceil(effort.alone_s / pace.step_s)
    if effort.has_rare_slow:
        cause = (
            f"Rare slow samples hold it up: {effort.slow_batches:,} of {effort.batches:,} batches "
            f"took about {duration(effort.slow_s / effort.slow_batches)} to read, and the usual "
            f"one {duration(effort.usual_s)}."
        )
        fix = "Make those samples cheaper, or raise num_workers and prefetch_factor to read past them."
        if workers > 1 and loader.in_order:
            fix += " in_order=False lets finished batches overtake, but the order then varies."
        return cause, fix
    pace = evidence.pace(loader) or pace
    period_s = pace.seconds / pace.batches
    if effort.seconds / effort.batches < 0.5 * (workers * period_s or period_s - pace.step_s):
        return (
            f"Reading is not the cause: a batch takes only {each}. The time goes to the sampler, or "
            "to passing batches between processes.",
            "Return a few large tensors from collate_fn, not many objects, and keep the sampler "
            f"cheap. If the data is in memory, try num_workers=0. {TUNE}",
        )
    # Where the system does not say who waited for a core, crowded cores explain the time.
    cpu_per_rank_s = effort.cpu_s / len(evidence.copies(loader))
    crowded = effort.queued_s is None and cpu_per_rank_s > 0.7 * cores * pace.seconds
    if effort.blocked_share > 0.5 and not crowded:
        about = "" if pace.only_reads else f" to about {max(needed, workers + 1)}"
        return (
            f"{who} mostly waited for I/O ({effort.blocked_share:.0%} of the {each} that a batch takes).",
            f"Raise num_workers{about}. Workers that wait need no core, so more than cores is right. {TUNE}",
        )
    cause = f"{who} mostly computed: a batch takes {each}."
    if workers >= cores:
        return cause, (
            f"More workers will not help, as a rank has only {counted(cores, 'core')}. Make the "
            f"slowest line cheaper: {_CHEAPER}"
        )
    beyond = when(needed > cores, _BEYOND_THE_CORES)
    return cause, f"{beyond}Raise num_workers to {min(cores, max(needed, workers + 1))}. {TUNE}"
