"""Lines of one figure against `num_workers`, or against another setting that is a number.

A marker is the median; whiskers span the repeats.
"""

import itertools

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import to_hex, to_rgb
from matplotlib.ticker import MaxNLocator

from labkit.analysis.labels import describe, number
from labkit.analysis.results import Results
from labkit.errors import InvalidValue
from labkit.experiment import SETTINGS
from labkit.plot import style
from labkit.text import nearest

NUMBERS = [
    n for n, setting in SETTINGS.items() if setting.type in (int, float) and n != "timeout_s"
]
# A start method's further lines: the dashes, the marker, and how far its colour goes to white or black.
_VARIANTS = (
    ("--", "D", -0.45),
    (":", "v", 0.4),
    ("-.", "P", -0.8),
    ("-", "X", 0.6),
    ("--", "*", 0),
)


def memory_per_worker(
    results: Results, ax: Axes | None = None, *, metric: str = "uss", x: str = "num_workers"
) -> Axes:
    """The median worker's memory at the end of the last epoch, against `num_workers`.

    `metric` is "uss", "pss", "rss" or "private_anon".
    """
    kinds = ("uss", "pss", "rss", "private_anon")
    if metric not in kinds:
        raise InvalidValue(f"metric={metric!r} is not valid. {nearest(metric, kinds)}")
    return _against(results, ax, x, f"worker_{metric}_mib", "Memory per worker")


def startup_time(
    results: Results,
    ax: Axes | None = None,
    *,
    metric: str = "first_batch_s",
    x: str = "num_workers",
) -> Axes:
    """The slowest rank's wait from `iter(loader)`, against `num_workers`.

    `metric="iter_s"` shows the call alone, which can return before the workers are ready.
    """
    return _against(
        results,
        ax,
        x,
        metric,
        "Start-up: "
        + ("iter(loader) alone" if metric == "iter_s" else "the wait for the first batch"),
    )


def speed(results: Results, ax: Axes | None = None, *, x: str = "num_workers") -> Axes:
    """Samples per second against `num_workers`."""
    ax = _against(results, ax, x, "samples_per_s", "Speed")
    if ax.containers:
        ax.set_ylim(0, 1.15 * ax.get_ylim()[1])  # Room for the legend.
    return ax


def gpu_per_workers(results: Results, ax: Axes | None = None, *, x: str = "num_workers") -> Axes:
    """GPU memory against `num_workers`, or the number of contexts where memory is unknown."""
    if results.summary["gpu_mib"].notna().any():
        return _against(results, ax, x, "gpu_mib", "GPU memory")
    ax = _against(results, ax, x, "cuda_processes", "Processes on the GPUs")
    ax.yaxis.set_major_locator(MaxNLocator(integer=True))
    return ax


def _against(results: Results, ax: Axes | None, x: str, column: str, title: str) -> Axes:
    if x not in NUMBERS:
        raise InvalidValue(f"x={x!r} is not valid. {nearest(x, NUMBERS)}")
    good = style.measured(results, column)
    good, ax = good[good[x].notna()], style.axes(ax)
    others = _series_keys(results, x)
    named = good.assign(method=_methods(results, good))
    lines = list(named.groupby(["method", *others], dropna=False, sort=False))
    ticks = sorted(results.summary[x].dropna().unique())
    unit = 1 if x == "num_workers" or len(ticks) < 2 else (ticks[-1] - ticks[0]) / 8
    looks = {
        name: itertools.cycle([("-", marker, 0), *_VARIANTS])
        for name, (_, marker) in style.METHODS.items()
    }
    for spot, ((name, *_), rows) in enumerate(lines):
        spread = rows.astype({column: float}).groupby(x)[column].agg(["min", "median", "max"])
        low, middle, high = spread.to_numpy().T
        dash, marker, shade = next(looks[name])
        colour = np.array(to_rgb(style.METHODS[str(name)][0]))
        apart = 0.04 * unit * (spot - (len(lines) - 1) / 2)  # In case they are equal.
        ax.errorbar(
            spread.index.astype(float) + apart,
            middle,
            yerr=[middle - low, high - middle],
            color=to_hex(tuple(colour + abs(shade) * ((shade > 0) - colour))).upper(),
            marker=marker,
            linestyle=dash,
            lw=2.5,
            ms=9,
            capsize=4 if len(rows) > len(spread) else 0,
            clip_on=False,
            label=style.plain(", ".join(filter(None, [str(name), describe(rows.iloc[0], others)]))),
        )
    if not lines:
        style.nothing(ax, results.why_missing(column) or "no run finished")
    else:
        edges = ticks[0] - 0.4 * unit, ticks[-1] + 0.4 * unit
        top = ax.get_ylim()[1] if column.endswith("_s") else max(1, 1.4 * good[column].max())
        ax.set(xlim=edges, ylim=(0, top))
        if x == "num_workers" or (np.diff(ticks) >= unit).all():
            ax.set_xticks(ticks, [number(float(tick)) for tick in ticks])
        ax.grid(axis="y", alpha=0.3)
        if others:  # Long names would cover the lines.
            for handle in ax.containers:
                handle.set_label(str(handle.get_label()).replace(", ", ",\n"))
            style.legend_beside(ax, handlelength=3)
        else:
            columns = 1 if column.endswith("_s") else 3
            ax.legend(fontsize=12, frameon=False, handlelength=3, loc="upper left", ncols=columns)
    across = "Workers per rank (num_workers)" if x == "num_workers" else x
    return style.finish(ax, results, title, across, style.NAMES.get(column, column), shows=column)


def _methods(results: Results, rows: pd.DataFrame) -> pd.Series:
    used = results.summary["start_method_used"].dropna().unique()
    method = rows["start_method_used"].fillna(rows["start_method"])
    if len(used) == 1:  # A script without workers does not show which method it would use.
        method = method.mask(method.isna() & rows["command"].notna(), used[0])
    return method.fillna(rows["default_start_method"])


def _series_keys(results: Results, x: str) -> list[str]:
    """The settings, beside the start method, that set one line apart from another."""
    others = [key for key in results.varying() if key not in (x, "start_method")]
    summary = results.summary
    if "source" in others and summary["command"].notna().all():
        counts = summary.groupby("source")["num_workers"].agg(["nunique", "first"])
        if (counts["nunique"] == 1).all() and counts["first"].is_unique:
            others.remove("source")  # A folder for each number of workers.
    return others
