"""What a run amounts to in one line, and what a second run proves about the first one's problems."""

import signal
from dataclasses import dataclass
from typing import Literal

from labkit.diagnose.diagnosis import CHECKS, Diagnosis
from labkit.diagnose.findings import Evidence, needs
from labkit.diagnose.findings.gains import END_A_RUN
from labkit.measure.tables.rows import Epoch, Error
from labkit.probe import events
from labkit.text import counted

# A stopped run may have hung if it had no batch for longer than both of these.
QUIET_S = 3
QUIET_STEPS = 20
# These can vanish only because the second run has less data, or less time to meet them.
SMALLER = 0.75
GROW_WITH_THE_DATASET = {
    *("dataset-copied-per-worker", "dataset-copied-per-rank", "slow-worker-start"),
    *("prefetch-memory", "memory-grows", "hang", "worker-killed"),
}
GROW_WITH_THE_RUN = {
    *("memory-grows", "hang", "worker-killed", "shared-memory-full", "too-many-open-files"),
    *("iterator-per-step", "prefetch-memory"),
}


@dataclass(frozen=True)
class Change:
    kind: Literal["fixed", "note", "unknown", "new", "still"]
    name: str
    codes: set[str]

    @property
    def text(self) -> str:
        return f"{self.name}: {', '.join(sorted(self.codes))}."


def stopped_as_asked(evidence: Evidence) -> bool:
    """Return whether the user stopped the run.

    An experiment's timeout is a failure. A watched script's `seconds` is the user's wish.
    """
    status = evidence.summary.status
    trace = evidence.trace
    if "wall_s" not in trace.meta or trace.finished or trace.lost_rank:
        return False
    return status in ("ok", "cancelled") or (status == "timeout" and trace.run.watched)


def _ending(evidence: Evidence, hung: bool) -> str | None:
    """Return how the run ended, unless it simply finished."""
    meta = evidence.run.meta
    code = evidence.summary.exit_code
    if meta["status"] == "running":
        seconds = meta.get("so_far", (0,))[0]
        return f"{'hanging' if hung else 'still running'} after {seconds:,.0f} s"
    if evidence.trace.finished or "wall_s" not in meta:
        return None
    if meta["status"] == "failed":
        if hung:
            return "the run hung, and then failed"
        if not code:
            return "the run failed"
        known = -code in signal.valid_signals()
        how = signal.strsignal(-code) if known else f"exit code {code}"
        error = _crash(evidence)
        return f"the run crashed ({how})" + (f" with {error}" if error else "")
    if evidence.trace.lost_rank:
        return f"a rank crashed ({evidence.trace.lost_rank})"
    stopped = f"stopped after {meta.get('stopped_s', meta['wall_s']):,.0f} s"
    if hung:
        return f"the run hung, and was {stopped}"
    if quiet_s := _quiet_s(evidence):
        if evidence.trace.epochs and all(epoch.complete for epoch in evidence.trace.epochs):
            return f"{stopped}, {quiet_s:,.0f} s after its last epoch: it may have hung, or had other work"
        return (
            f"the run may have hung: no batch had come for {quiet_s:,.0f} s when it was {stopped}"
        )
    return f"{stopped}, as asked" if stopped_as_asked(evidence) else f"timed out and was {stopped}"


def _crash(evidence: Evidence) -> str | None:
    """Return the error that ended a watched script, as in "KeyError at train.py:12"."""
    uncaught = (error for error in evidence.all(Error) if error.during == "uncaught")
    first = next(uncaught, None)
    return first.text.partition(": ")[0] if first and evidence.run.watched else None


def next_step(run: Diagnosis) -> str:
    """Return what to do after this report on a watched script."""
    evidence = run.evidence
    again = (
        "watch the script again. To see whether it worked, keep each run with --out, and give both "
        "folders to `labkit report`."
    )
    if evidence.summary.status == "failed" or evidence.trace.lost_rank:
        if cause := next(
            (code for code in run.problems if _explains_the_crash(code, evidence)), None
        ):
            return f"Next: the crash comes first. Make the fix for {cause}, and {again}"
        error = _crash(evidence)
        lead = f"Start from its {error}: the" if error else "The"
        return f"Next: mend the crash. {lead} script's own output says more. Then watch it again."
    if run.problems:
        return f"Next: make the first fix and {again}"
    if evidence.summary.status == "running":
        return "Next: ask again later, since some checks need a whole epoch or the end of the run."
    if not evidence.all(Epoch):
        return "Next: watch it for long enough to read batches from a torch DataLoader."
    if not evidence.trace.finished and _quiet_s(evidence):
        return "Next: watch it for longer, to see whether it goes on or hangs."
    return "Next: `labkit tune` with the same command tries other loader settings, and measures the gain."


def _explains_the_crash(code: str, evidence: Evidence) -> bool:
    if code == "idle-workers":
        return evidence.first_error("no-shard") is not None
    if code in ("shared-file-offset", "shared-connection"):  # Mixed-up bytes fail to decode.
        return any(error.from_worker for error in evidence.trace.all(events.Error))
    return code in END_A_RUN


