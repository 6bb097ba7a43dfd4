"""Pictures of where one run's host memory goes."""

from typing import Any

from matplotlib.axes import Axes

from labkit.lab.results import Results
from labkit.measure.tables.memory import peaks
from labkit.plot import style
from labkit.text import check_choice, in_mib

_METRICS = {
    "uss": "USS",
    "pss": "PSS",
    "rss": "RSS",
    "private_anon": "Private anonymous",
    "gpu": "GPU",
}
_KINDS = (
    "heap",
    "torch libraries",
    "CUDA libraries",
    "other libraries",
    "mapped files",
    "shared memory",
)


def memory_over_time(results: Results, ax: Axes | None = None, *, metric: str = "uss") -> Axes:
    """Draw one line per process. `metric` is "uss", "pss", "rss", "private_anon" or "gpu"."""
    check_choice("metric", metric, _METRICS)
    run = style.one_run(results)
    ax = style.axes(ax)
    column = f"{metric}_mib"
    memory = run.memory[run.memory[column].notna() & (run.memory["role"] != "helper")]
    for role, rows in memory.groupby("role"):
        for position, (_, its_rows) in enumerate(rows.groupby(["host", "pid"])):
            dash = "-" if role == "worker" else "--"
            colour = style.ROLES.get(str(role), style.GREY)
            label = None if position else role
            ax.plot(
                its_rows["time_s"],
                its_rows[column],
                dash,
                marker=".",
                lw=2,
                color=colour,
                label=label,
            )
    ends = memory[memory["epoch_end"].notna()]["time_s"].unique()[:20]
    for position, end in enumerate(ends):
        ax.axvline(
            end, color="black", lw=0.8, ls=":", label=None if position else "end of an epoch"
        )
    if memory.empty:
        style.nothing(ax, f"{_METRICS[metric]} memory was not measured in this run")
    else:
        ax.set_ylim(bottom=0)
        style.legend_beside(ax)
    name = f"{_METRICS[metric]} memory (MiB)"
    return style.finish(
        ax, run, "Memory of each process", "Time since the launch (s)", name, shows="rank"
    )


def job_memory(results: Results, ax: Axes | None = None) -> Axes:
    """Draw the sum of RSS, which `top` suggests, beside PSS. Where batches add much, also the peak."""
    run = style.one_run(results)
    ax = style.axes(ax)
    if run.nearest_figure("total_pss_mib") != "total_pss_mib":
        return _without_pss(run, ax)
    present = run.processes.loc[run.processes["in_total"], ["host", "pid"]]
    parts = run.components.merge(present)
    when = ""
    if parts["pid"].nunique() < len(present) and len(run.components):  # An earlier reading has all.
        times = run.components.groupby("host")["time_s"].transform("max")
        parts = run.components[run.components["time_s"] == times]
        when = f", at {times.max():,.0f} s"
        present = parts[["host", "pid"]].drop_duplicates()
    sums = parts.groupby("kind")[["rss_mib", "pss_mib"]].sum()
    nodes = [node for tables in run._runs for node in peaks(tables.trace)]
    peak = sum(node.taken for node in nodes)
    queued = sum(node.unmapped for node in nodes)
    with_peak = not sums.empty and queued > 0.05 * peak
    names = ["Sum of RSS\n(what top suggests)", "Sum of PSS\n(what it costs)"]
    names = ["Sum of RSS", "Sum of PSS"] if with_peak else names
    below = sums.iloc[:0].sum()
    for kind, colour in zip(_KINDS, style.OTHERS, strict=False):
        if kind in sums.index:
            bars = ax.bar(names, sums.loc[kind], 0.6, bottom=below, color=colour)
            bars.set_label(kind if sums.loc[kind].max() >= 5 else "_too thin to see")
            below = below + sums.loc[kind]
    if sums.empty:
        style.nothing(ax, run.why_missing("total_pss_mib") or "components were not recorded")
    else:
        ax.bar_label(bars, [in_mib(total) for total in below], fontsize=13, padding=3)
        if with_peak:
            name = "At the peak\n(what it costs)"
            rest = peak - queued
            ax.bar(name, rest, 0.6, color="white", edgecolor="black", label="PSS at the peak")
            hatched: dict[str, Any] = {"color": "white", "edgecolor": "black", "hatch": "//"}
            bars = ax.bar(
                name, queued, 0.6, bottom=rest, label="queued batches,\nin no process", **hatched
            )
            ax.bar_label(bars, [in_mib(peak)], fontsize=13, padding=3)
        ax.set_ylim(0, 1.12 * max(below.max(), peak if with_peak else 0))
        style.legend_beside(ax, reverse=True)
    title = f"One job of {len(present)} {'process' if len(present) == 1 else 'processes'}{when}"
    return style.finish(ax, run, title, "", "Memory (MiB)", shows="pss")


def _without_pss(run: Results, ax: Axes) -> Axes:
    sums = [run.value("total_rss_mib"), run.value("total_uss_mib")]
    names = ["Sum of RSS\n(the most it can cost)", "Sum of USS\n(the least it can cost)"]
    bars = ax.bar(names, sums, 0.6, color=style.OTHERS[1])
    ax.bar_label(bars, [in_mib(total) for total in sums], fontsize=13, padding=3)
    ax.margins(y=0.12)
    return style.finish(ax, run, "One job, on a system without PSS", "", "Memory (MiB)")


def stages(
    results: Results, ax: Axes | None = None, *, rank: int = 0, worker: int | None = None
) -> Axes:
    """Draw what each stage adds to the RSS of a rank, or of one of its spawned workers."""
    run = style.one_run(results)
    ax = style.axes(ax, height=3.8)
    rows = run.stages[run.stages["rank"].isin([rank])]
    rows = rows[rows["role"] == "rank"] if worker is None else rows[rows["worker"].isin([worker])]
    rows = rows[rows["pid"].isin(rows["pid"][:1])]
    added = rows["added_mib"].fillna(rows["rss_mib"])
    names = rows["stage"].where(rows["added_mib"].notna(), "inherited, and " + rows["stage"])
    bars = ax.barh(
        names, added, left=rows["rss_mib"] - added, color=style.OTHERS[1], edgecolor="black", lw=0.5
    )
    ax.bar_label(bars, [f"{size:+,.0f}" for size in added], fontsize=12, padding=4)
    ax.invert_yaxis()
    if rows.empty:
        style.nothing(ax, "no stages were recorded for that process")
    else:
        ax.set_xlim(0, 1.15 * rows["rss_mib"].max())
    who = f"rank {rank}" if worker is None else f"worker {worker} of rank {rank}"
    return style.finish(ax, run, f"What each stage adds to {who}", "RSS (MiB)", shows="rss")
