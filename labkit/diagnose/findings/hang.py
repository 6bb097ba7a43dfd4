"""Why no batch comes any more: who waits for whom."""

import itertools
from collections import Counter
from collections.abc import Iterator
from typing import Literal, NamedTuple

from labkit.diagnose import standstill
from labkit.diagnose.findings import CHECKS, Evidence, Found, finding, grouped, needs
from labkit.diagnose.standstill import Standstill, Stuck, named
from labkit.measure.records.run import NODE
from labkit.probe import events
from labkit.text import counted, listed, numbered, when
from labkit.views.labels import duration

STILL_S = 1.0  # A process that has been at one place for less than this may be passing through.
# Not forkserver: from Python 3.13.8 it imports the script, and so has any thread that an import starts.
NO_FORK = 'start the workers with multiprocessing_context="spawn"'


class Cause(NamedTuple):
    kind: Literal["deadlock", "stuck", "pause"]
    """A deadlock cannot end. What is stuck has made no move. A pause may well be work."""
    text: str
    where: str | None
    fix: str


@finding(
    "hang",
    lesson="12_when_workers_go_wrong",
    needs=[needs.the_end, needs.the_detectors],
    fix="Look at the lines below.",
)
def hang(evidence: Evidence) -> Iterator[Found]:
    """Find that the job had stopped getting batches when it ended, and say who waits for whom."""
    if (still := standstill.latest(evidence.trace)) is None:
        return
    cause = _cause(evidence, still)
    silence = still.silence
    long = silence.quiet_s > max(silence.patience_s, 2 * silence.earlier_s)
    # After a failure the cause is in the error, unless that is a timeout on what was stuck.
    waits = any(rank.doing != "other" for rank in still.ranks) and cause.kind != "pause"
    if evidence.summary.status == "failed" and not waits:
        return
    if any(found.severity == "problem" for found in CHECKS["uneven-batches"].run(evidence)):
        cause = cause._replace(fix="Give the ranks equally many batches: see uneven-batches.")
    problem = cause.kind == "deadlock" or (cause.kind == "stuck" and long)
    if problem or silence.quiet_s > 3:
        doubt = "" if problem else " It may have gone on, given more time."
        yield Found(
            f"{_how_long(silence)} {cause.text}{doubt}",
            cause.where or evidence.where(),
            problem=problem,
            fix=cause.fix,
            details=standstill.stacks_text(still.processes),
        )


def announcement(evidence: Evidence) -> str:
    """Return the line about a silence that `watch` prints. Only what cannot end is called a hang."""
    if (still := standstill.latest(evidence.trace)) is None:
        return f"The job goes on, after {evidence.trace.all(events.Silence)[-1].quiet_s:,.0f} s."
    cause = _cause(evidence, still)
    if cause.kind == "deadlock":
        return f"The job hangs. {_how_long(still.silence)} {cause.text} Stop it to get the report."
    return (
        f"{_how_long(still.silence)} {cause.text} If that is expected, let it run."
        " If not, stop it to get every stack."
    )


def _how_long(silence: events.Silence) -> str:
    usual = f", where a step took {duration(silence.step_s)}" if silence.step_s else ""
    return f"No rank has had a batch for {silence.quiet_s:,.0f} s{usual}."


def _cause(evidence: Evidence, still: Standstill) -> Cause:
    """Return why the job stands still.

    A reader that holds its rank up comes first: the other ranks only wait for that one.
    """
    waiting = [rank for rank in still.ranks if rank.doing == "waiting for a batch"]
    readers = [w for rank in waiting for w in still.workers_of(rank) if w.doing != "idle"]
    readers += [rank for rank in still.ranks if rank.doing == "reading"]
    if readers:
        readers.sort(key=lambda reader: (not reader.stack.lock, -round(reader.stack.same_s)))
        cause = _in_a_read(readers, still.silence)
        others = [rank for rank in still.ranks if rank not in readers]
        return cause._replace(text=f"{_each(others)} {cause.text}".strip())
    return _between_ranks(evidence, still)