def _quiet_s(evidence: Evidence) -> float | None:
    """Return how long no batch had come when the run was stopped, if that was unusually long."""
    trace = evidence.trace
    if "incomplete" in trace.meta or trace.meta.get("log_full") or trace.unfollowed:
        return None
    if "wall_s" not in trace.meta:
        return None
    stopped = trace.meta["began"] + trace.meta.get("stopped_s", trace.meta["wall_s"])
    times = [(epoch.progress or epoch.iter).t for epoch in trace.passes.values()]
    times += [loader.t for loader in trace.loaders.values()]
    quiet_s = stopped - max(times, default=stopped)
    step_s = evidence.summary.measures.step_s or 0
    return quiet_s if quiet_s > max(QUIET_S, QUIET_STEPS * step_s) else None


def first_line(run: Diagnosis) -> str:
    """Return the verdict. Only a run that finished, and was seen whole, gets "no problem found"."""
    evidence = run.evidence
    end = _ending(evidence, hung="hang" in run.problems)
    gap = _gap(evidence)
    if run.problems:
        answer = counted(len(run.problems), "problem")
        answer += f", and there may be more ({gap})" if gap and not end else ""
    elif gap:
        answer = f"no verdict ({gap})"
    elif evidence.summary.status == "running":
        answer = "nothing wrong so far"
    elif end and (not stopped_as_asked(evidence) or _quiet_s(evidence)):
        answer = "no check names the cause"
    elif evidence.run.meta.get("log_full"):
        answer = "nothing wrong in the part that was recorded"
    else:
        answer = "nothing wrong in the part that ran" if end else "no problem found"
    return f"{end}; {answer}" if end else answer


Outcome = Literal["passed", "problem", "failed", "unchecked"]


def outcome(run: Diagnosis) -> Outcome:
    """Return the verdict as a word for programs. Only "no problem found" has passed."""
    evidence = run.evidence
    if evidence.summary.status == "failed" or evidence.trace.lost_rank:
        return "failed"
    if run.problems:
        return "problem"
    is_whole = evidence.trace.finished and not evidence.run.meta.get("log_full")
    return "passed" if is_whole and not _gap(evidence) else "unchecked"


def _gap(evidence: Evidence) -> str | None:
    return next(filter(None, (need(evidence) for need in (*needs.ALWAYS, needs.every_rank))), None)


def changes(before: Diagnosis, after: Diagnosis) -> list[Change]:
    """Return which problems are fixed, unproven, still there or new in the second run."""
    was = set(before.problems)
    now = set(after.problems)
    noted = {finding.code for finding in after.found} - now
    doubts = {code: _why_unproven(code, before, after.evidence) for code in sorted(was - now)}
    unproven = {code: why for code, why in doubts.items() if why}
    gone = was - now - unproven.keys()
    lines = [
        Change("fixed", "Fixed", gone - noted),
        Change("note", "Now only a note", gone & noted),
    ]
    for why in dict.fromkeys(unproven.values()):
        codes = {code for code in unproven if unproven[code] == why}
        lines.append(Change("unknown", f"Not checked this time ({why})", codes))
    lines += [Change("still", "Still there", was & now), Change("new", "New", now - was)]
    return [line for line in lines if line.codes]


def _why_unproven(code: str, before: Diagnosis, after: Evidence) -> str | None:
    """Return why a problem's absence from the second run does not show that it was fixed."""
    if why := _doubt(before.evidence, after) or CHECKS[code].lacks(after, before.evidence):
        return why
    if code in GROW_WITH_THE_DATASET and _length(after) < SMALLER * _length(before.evidence):
        return "the second run had a smaller dataset"
    enough = SMALLER * _samples(before.evidence) / _copies(before)
    if code in GROW_WITH_THE_RUN and _samples(after) < enough:
        return "the second run read fewer samples"
    return None


def _length(evidence: Evidence) -> int:
    return max((loader.length or 0 for loader in evidence.loaders), default=0)


def _samples(evidence: Evidence) -> int:
    return sum(epoch.samples for epoch in evidence.all(Epoch))


def _copies(run: Diagnosis) -> int:
    """Return how often a run may have read each sample. With that fixed, it rightly reads fewer."""
    if not any(finding.code == "duplicate-samples" for finding in run.found):
        return 1
    return max(
        loader.world_size * (max(1, loader.num_workers) if loader.stream else 1)
        for loader in run.evidence.loaders
    )


def _doubt(before: Evidence, after: Evidence) -> str | None:
    """Return why the second run's silence proves nothing, whatever the finding."""
    if not after.trace.finished:
        if not stopped_as_asked(after) or _quiet_s(after):
            return "the second run did not finish"
        if len(after.loaders) < len(before.loaders):
            return "the second run was stopped before it had used every loader"
    if (after.summary.settings["ranks"] or 1) == 1 < (before.summary.settings["ranks"] or 1):
        return "the second run had only one rank"
    return _gap(after) or needs.all_reading(after)
