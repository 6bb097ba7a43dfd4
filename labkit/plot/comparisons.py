"""Pictures that compare runs. A marker or bar is the median; whiskers span the repeats."""

import itertools
import textwrap
from collections.abc import Sequence
from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, MaxNLocator, NullFormatter

from labkit.analysis.labels import describe, number
from labkit.analysis.results import Results
from labkit.analysis.tables.columns import MEASURES
from labkit.errors import (
    InvalidValue,
)
from labkit.plot import style
from labkit.text import counted, nearest


def memory_per_worker(results: Results, ax: Axes | None = None, *, metric: str = "uss") -> Axes:
    """The median worker's memory at the end of the last epoch, against `num_workers`.

    `metric` is "uss", "pss", "rss" or "private_anon".
    """
    kinds = ("uss", "pss", "rss", "private_anon")
    if metric not in kinds:
        raise InvalidValue(f"metric={metric!r} is not valid. {nearest(metric, kinds)}")
    return _against_workers(results, ax, f"worker_{metric}_mib", "Memory per worker")


def startup_time(
    results: Results, ax: Axes | None = None, *, metric: str = "first_batch_s"
) -> Axes:
    """The slowest rank's wait from `iter(loader)`, against `num_workers`.

    `metric="iter_s"` shows the call alone, which can return before the workers are ready.
    """
    return _against_workers(
        results,
        ax,
        metric,
        "Start-up: "
        + ("iter(loader) alone" if metric == "iter_s" else "the wait for the first batch"),
    )


def speed(results: Results, ax: Axes | None = None) -> Axes:
    """Samples per second against `num_workers`."""
    ax = _against_workers(results, ax, "samples_per_s", "Speed")
    if ax.containers:
        ax.set_ylim(0, 1.15 * ax.get_ylim()[1])  # Room for the legend.
    return ax


def gpu_per_workers(results: Results, ax: Axes | None = None) -> Axes:
    """GPU memory against `num_workers`, or the number of contexts where memory is unknown."""
    if results.summary["gpu_mib"].notna().any():
        return _against_workers(results, ax, "gpu_mib", "GPU memory")
    ax = _against_workers(results, ax, "cuda_processes", "Processes on the GPUs")
    ax.yaxis.set_major_locator(MaxNLocator(integer=True))
    return ax


def compare(
    results: Results,
    column: str = "samples_per_s",
    ax: Axes | None = None,
    *,
    by: Sequence[str] = (),
) -> Axes:
    """One bar per setting for any figure of the summary. `by` picks the settings that name a bar."""
    good = _measured(results, column)
    keys = (
        [by] if isinstance(by, str) else list(by) or results.varying() or ["ranks", "num_workers"]
    )
    if not by and results.summary["label"].fillna("").ne("").all():
        keys = ["label", *(key for key in ("source", "host") if key in keys)]
    groups = [rows for _, rows in good.groupby(keys, dropna=False, sort=False)]
    ax = style.axes(ax, height=1.7 + 0.5 * max(2, len(groups)))
    colours = {}
    for spot, rows in enumerate(groups):
        low, middle, high = rows[column].astype(float).quantile([0, 0.5, 1])
        method = rows["start_method_used"].iloc[0]
        colours[method] = colour = style.METHODS.get(method, (style.GREY,))[0]
        ax.barh(spot, middle, 0.65, color=colour, xerr=[[middle - low], [high - middle]])
        ax.annotate(
            number(middle),
            (high, spot),
            (5, 0),
            textcoords="offset points",
            va="center",
            fontsize=12,
        )
    names = [textwrap.fill(describe(rows.iloc[0], keys), 24) for rows in groups]
    ax.set_yticks(range(len(groups)), map(style.plain, names))
    ax.xaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10]))
    ax.xaxis.set_major_formatter(FuncFormatter(lambda value, _: number(float(value))))
    ax.set_ylim(max(2, len(groups)) - 0.5, -0.5)
    ax.margins(x=0.3)
    if len(colours) > 1:
        names = [name if name in style.METHODS else "(no workers)" for name in colours]
        handles = [Line2D([], [], color=colour, lw=8) for colour in colours.values()]
        style.legend_beside(ax, handles=handles, labels=names, title="Workers started by")
    if not groups:
        style.nothing(ax, results.why_missing(column) or "no run finished")
    only = next(iter(colours)) if len(colours) == 1 else None
    title = f"Workers started by {only}" if only in style.METHODS else ""
    return style.finish(ax, results, title, style.NAMES.get(column, column), shows=column)


def throughput(results: Results, ax: Axes | None = None) -> Axes:
    """Time per step beside samples per second, each relative to the run with the fewest ranks."""
    ax = style.axes(ax)
    medians = _measured(results, "step_s").groupby("ranks")[["step_s", "samples_per_s"]].median()
    for spot, (ranks, row) in enumerate(medians.iterrows()):
        width = 0.8 / len(medians)
        where = [side + (spot - (len(medians) - 1) / 2) * width for side in (0, 1)]
        colour = style.OTHERS[spot % len(style.OTHERS)]
        bars = ax.bar(
            where,
            row / medians.iloc[0],
            width * 0.92,
            color=colour,
            label=f"{counted(ranks, 'rank')}",
        )
        texts = [f"{number(row['step_s'] * 1000)} ms", f"{number(row['samples_per_s'])} /s"]
        ax.bar_label(bars, texts, fontsize=12, padding=3)
    ax.set_xticks(
        [0, 1], ["Time per step\n(lower is better)", "Samples per second\n(higher is better)"]
    )
    ax.margins(y=0.12)
    if medians.empty:
        style.nothing(ax, results.why_missing("step_s") or "no run finished")
    else:
        style.legend_beside(ax)
    return style.finish(
        ax,
        results,
        "Step time and throughput",
        "",
        "Relative to the fewest ranks (times)",
        shows="step_s",
    )


