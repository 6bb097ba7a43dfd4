"""The picture of a tuning."""

from collections.abc import Callable

from matplotlib.axes import Axes

from labkit.lab.results import Results
from labkit.plot import style
from labkit.tuning.search import Search
from labkit.tuning.trial import Settings


def draw(
    search: Search, rate: Callable[[Settings], float], ceiling: float, ax: Axes | None
) -> Axes:
    """Draw speed above memory, against workers, with the ceiling, the limit and the choice."""
    ax = style.axes(ax, height=5.4)
    ax.set_axis_off()
    speed = style.axes(ax.inset_axes((0, 0.44, 1, 0.56)))
    memory = style.axes(ax.inset_axes((0, 0, 1, 0.36), sharex=speed))
    tried = sorted({trial.settings for trial in search.trials})
    rates = {
        settings: rate(settings)
        for settings in tried
        if not all(trial.failure for trial in search.of(settings))
    }
    sizes = {settings: mib for settings in tried if (mib := search.memory_mib(settings))}
    failed = {trial.settings for trial in search.trials if trial.failure}
    conditional = [settings for settings in rates if search.conditions(settings)]
    rings = [
        ("today", [search.baseline], "s"),
        ("chosen", [search.choice()], "o"),
        ("has a condition", conditional, "^"),
        ("failed", list(failed), "x"),
    ]
    # A line joins the settings that differ only in their number of workers.
    kinds = sorted({settings._replace(num_workers=0) for settings in tried})
    for panel, values in ((speed, rates), (memory, sizes)):
        for position, kind in enumerate(kinds):
            line = [settings for settings in values if settings._replace(num_workers=0) == kind]
            name = str(kind).partition(", ")[2].replace(", ", ",\n")
            panel.plot(
                *_points(line, values),
                ":",
                ms=8,
                color=style.OTHERS[(3, 0, 1, 2, 5)[position % 5]],
                marker="osD^vP"[position % 6],
                label=name or ("default settings" if len(kinds) > 1 else "tried"),
            )
        for name, group, marker in rings:
            x, y = _points(group, values)
            if x:
                panel.plot(x, y, marker, ms=17, mfc="none", c="black", label=name, clip_on=False)
        panel.set_ylim(0, 1.25 * max(values.values(), default=1))
        panel.grid(axis="y", alpha=0.3)
    _level(speed, ceiling, "ceiling, with no waiting", "")
    _level(memory, search.limit_mib, "limit", " MiB")
    counts = sorted({settings.num_workers for settings in tried})
    memory.set(xticks=counts, xlim=(-0.5, counts[-1] + 0.5))
    speed.tick_params(labelbottom=False)
    style.legend_beside(speed, labelspacing=1)
    style.finish(speed, Results(), "What each setting gave", "", "Samples per second")
    style.finish(memory, Results(), "", "Workers per rank (num_workers)", "Memory (MiB)")
    return ax


def _points(group: list[Settings], values: dict[Settings, float]) -> tuple[list[int], list[float]]:
    """Return the x and y of those settings that have a value."""
    known = [settings for settings in group if settings in values]
    return [settings.num_workers for settings in known], [values[settings] for settings in known]


def _level(ax: Axes, value: float, name: str, unit: str) -> None:
    """Draw a line with its name, or the name alone if the line would flatten the rest."""
    text = f"{name}: {value:,.0f}{unit}"
    top = ax.get_ylim()[1]
    if value < 2.5 * top:
        ax.axhline(value, color=style.GREY, ls="--")
        ax.set_ylim(0, max(top, 1.25 * value))
        ax.annotate(text, (0, value), (6, 4), ("axes fraction", "data"), "offset points", size=11)
    else:
        ax.annotate(
            f"{text}, far above", (0, 1), (6, -12), "axes fraction", "offset points", size=11
        )
