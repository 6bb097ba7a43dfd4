"""`Results` as a short table, a process tree, errors and notes."""

from dataclasses import replace
from typing import TYPE_CHECKING

import pandas as pd

from labkit.measure.records.run import Run
from labkit.measure.tables.rows import Memory, Process
from labkit.measure.tables.tables import Tables
from labkit.measure.tables.trace import Trace
from labkit.views.blocks import Block, block, small_print, table
from labkit.views.labels import number

if TYPE_CHECKING:
    from labkit.lab.results import Results

FIGURES = (
    "iter_s",
    "first_batch_s",
    "worker_uss_mib",
    "total_pss_mib",
    "samples_per_s",
    "wait_share",
)
MAX_ROWS = 24


def _short_table(results: "Results") -> pd.DataFrame:
    """Return the settings that vary and the main figures, as text."""
    summary = results.summary
    varying = [name for name in results.varying() if name != "start_method"]
    settings = dict.fromkeys([*varying, "ranks", "num_workers", "start_method_used", "status"])
    figures = [*map(results.nearest_figure, FIGURES)]
    if summary["cuda_processes"].gt(0).any():
        figures = ["device_used", "cuda_processes", "gpu_mib", *figures]
    shown = summary[[*settings, *figures]].astype(object)
    shown["start_method_used"] = shown["start_method_used"].where(
        summary["num_workers"].fillna(0) > 0
    )
    shown = shown.map(number)
    total = results.nearest_figure("total_pss_mib")
    shown.loc[(summary["launcher"] == "warm") & summary[total].notna(), total] += " (warm)"
    return shown


def tree(run: "Results") -> str:
    """Return one run's processes at the end of its last epoch, as text."""
    processes = run.rows(Process)
    measured = [process for process in processes if process.sizes.rss_mib is not None]
    return _tree([process for process in processes if process.in_total] or measured)


def live_tree(run: Run) -> str:
    """Return the processes in the latest sample of a run that is still going, as text."""
    tables = Tables(Trace(Run(run.meta, run.events[:], run.memory[-1:])))
    sizes = {row.pid: row.sizes for row in tables.all(Memory)}
    return _tree(
        [replace(row, sizes=sizes[row.pid]) for row in tables.all(Process) if row.pid in sizes]
    )


def _tree(processes: list[Process]) -> str:
    """Return processes as an indented tree, with the memory of each."""
    known = {(process.host, process.pid) for process in processes}
    lines = [f"{'process (MiB)':<22}{'PID':>8}{'RSS':>7}{'PSS':>7}{'USS':>7}"]

    def add(process: Process, lead: str, below: str) -> None:
        name: str = process.role
        if process.role in ("rank", "worker"):
            name += f" {getattr(process, process.role)}"
        sizes = (process.sizes.rss_mib, process.sizes.pss_mib, process.sizes.uss_mib)
        figures = "".join(f"{'–' if size is None else f'{size:,.0f}':>7}" for size in sizes)
        lines.append(f"{lead + name:<22}{process.pid:>8}{figures}")
        children = [p for p in processes if (p.host, p.parent_pid) == (process.host, process.pid)]
        children.sort(key=lambda p: (p.role == "helper", p.rank or 0, p.worker or 0))
        for child in children:
            last = child is children[-1]
            add(child, below + ("└─ " if last else "├─ "), below + ("   " if last else "│  "))

    for process in processes:
        if (process.host, process.parent_pid) not in known:
            add(process, "", "")
    if len(lines) > 2 * MAX_ROWS:
        lines[2 * MAX_ROWS :] = [f"... and {len(lines) - 2 * MAX_ROWS} more in .processes"]
    return "\n".join(lines) if processes else ""


def errors(results: "Results") -> list[Block]:
    """Return the first few distinct errors."""
    texts = list(dict.fromkeys(results.summary["error"].dropna()))
    return [block("error", text) for text in texts[:3]]


def gaps(results: "Results") -> list[str]:
    """Return a sentence for each figure of the short table that is missing, with the reason."""
    columns = [*_short_table(results), "total_pss_mib"]
    reasons = {column: results.why_missing(column) for column in columns}
    return [f"{column} is missing (–): {reason}." for column, reason in reasons.items() if reason]


def table_of(results: "Results") -> Block:
    return table(_short_table(results), index=False, max_rows=MAX_ROWS)


def remarks(results: "Results") -> list[Block]:
    """Return the errors, the gaps and the notes."""
    return [*errors(results), small_print(gaps(results) + results.notes, "note")]


def blocks(results: "Results") -> list[Block]:
    """Return the whole overview. A single run also gets its process tree."""
    if not len(results):
        return [block("notice", "No runs yet.", "plain")]
    processes = tree(results) if len(results) == 1 else ""
    return [table_of(results), block("tree", processes), *remarks(results)]