def room(results: Results, ax: Axes | None = None, *, metric: str = "first_batch_s") -> Axes:
    """One row per learner or machine, at the largest `num_workers` that most of them ran."""
    good = _measured(results, metric)
    good = good[good["start_method_used"].notna() & ~good["recorded"].fillna(False)]
    good = good.assign(who=good["source"].fillna(good["host"]))
    counts = good.groupby("num_workers")["who"].nunique()
    workers = counts[counts == counts.max()].index.max()
    rows = [r for _, r in good[good["num_workers"].isin([workers])].groupby(["who", "machine"])]
    ax = style.axes(ax, height=2 + 0.42 * max(2, len(rows)))
    for method, (colour, marker) in style.METHODS.items():
        values = [own.loc[own["start_method_used"] == method, metric].median() for own in rows]
        if pd.notna(values).any():
            ax.plot(values, range(len(rows)), marker, color=colour, ms=10, alpha=0.85, label=method)
    systems = [own["machine"].iloc[0].split(", ") for own in rows]
    short = [", ".join([m[0], *(part for part in m if part.endswith(" cores"))]) for m in systems]
    names = [f"{own['who'].iloc[0]} ({m})" for own, m in zip(rows, short, strict=True)]
    ax.set_yticks(range(len(rows)), map(style.plain, names))
    if not rows:
        style.nothing(ax, "no run with workers was measured on a learner's machine")
        return style.finish(ax, results, "The room", "")
    ax.set(xscale="log", ylim=(len(rows) - 0.5, -0.5))
    ax.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    ax.xaxis.set_minor_formatter(NullFormatter())
    ax.grid(axis="both", alpha=0.3)
    style.legend_beside(ax)
    name = f"{style.NAMES.get(metric, metric)}, log scale"
    return style.finish(
        ax, results, f"The room, with {counted(workers, 'worker')}", name, shows=metric
    )


def _measured(results: Results, column: str) -> pd.DataFrame:
    if column not in MEASURES:
        raise InvalidValue(f"There is no figure {column!r}. {nearest(column, MEASURES)}")
    summary = results.summary
    # A watched script is often stopped on purpose, and its figures hold up to there.
    stopped = summary["command"].notna() & summary["status"].isin(["timeout", "cancelled"])
    return summary[((summary["status"] == "ok") | stopped) & summary[column].notna()]


def _against_workers(results: Results, ax: Axes | None, column: str, title: str) -> Axes:
    good = _measured(results, column)
    ax = style.axes(ax)
    used = results.summary["start_method_used"].dropna().unique()
    method = good["start_method_used"].fillna(good["start_method"])
    if len(used) == 1:  # A script without workers does not show which method it would use.
        method = method.mask(method.isna() & good["command"].notna(), used[0])
    method = method.fillna(good["default_start_method"])
    others = [key for key in results.varying() if key not in ("num_workers", "start_method")]
    summary = results.summary
    if "source" in others and summary["command"].notna().all():
        counts = summary.groupby("source")["num_workers"].agg(["nunique", "first"])
        if (counts["nunique"] == 1).all() and counts["first"].is_unique:
            others.remove("source")  # A folder for each number of workers.
    lines = list(good.assign(method=method).groupby(["method", *others], dropna=False, sort=False))
    dashes: dict[Any, Any] = {
        name: itertools.cycle(("-", "--", ":", "-.")) for name in style.METHODS
    }
    for spot, ((name, *_), rows) in enumerate(lines):
        spread = (
            rows.astype({column: float})
            .groupby("num_workers")[column]
            .agg(["min", "median", "max"])
        )
        low, middle, high = spread.to_numpy().T
        colour, marker = style.METHODS[str(name)]
        dash = next(dashes[name])
        ax.errorbar(
            spread.index.astype(float) + 0.04 * (spot - (len(lines) - 1) / 2),  # Apart, if equal.
            middle,
            yerr=[middle - low, high - middle],
            color=colour,
            marker=marker,
            markerfacecolor=colour if dash == "-" else "white",
            linestyle=dash,
            lw=2.5,
            ms=9,
            capsize=4 if len(rows) > len(spread) else 0,
            clip_on=False,
            label=style.plain(", ".join(filter(None, [str(name), describe(rows.iloc[0], others)]))),
        )
    if lines:
        ticks = sorted(results.summary["num_workers"].dropna().unique())
        ax.set(xticks=ticks, xlim=(ticks[0] - 0.4, ticks[-1] + 0.4), ylim=(0, ax.get_ylim()[1]))
        if not column.endswith("_s"):
            ax.set_ylim(0, max(1, 1.4 * good[column].max()))
        ax.grid(axis="y", alpha=0.3)
        ax.legend(
            fontsize=12 if len(others) < 2 else 9,
            frameon=False,
            handlelength=3,
            loc="upper left",
            ncols=1 if others or column.endswith("_s") else 3,
        )
    else:
        style.nothing(ax, results.why_missing(column) or "no run finished")
    name = style.NAMES.get(column, column)
    return style.finish(ax, results, title, "Workers per rank (num_workers)", name, shows=column)
