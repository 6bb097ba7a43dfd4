"""The table of exceptions, and the text that says why a run failed."""

from collections.abc import Iterator
from typing import Any

from labkit.measure.tables import rows
from labkit.measure.tables.columns import COLUMNS
from labkit.measure.tables.trace import Trace
from labkit.probe import events
from labkit.text import in_mib

WORKER_GONE = "A worker ended without an error of its own: it was killed, or it crashed."


def errors(trace: Trace) -> Iterator[rows.Error]:
    """Yield the exceptions, the likeliest cause first: a rank that lost its peer is only a witness."""
    for event in sorted(
        trace.all(events.Error), key=lambda error: (error.cause == "peer", error.t)
    ):
        limit, fix = _exhausted(event, trace.meta["machine"]["system"])
        # Most columns are the event's fields of the same names.
        columns: dict[str, Any] = {name: getattr(event, name, None) for name in COLUMNS["errors"]}
        columns.update(trace.with_worker(event.pid), limit=limit, fix=fix)
        yield rows.Error(**columns)


def _exhausted(error: events.Error, system: str) -> tuple[str, str] | tuple[None, None]:
    """Return the limit that an error ran into, and what to do about it."""
    if error.cause == "open-files":
        files = error.open_file_limit
        return f"the limit of {files or 'this system on'} open files", (
            "Each tensor that passes between processes holds a file open. Keep one large "
            "tensor in a dataset, not many small ones, and keep batch.clone(), not the batch. "
            f"Or raise the limit with `ulimit -n {max(4096, 4 * (files or 0))}`."
        )
    if error.cause == "shared-memory" and system == "Windows":
        return "shared memory, which Windows takes from its page file", (
            "Lower batch_size, num_workers or prefetch_factor, or enlarge the page file."
        )
    if error.cause == "shared-memory":
        size = error.shared_memory_mib
        return f"the {in_mib(size)} of shared memory in /dev/shm" if size else "shared memory", (
            "Lower batch_size, num_workers or prefetch_factor, or enlarge /dev/shm "
            "(in Docker: --shm-size=2g)."
        )
    if error.cause == "disk":
        return "the space on a disk", "Free some space, or set TMPDIR to another disk."
    return None, None


def failure(trace: Trace) -> str | None:
    """Return the text that says why a run did not succeed, or None if it did."""
    meta = trace.meta
    if meta["status"] in ("ok", "running"):
        return None
    parts = [meta.get("error")]
    first = next(errors(trace), None) if meta["status"] == "failed" else None
    if first:
        parts.append(first.text.rstrip())
        parts.append(first.limit and f"The run exhausted {first.limit}. {first.fix}")
        parts.append(WORKER_GONE if first.cause == "worker-gone" else None)
    elif not meta.get("error"):
        code = meta.get("exit_code") or 0
        ending = f"was killed by signal {-code}" if code < 0 else f"exited with code {code}"
        parts += [trace.run.output[-4000:].strip(), f"The command {ending}."]
    return "\n".join(filter(None, parts))
