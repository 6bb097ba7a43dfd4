"""`Results` as a short table, a process tree, errors and notes."""

from dataclasses import replace

import pandas as pd

from labkit.analysis.labels import number
from labkit.analysis.results import Results
from labkit.analysis.tables.rows import Memory, Process
from labkit.records.run import Run
from labkit.views import html

FIGURES = (
    "iter_s",
    "first_batch_s",
    "worker_uss_mib",
    "total_pss_mib",
    "samples_per_s",
    "wait_share",
)
MOST_ROWS = 24


def overview(results: Results) -> pd.DataFrame:
    summary = results.summary
    varying = [name for name in results.varying() if name != "start_method"]
    settings = dict.fromkeys([*varying, "ranks", "num_workers", "start_method_used", "status"])
    figures = [*map(results.nearest_figure, FIGURES)]
    if summary["cuda_processes"].gt(0).any():
        figures = ["device_used", "cuda_processes", "gpu_mib", *figures]
    table = summary[[*settings, *figures]].astype(object)
    table["start_method_used"] = table["start_method_used"].where(
        summary["num_workers"].fillna(0) > 0
    )
    table = table.map(number)
    total = results.nearest_figure("total_pss_mib")
    table.loc[(summary["launcher"] == "warm") & summary[total].notna(), total] += " (warm)"
    return table


def tree(run: Results, *, live: bool = False) -> str:
    """One run's processes at the end of its last epoch, or at this moment if `live`."""
    processes = run.rows(Process)
    if live:
        memory = run.rows(Memory)
        now = {row.pid: row.sizes for row in memory if row.time_s == memory[-1].time_s}
        processes = [replace(p, sizes=now[p.pid]) for p in processes if p.pid in now]
    else:
        measured = [process for process in processes if process.sizes.rss_mib is not None]
        processes = [process for process in processes if process.in_total] or measured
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
    if len(lines) > 2 * MOST_ROWS:
        lines[2 * MOST_ROWS :] = [f"... and {len(lines) - 2 * MOST_ROWS} more in .processes"]
    return "\n".join(lines) if processes else ""


def live_tree(run: Run) -> str:
    return tree(Results([Run(run.meta, run.events[:], run.memory[-1:])]), live=True)


def errors(results: Results) -> list[str]:
    return list(dict.fromkeys(results.summary["error"].dropna()))[:3]


def gaps(results: Results) -> list[str]:
    columns = [*overview(results), "total_pss_mib"]
    reasons = {column: results.why_missing(column) for column in columns}
    return [f"{column} is missing (–): {reason}." for column, reason in reasons.items() if reason]


def as_text(results: Results) -> str:
    if not len(results):
        return "No runs yet."
    parts = [overview(results).to_string(index=False, max_rows=MOST_ROWS)]
    parts += [tree(results)] if len(results) == 1 else []
    return "\n\n".join(
        filter(None, [*parts, *errors(results), "\n".join(gaps(results) + results.notes)])
    )


def as_html(results: Results, *, with_tree: bool = True, explained: Results | None = None) -> str:
    """Errors, gaps and notes are those of `explained`, which is all the runs by default."""
    if not len(results):
        return "No runs yet."
    explained = results if explained is None else explained
    head, end, body = (
        overview(results).to_html(index=False, border=0, max_rows=MOST_ROWS).partition("</thead>")
    )
    return html.render(
        "overview",
        table=head.replace("_", "_<wbr>") + end + body,  # In a narrow window, a name may wrap.
        tree=tree(results) if len(results) == 1 and with_tree else "",
        errors=errors(explained),
        notes=gaps(explained) + explained.notes if len(explained) else [],
    )
