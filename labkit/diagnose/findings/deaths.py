"""Why a worker died without an error of its own."""

from collections.abc import Iterator

from labkit.diagnose.findings import Evidence, Found, finding, grouped, needs
from labkit.diagnose.standstill import own_line, samples_text, stack_text, worker_name
from labkit.measure.records.run import NODE, figures_in, total
from labkit.probe import events
from labkit.text import in_mib, when

_CRASHES = {
    "SIGSEGV": "a segmentation fault: native code used a bad address",
    "SIGBUS": "a bus error: it read a part of a mapped file that is not there",
    "SIGABRT": "an abort: native code gave up",
    "SIGFPE": "an arithmetic fault in native code",
    "SIGILL": "an illegal instruction in native code",
}
_ASKS_TO_STOP = ("SIGTERM", "SIGINT", "SIGHUP")
NEAR = 0.9  # The share of its limit from which a job counts as short of memory.


@finding(
    "worker-killed",
    lesson="12_when_workers_go_wrong",
    needs=[needs.workers, needs.the_end, needs.the_detectors],
    fix="Read the samples one by one with num_workers=0, to find the one that does it. Then mend or "
    "skip it.",
)
def worker_killed(evidence: Evidence) -> Iterator[Found]:
    """Find workers that died without an error of their own, and say what ended them."""
    trace = evidence.trace
    deaths = [death for death in trace.all(events.WorkerDied) if _needs_a_cause(evidence, death)]
    for first, *_ in grouped(deaths, lambda death: (death.exit_code, death.finished)):
        who = trace.who(first.worker_pid)
        line = own_line(first.frames or [])
        if first.finished and first.signal in _CRASHES:
            yield _crash_at_exit(evidence, first, evidence.where(who.loader))
            continue
        exits = (error.where for error in trace.all(events.Error) if error.pid == first.worker_pid)
        line = line or next(exits, None)
        cause, fix = _cause(evidence, first)
        samples = first.batch["samples"] if first.batch else []
        details = [stack_text(first.frames or [])]
        details += [f"Samples: {samples}"] if len(samples) > 12 else []
        yield Found(
            f"Worker {worker_name(who)} of rank {who.rank} {cause} {_was_doing(first.batch, line)}".strip(),
            line or evidence.where(who.loader),
            # A launcher ends the other ranks' workers like this when one rank is lost.
            problem=first.signal not in _ASKS_TO_STOP or evidence.summary.settings["ranks"] == 1,
            fix=fix,
            details="\n".join(filter(None, details)) or None,
        )


def _crash_at_exit(evidence: Evidence, death: events.WorkerDied, where: str | None) -> Found:
    """Return the finding for a worker that crashed after its work was done.

    torch's spawned workers sometimes abort like this when an epoch is left early.
    """
    who = evidence.trace.who(death.worker_pid)
    errors = evidence.trace.all(events.Error)
    return Found(
        f"Worker {worker_name(who)} of rank {who.rank} {_cause(evidence, death)[0]} It had "
        "finished its work and was exiting, so no sample is the cause.",
        where,
        problem=any(error.pid == death.pid and error.during == "uncaught" for error in errors),
        fix="If the script goes on, nothing is lost. Otherwise look at what runs as a worker exits, "
        "such as atexit functions and a library's threads.",
    )


def _needs_a_cause(evidence: Evidence, death: events.WorkerDied) -> bool:
    """Return whether a death needs explaining: it has no error, and the job was not being stopped."""
    trace = evidence.trace
    errors = trace.all(events.Error)
    if death.t > trace.run.stopped_at - 1 and death.signal not in _CRASHES:
        return False
    if death.signal in _ASKS_TO_STOP:
        return not any(error.t < death.t and error.during == "uncaught" for error in errors)
    if death.signal == "SIGBUS":
        return not any(error.cause == "shared-memory" for error in errors)
    its_errors = (
        error for error in errors if error.pid == death.worker_pid and error.during != "exiting"
    )
    return death.signal is not None or not any(its_errors)


def _cause(evidence: Evidence, death: events.WorkerDied) -> tuple[str, str | None]:
    """Return what ended a worker, as the rest of a sentence, and a fix if it has a special one."""
    if death.signal == "SIGBUS":
        fix = "Keep the file whole while it is mapped: write a new one, and rename that."
        return f"was ended by SIGBUS, {_CRASHES['SIGBUS']}.", fix
    if death.signal in _CRASHES:
        return f"was ended by {death.signal}, {_CRASHES[death.signal]}.", None
    if death.signal is None:
        crashed = "crashed" if death.frames else "ended itself"
        return f"{crashed}, with exit code {death.exit_code}.", None
    if memory := _short_of_memory(evidence, death):
        fix = "Lower num_workers, prefetch_factor or batch_size, unless a finding names what grows."
        return memory, fix
    return (
        f"was killed by {death.signal}. Nothing points to a lack of memory.",
        "Find what sent the signal: a scheduler, a watchdog such as earlyoom, or the script itself.",
    )


def _short_of_memory(evidence: Evidence, death: events.WorkerDied) -> str | None:
    """Return the evidence that a worker was killed for lack of memory, or None if there is none."""
    seen = [
        sample for sample in evidence.run.memory if str(death.worker_pid) in sample["processes"]
    ][-3:]
    limit_mib, limit = evidence.run.memory_limit(death.pid // NODE)
    taken = total(seen[-1]).taken if seen else 0
    if death.worker_pid in evidence.trace.by_pid(events.KilledForMemory):
        text = "was killed by SIGKILL for lack of memory, as the kernel's own count shows."
    elif taken > NEAR * limit_mib and death.signal in ("SIGKILL", "SIGTERM"):
        text = f"was killed by {death.signal}, very likely for lack of memory."
    else:
        return None
    if not seen:
        return f"{text} It died before its first reading, under {limit}."
    readings = [figures_in(sample)[death.worker_pid] for sample in seen]
    sizes = [f"{reading.uss or reading.rss:,.0f}" for reading in readings]
    return (
        f"{text} Its last readings were {', '.join(sizes)} MiB of its own. At the last, "
        f"{death.t - seen[-1]['t']:.1f} s before, the job took {in_mib(taken)} of {limit}."
    )


def _was_doing(batch: events.Batch | None, line: str | None) -> str:
    at = f" at {line}" if line else ""
    samples = samples_text(batch)
    if batch and batch["reading"]:
        return f"It was reading {samples or 'a batch'}{at}."
    return (when(samples, f"It had last read {samples}. ") + when(line, f"It was{at}.")).strip()
