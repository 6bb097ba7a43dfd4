"""Pictures of waiting for data: step by step in one run, and over the trials of a tuning."""

from typing import Any

from matplotlib.axes import Axes
from matplotlib.patches import Patch

from labkit.lab.results import Results
from labkit.plot import style

_WORKING = style.OTHERS[3]
_WAITING = style.OTHERS[0]
_READING = style.OTHERS[1]
_MAX_WORKERS = 16


def steps(results: Results, ax: Axes | None = None, *, rank: int = 0, count: int = 24) -> Axes:
    """Draw a rank's first `count` steps as waiting and working, above what each worker was doing."""
    run = style.one_run(results)
    spans = run.spans[run.spans["rank"].isin([rank])]
    main = [epoch.loader for tables in run._runs for epoch in tables.trace.main_epochs]
    spans = spans[spans["loader"].isin(main)]
    waits = spans[spans["kind"] == "waiting"].sort_values("time_s")[: count + 1]
    start = waits["time_s"].min()
    end = waits["time_s"].max()
    reads = spans[(spans["kind"] == "reading") & (spans["time_s"] + spans["seconds"] > start)]
    readers = list(reads[reads["time_s"] < end].groupby("worker", dropna=False))[:_MAX_WORKERS]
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
    for row, (_, its_rows) in enumerate(readers, 1):
        strip(row, its_rows["time_s"], its_rows["seconds"], _READING)
        first = its_rows.iloc[0]
        names.append(
            f"worker {first['worker']}" if first["role"] == "worker" else f"rank {rank}, reading"
        )
    ax.set_yticks([-0.3, *range(1, len(names))], names)
    ax.set(xlim=(0, end - start), ylim=(len(names) - 0.4, -0.9))
    kinds = {"a step": _WORKING, "waiting for data": _WAITING, "reading a batch": _READING}
    style.legend_beside(ax, handles=[Patch(color=c, label=name) for name, c in kinds.items()])
    title = f"The first {len(waits) - 1} steps"
    return style.finish(ax, run, title, "Time since the first batch was asked for (s)", shows="_s")


def tuning(tuning: Any, ax: Axes | None = None) -> Axes:
    """Draw what `tune` returned: speed above memory, against workers, with the limit and the choice."""
    return tuning.draw(ax)
