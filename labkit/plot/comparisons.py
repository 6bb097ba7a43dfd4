"""Pictures that compare runs. A marker or bar is the median; whiskers span the repeats."""

import textwrap
from collections.abc import Sequence

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, MaxNLocator, MultipleLocator, NullFormatter

from labkit.errors import InvalidValue
from labkit.experiment import SETTINGS
from labkit.lab.results import Results
from labkit.plot import style
from labkit.text import counted, nearest
from labkit.views.labels import describe, number, size


def compare(
    results: Results,
    column: str = "samples_per_s",
    ax: Axes | None = None,
    *,
    by: Sequence[str] = (),
) -> Axes:
    """Draw one bar per setting for any figure of the summary. `by` picks the settings that name a bar."""
    good = style.measured(results, column)
    keys = (
        [by] if isinstance(by, str) else list(by) or results.varying() or ["ranks", "num_workers"]
    )
    if not by and results.summary["label"].fillna("").ne("").all():
        keys = ["label", *(key for key in ("source", "host") if key in keys)]
    for key in set(keys) - set(good):
        raise InvalidValue(f"There is no setting {key!r} for `by`. {nearest(key, SETTINGS)}")
    written = size if column == "pickle_bytes" else number
    groups = [rows for _, rows in good.groupby(keys, dropna=False, sort=False)]
    ax = style.axes(ax, height=1.7 + 0.5 * max(2, len(groups)))
    colours = {}
    for position, rows in enumerate(groups):
        low, middle, high = rows[column].astype(float).quantile([0, 0.5, 1])
        method = rows["start_method_used"].iloc[0]
        colours[method] = colour = style.METHODS.get(method, (style.GREY,))[0]
        ax.barh(position, middle, 0.65, color=colour, xerr=[[middle - low], [high - middle]])
        if middle < good[column].max() / 40:  # The bar alone would be too thin to show its colour.
            ax.plot(middle, position, "s", color=colour, ms=11, clip_on=False, zorder=3)
        ax.annotate(
            written(middle),
            (high, position),
            (9, 0),
            textcoords="offset points",
            va="center",
            fontsize=12,
        )
    names = [textwrap.fill(describe(rows.iloc[0], keys), 24) for rows in groups]
    ax.set_yticks(range(len(groups)), map(style.plain, names))
    ax.xaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10]))
    if written is size and groups:  # Round numbers of KiB or MiB are powers of two.
        ax.xaxis.set_major_locator(MultipleLocator(2 ** (int(good[column].max()).bit_length() - 2)))
    ax.xaxis.set_major_formatter(FuncFormatter(lambda value, _: written(float(value))))
    ax.set_ylim(max(2, len(groups)) - 0.5, -0.5)
    ax.margins(x=0.3)
    ax.set_xlim(left=0)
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
    """Draw time per step beside samples per second, each relative to the run with the fewest ranks."""
    ax = style.axes(ax)
    medians = (
        style.measured(results, "step_s").groupby("ranks")[["step_s", "samples_per_s"]].median()
    )
    for position, (ranks, row) in enumerate(medians.iterrows()):
        width = 0.8 / len(medians)
        where = [side + (position - (len(medians) - 1) / 2) * width for side in (0, 1)]
        colour = style.OTHERS[position % len(style.OTHERS)]
        bars = ax.bar(
            where, row / medians.iloc[0], width * 0.92, color=colour, label=counted(ranks, "rank")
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
    """Draw one row per learner or machine, at the largest `num_workers` that most of them ran."""
    good = style.measured(results, metric)
    good = good[good["start_method_used"].notna() & ~good["recorded"].fillna(False)]
    good = good.assign(who=good["source"].fillna(good["host"]))
    counts = good.groupby("num_workers")["who"].nunique()
    workers = counts[counts == counts.max()].index.max()
    rows = [r for _, r in good[good["num_workers"].isin([workers])].groupby(["who", "machine"])]
    ax = style.axes(ax, height=2 + 0.42 * max(2, len(rows)))
    for method, (colour, marker) in style.METHODS.items():
        values = [
            its_rows.loc[its_rows["start_method_used"] == method, metric].median()
            for its_rows in rows
        ]
        if pd.notna(values).any():
            ax.plot(values, range(len(rows)), marker, color=colour, ms=10, alpha=0.85, label=method)
    systems = [its_rows["machine"].iloc[0].split(", ") for its_rows in rows]
    short = [", ".join([m[0], *(part for part in m if part.endswith(" cores"))]) for m in systems]
    names = [f"{its_rows['who'].iloc[0]} ({m})" for its_rows, m in zip(rows, short, strict=True)]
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