def _in_a_read(readers: list[Stuck], silence: events.Silence) -> Cause:
    """Return the cause for processes that are inside a read: a lock, a lost thread or a slow sample."""
    first = readers[0]
    stack = first.stack
    alike = [reader for reader in readers if reader.line == first.line]
    who = named(alike)
    exact = [reader.stack.sample for reader in alike if reader.stack.sample is not None]
    samples = numbered("sample", exact) if exact else None
    if not samples and stack.batch and stack.batch["reading"]:
        samples = standstill.samples_text(stack.batch)
    at = f" at {first.line}" if first.line else ""
    at += f", reading {samples}" if samples else ""
    waits = "wait" if len(alike) > 1 else "waits"
    blocked = stack.same_s > STILL_S and not stack.works
    threads = ""
    if stack.threads_at_fork:
        threads = f" At the fork, another thread was at {listed(stack.threads_at_fork)}."
    if blocked and stack.lock and (stack.held_at_fork or stack.alone):
        why = (
            "It was held when the workers were forked, and the thread that held it was not copied."
        )
        if not stack.held_at_fork:
            why = "No other thread is there to release it, as a fork copies none."
        return Cause(
            "deadlock",
            f"{who} {waits} for the lock {stack.lock}{at}. {why}{threads}",
            first.line,
            f"To be safe from that, {NO_FORK}. Or let that thread end before the workers start.",
        )
    if blocked and stack.alone and stack.waits_for_thread:
        return Cause(
            "deadlock",
            f"{who} {waits} for another thread{at}. There is none: a fork copies no threads.{threads}",
            first.line,
            f"Make the thread or its pool in the worker, on first use, or {NO_FORK}.",
        )
    be = "are" if len(alike) > 1 else "is"
    how = "computing all the while" if stack.works else "using no CPU"
    how += when(stack.state == "keeps the GIL", ", in native code that keeps the GIL")
    how = "stopped by a signal" if stack.state == "stopped" else how
    if stack.same_s < max(STILL_S, silence.quiet_s / 2):
        return Cause("pause", f"{who} {be} still at work{at}.", first.line, "Make reading quicker.")
    fix = "Read that sample alone, to see why it does not end."
    if not stack.works:
        fix = "See what that line waits for. A read that can fail needs a timeout, and a limit on retries."
        fix += when(stack.alone is not None, f" If num_workers=0 does not hang, {NO_FORK}.")
    # Without a usual step, long work may be no more than a first batch that fills a buffer.
    return Cause(
        "pause" if stack.works and not (silence.step_s or samples) else "stuck",
        f"{who} {be} stuck{at}, for {stack.same_s:,.0f} s and {how}.{threads}",
        first.line,
        fix,
    )


