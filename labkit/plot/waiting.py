"""Pictures of waiting for data: step by step in one run, and over the trials of a tuning."""

from typing import Any

from matplotlib.axes import Axes
from matplotlib.patches import Patch

from labkit.analysis.results import Results
from labkit.analysis.tuning.outcome import Outcome
from labkit.analysis.tuning.trial import Settings
from labkit.plot import style

_WORKING, _WAITING, _READING = style.OTHERS[3], style.OTHERS[0], style.OTHERS[1]
_MOST_WORKERS = 16


def steps(results: Results, ax: Axes | None = None, *, rank: int = 0, count: int = 24) -> Axes:
    """A rank's first `count` steps as waiting and working, above what each worker was doing."""
    run = style.one_run(results)
    spans = run.spans[run.spans["rank"].isin([rank])]
    judged = run.judged() if len(run) else None
    spans = spans[
        spans["loader"].isin(
            [e.loader for e in judged.evidence.trace.main_epochs] if judged else []
        )
    ]
    waits = spans[spans["kind"] == "waiting"].sort_values("time_s")[: count + 1]
    start, end = waits["time_s"].min(), waits["time_s"].max()
    reads = spans[(spans["kind"] == "reading") & (spans["time_s"] + spans["seconds"] > start)]
    readers = list(reads[reads["time_s"] < end].groupby("worker", dropna=False))[:_MOST_WORKERS]
    ax = style.axes(ax, height=2.4 + 0.34 * max(1, len(readers)))
    if len(waits) < 2:
        style.nothing(ax, "no steps were timed in this run")
        return style.finish(ax, run, "Waiting and working", "")

    def strip(row: float, left: Any, seconds: Any, colour: str) -> None:
        bars = list(zip(left - start, seconds, strict=True))
        ax.broken_barh(bars, (row - 0.36, 0.72), facecolors=colour, edgecolors="white", lw=0.6)

    given = (waits["time_s"] + waits["seconds"]).to_numpy()[:-1]
    strip(-0.3, waits["time_s"][:-1], waits["seconds"][:-1], _WAITING)
    strip(-0.3, given, waits["time_s"].to_numpy()[1:] - given, _WORKING)
    names = [f"rank {rank}, training"]
    for row, (_, own) in enumerate(readers, 1):
        strip(row, own["time_s"], own["seconds"], _READING)
        first = own.iloc[0]
        names.append(
            f"worker {first['worker']}" if first["role"] == "worker" else f"rank {rank}, reading"
        )
    ax.set_yticks([-0.3, *range(1, len(names))], names)
    ax.set(xlim=(0, end - start), ylim=(len(names) - 0.4, -0.9))
    kinds = {"a step": _WORKING, "waiting for data": _WAITING, "reading a batch": _READING}
    style.legend_beside(ax, handles=[Patch(color=c, label=name) for name, c in kinds.items()])
    title = f"The first {len(waits) - 1} steps"
    return style.finish(ax, run, title, "Time since the first batch was asked for (s)", shows="_s")


def tuning(tuning: Outcome, ax: Axes | None = None) -> Axes:
    """Speed above memory, against workers, with the ceiling, the limit and the choice."""
    search, ax = tuning.search, style.axes(ax, height=5.4)
    ax.set_axis_off()
    speed = style.axes(ax.inset_axes((0, 0.44, 1, 0.56)))
    memory = style.axes(ax.inset_axes((0, 0, 1, 0.36), sharex=speed))
    tried = sorted({trial.settings for trial in search.trials})
    rates = {one: tuning.rate(one) for one in tried if search.speeds(one)}
    sizes = {one: mib for one in tried if (mib := search.memory_mib(one))}
    failed = {trial.settings for trial in search.trials if trial.failure}
    for panel, values in ((speed, rates), (memory, sizes)):
        for spot, kind in enumerate(sorted({one[1:] for one in tried})):
            own = {one: value for one, value in values.items() if one[1:] == kind}
            name = str(Settings(0, *kind)).partition(", ")[2].replace(", ", ",\n")
            look: dict[str, Any] = {
                "color": style.OTHERS[(3, 0, 1, 2, 5)[spot % 5]],
                "marker": "osD^vP"[spot % 6],
            }
            label = name or ("default settings" if len({one[1:] for one in tried}) > 1 else "tried")
            panel.plot([one[0] for one in own], list(own.values()), ":", ms=8, label=label, **look)
        marks = [("today", [search.today], "s"), ("chosen", [search.choice()], "o")]
        for name, group, marker in [*marks, ("failed", list(failed), "x")]:
            if points := [(one[0], values[one]) for one in group if one in values]:
                look = {"marker": marker, "ms": 17, "mfc": "none", "color": "black", "label": name}
                panel.plot(*zip(*points, strict=True), ls="", clip_on=False, **look)
        panel.set_ylim(0, 1.25 * max(values.values(), default=1))
        panel.grid(axis="y", alpha=0.3)
    _level(speed, tuning.ceiling, "ceiling, with no waiting", "")
    _level(memory, search.limit_mib, "limit", " MiB")
    counts = sorted({one.num_workers for one in tried})
    memory.set(xticks=counts, xlim=(-0.5, counts[-1] + 0.5))
    speed.tick_params(labelbottom=False)
    style.legend_beside(speed, labelspacing=1)
    style.finish(speed, Results(), "What each setting gave", "", "Samples per second")
    style.finish(
        memory,
        Results(),
        "",
        "Workers per rank (num_workers)",
        "Memory (MiB)",
    )
    return ax


def _level(ax: Axes, value: float, name: str, unit: str) -> None:
    """A line with its name, or the name alone if the line would flatten the rest."""
    text, top = f"{name}: {value:,.0f}{unit}", ax.get_ylim()[1]
    if value < 2.5 * top:
        ax.axhline(value, color=style.GREY, ls="--")
        ax.set_ylim(0, max(top, 1.25 * value))
        ax.annotate(text, (0, value), (6, 4), ("axes fraction", "data"), "offset points", size=11)
    else:
        ax.annotate(
            f"{text}, far above", (0, 1), (6, -12), "axes fraction", "offset points", size=11
        )
