"""The picture of a tuning."""

from collections.abc import Callable
from typing import Any

from matplotlib.axes import Axes

from labkit.analysis.results import Results
from labkit.plot import style
from labkit.tuning.search import Search
from labkit.tuning.trial import Settings


def draw(
    search: Search, rate: Callable[[Settings], float], ceiling: float, ax: Axes | None
) -> Axes:
    """Speed above memory, against workers, with the ceiling, the limit and the choice."""
    ax = style.axes(ax, height=5.4)
    ax.set_axis_off()
    speed = style.axes(ax.inset_axes((0, 0.44, 1, 0.56)))
    memory = style.axes(ax.inset_axes((0, 0, 1, 0.36), sharex=speed))
    tried = sorted({trial.settings for trial in search.trials})
    rates = {one: rate(one) for one in tried if not all(trial.failure for trial in search.of(one))}
    sizes = {one: mib for one in tried if (mib := search.memory_mib(one))}
    failed = {trial.settings for trial in search.trials if trial.failure}
    conditional = [one for one in rates if search.conditions(one)]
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
        for name, group, marker in [
            *marks,
            ("has a condition", conditional, "^"),
            ("failed", list(failed), "x"),
        ]:
            if points := [(one[0], values[one]) for one in group if one in values]:
                look = {"marker": marker, "ms": 17, "mfc": "none", "color": "black", "label": name}
                panel.plot(*zip(*points, strict=True), ls="", clip_on=False, **look)
        panel.set_ylim(0, 1.25 * max(values.values(), default=1))
        panel.grid(axis="y", alpha=0.3)
    _level(speed, ceiling, "ceiling, with no waiting", "")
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