def _between_ranks(evidence: Evidence, still: Standstill) -> Cause:
    """Return the cause when no process is reading, as when ranks are in different collectives."""
    ranks = still.ranks
    groups = evidence.trace.all(events.JoinedGroup)
    nodes = {silence.pid // NODE for silence in still.silences}
    groups = [group for group in groups if group.pid // NODE in nodes]
    gone = sorted({group.rank for group in groups} - {rank.who.rank for rank in ranks} - {None})
    text = _each(ranks) + "".join(f" Rank {rank} has exited." for rank in gone[:4])
    inside = [rank for rank in ranks if rank.doing == "in a collective"]
    seen_all = len({group.rank for group in groups}) >= max(
        (g.world_size for g in groups), default=0
    )
    unmoved = seen_all and all(rank.stack.same_s > STILL_S for rank in ranks)
    works = any(process.stack.works for process in still.processes) or still.silence.others_work
    alike = grouped(ranks, lambda rank: (rank.line, rank.collective, _group(rank)))
    odd = min(alike, key=lambda same: _ordinariness(same, inside))[0]
    if inside and len(inside) == len(ranks) and len(alike) > 1:
        ends = not seen_all or _may_end(still, unmoved, works)
        return _in_different_collectives(still, odd, "pause" if ends else "deadlock")
    fix = "See what that line waits for."
    if inside and odd not in inside:
        fix += " The ranks in a collective go on only when every rank has joined it."
    elif still.silence.starting:
        text += f" {counted(still.silence.starting, 'worker')} had not finished importing."
        fix = "A worker that is not forked runs the top level of your modules again. Look there."
    elif any(rank.doing == "waiting for a batch" for rank in ranks):
        fix = "No worker is reading, so a batch was lost on its way. Look for a worker's error."
    return Cause("stuck" if unmoved and not works else "pause", text, odd.line, fix)


def _group(rank: Stuck) -> str | None:
    return rank.unmatched["group"] if rank.unmatched else None


def _ordinariness(same: list[Stuck], inside: list[Stuck]) -> tuple[bool, int, bool, int]:
    """Return a key that puts first the ranks that are likeliest to have strayed from the others.

    A barrier is where the others usually wait. A framework's own calls show only the user's line that
    started the training, and so have fewer of the user's lines on their stacks.
    """
    first = same[0]
    own_lines = sum(frame.is_users for frame in first.frames)
    return first in inside, len(same), first.collective == "barrier", -own_lines


def _may_end(still: Standstill, unmoved: bool, works: bool) -> bool:
    """Return whether ranks that are all in collectives, and not in the same one, might yet go on."""
    ranks = still.ranks
    if all(rank.unmatched and rank.unmatched["age_s"] > STILL_S for rank in ranks):
        return False  # Each waits for a call that another will never reach, spinning or not.
    # NCCL waits by spinning, but then a slow backward pass could not be told from a wait.
    computes = any(rank.stack.works and rank.collective == "the backward pass" for rank in ranks)
    long = all(rank.stack.same_s > still.silence.patience_s * 0.8 for rank in ranks)
    return not unmoved or computes or (works and not long)


def _in_different_collectives(
    still: Standstill, odd: Stuck, kind: Literal["deadlock", "pause"]
) -> Cause:
    """Return the cause for ranks that wait for each other, with what they have done differently."""
    ranks = still.ranks
    text = f"The ranks are in different collectives, and each waits for the others. {_each(ranks)}"
    fix = (
        "Every rank must make the same collective calls, in the same order, so move them out of any "
        "`if` that only some ranks enter."
    )
    if any(rank.collective == "DDP's forward pass" for rank in ranks):
        fix += " To evaluate on one rank, use model.module, since DDP's own forward pass is such a call."
    for rank, other in itertools.permutations(ranks, 2):
        if other.stack.synced_logs is None:
            continue
        theirs = Counter(other.stack.synced_logs)  # A line counts once for each of its keys.
        for line in Counter(rank.stack.synced_logs) - theirs:
            text += (
                f" Rank {rank.who.rank} logged a key with sync_dist=True at {line}, and rank "
                f"{other.who.rank} did not log that key."
            )
            fix = (
                "Log the same keys on every rank, also in a step that has no value for one. For a value "
                "that only rank 0 has, pass rank_zero_only=True, and leave sync_dist off."
            )
            return Cause(kind, text, line, fix)
    counted_ranks = [rank for rank in ranks if rank.stack.backward_passes is not None]
    by_passes = sorted(counted_ranks, key=lambda rank: rank.stack.backward_passes or 0)
    if by_passes and by_passes[0].stack.backward_passes != by_passes[-1].stack.backward_passes:
        fewest = by_passes[0]
        most = by_passes[-1]
        text += (
            f" Rank {fewest.who.rank} made {fewest.stack.backward_passes:,} backward passes and rank "
            f"{most.who.rank} made {most.stack.backward_passes:,}."
        )
        if _skipped(fewest) > _skipped(most) and most.collective == "the backward pass":
            fix = (
                "Every rank must make a backward pass in every step. To skip a batch, let the ranks "
                "agree first, with an all_reduce of a flag. Or keep the step, and multiply its loss by 0."
            )
    return Cause(kind, text, odd.line, fix)


def _skipped(rank: Stuck) -> int:
    """Return how many of a rank's batches had no backward pass."""
    return rank.steps - (rank.stack.backward_passes or 0)


def _each(ranks: list[Stuck]) -> str:
    """Return sentences on what the ranks are doing. Those at the same place share one."""
    sentences = []
    alike = grouped(ranks, lambda rank: (rank.doing, rank.collective, rank.line, rank.steps))
    for same in alike[:6]:
        first = same[0]
        be = "are" if len(same) > 1 else "is"
        doing = f"in {first.collective} " if first.collective else f"{first.doing} "
        if first.doing == "other":
            doing = "computing " if first.stack.works else ""
        place = f"{doing}at {first.line}" if first.line else "not answering"
        sentences.append(f"{named(same)} {be} {place}, at step {first.steps:,}.")
    return " ".join(sentences)
