"""The picture of ranks that wait for each other."""

from itertools import pairwise

from matplotlib.axes import Axes
from matplotlib.patches import Patch

from labkit.lab.results import Results
from labkit.measure.tables import syncing, waiting
from labkit.measure.tables.trace import Trace
from labkit.plot import style
from labkit.probe import events

_WORKING = style.OTHERS[3]
_FOR_DATA = style.OTHERS[0]
_FOR_RANKS = style.OTHERS[2]
_SETTING_UP = 2  # In its first steps DDP arranges its buckets, and the waits there are not timed.
_MAX_RANKS = 16


def ranks(results: Results, ax: Axes | None = None, *, count: int = 16) -> Axes:
    """Draw `count` early steps of each rank: waiting for data, working, and waiting for the others.

    Beside each rank are its shares of the whole training time.
    """
    run = style.one_run(results)
    trace = run._runs[0].trace if len(run) else None
    asked = _waits_for_data(trace, count) if trace else {}
    ax = style.axes(ax, height=2.4 + 0.6 * max(1, len(asked)))
    if trace is None or not asked:
        style.nothing(ax, "no steps were timed in this run")
        return style.finish(ax, run, "Who waits for whom", "")
    timed = syncing.syncing(trace)
    start = max(spans[0][1] for spans in asked.values())
    end = min(spans[-1][0] for spans in asked.values())
    names = []
    for row, (pid, spans) in enumerate(asked.items()):
        periods = {
            _WORKING: [(given, until) for (_, given), (until, _) in pairwise(spans)],
            _FOR_RANKS: _waits_for_ranks(timed, pid, end),
            _FOR_DATA: spans,
        }
        for colour, found in periods.items():
            bars = [(began - start, ended - began) for began, ended in found]
            edge = 0.8 if colour == _WORKING else 0
            ax.broken_barh(bars, (row - 0.36, 0.72), facecolors=colour, edgecolors="white", lw=edge)
        names.append(f"rank {trace.who(pid).rank}")
        ax.annotate(
            _shares(trace, timed, pid),
            (1, row),
            xycoords=ax.get_yaxis_transform(),
            xytext=(8, 0),
            textcoords="offset points",
            va="center",
            fontsize=11,
        )
    ax.set_yticks(range(len(names)), names)
    ax.set(xlim=(0, max(end - start, 1e-3)), ylim=(len(names) - 0.5, -1.1))
    kinds = {
        "waiting for data": _FOR_DATA,
        "working": _WORKING,
        "waiting for other ranks": _FOR_RANKS,
    }
    handles = [Patch(color=colour, label=name) for name, colour in kinds.items()]
    ax.legend(
        handles=handles, loc="upper left", ncols=3, frameon=False, columnspacing=1, borderpad=0
    )
    return style.finish(ax, run, "Who waits for whom", "Time (s)", shows="_s")


def _waits_for_data(trace: Trace, count: int) -> dict[int, list[syncing.Period]]:
    """Return when each rank asked for its first batches and got them, by pid and in order of rank."""
    main = {epoch.loader for epoch in trace.main_epochs}
    found: dict[int, list[syncing.Period]] = {}
    for steps in trace.all(events.Steps):
        is_main = trace.loader_number(steps.pid, steps.loader) in main
        if is_main and trace.who(steps.pid).role == "rank":
            found.setdefault(steps.pid, []).extend(steps.spans)
    in_order = sorted(found, key=lambda pid: trace.who(pid).rank or 0)[:_MAX_RANKS]
    skipped = _SETTING_UP if all(len(spans) > _SETTING_UP + 2 for spans in found.values()) else 0
    return {pid: found[pid][skipped : skipped + count + 1] for pid in in_order}


def _waits_for_ranks(timed: syncing.Syncing | None, pid: int, end: float) -> list[syncing.Period]:
    meetings = [meeting for meeting in timed.meetings if pid in meeting.calls] if timed else []
    waits = ((meeting.calls[pid].called, meeting.waits_s[pid]) for meeting in meetings)
    return [(called, called + wait_s) for called, wait_s in waits if called < end]


def _shares(trace: Trace, timed: syncing.Syncing | None, pid: int) -> str:
    """Return a rank's two waits as shares of its whole training time."""
    pace = waiting.pace(trace, [epoch for epoch in trace.main_epochs if epoch.pid == pid])
    for_data = f"{pace.wait_share:.0%}" if pace else "not timed"
    is_timed = timed is not None and pid in timed.meetings[0].calls
    for_ranks = f"{timed.share(pid):.0%}" if timed and is_timed else "not timed"
    return f"for data: {for_data}\nfor ranks: {for_ranks}"
