"""The tables about reading batches: its lines, its stages, and the times of the first batches."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from labkit.measure.tables import rows, waiting
from labkit.measure.tables.trace import Trace
from labkit.probe import events


def lines(trace: Trace) -> Iterator[rows.Line]:
    """Yield the lines that reading each loader spent its time on, the slowest first."""
    for loader, fetches in waiting.by_loader(trace).items():
        found: defaultdict[tuple[str, str], defaultdict[str, float]]
        found = defaultdict(lambda: defaultdict(float))
        for event in fetches:
            for where, function, called, seconds in event.lines:
                found[where, function][called] += seconds
        totals = {line: sum(calls.values()) for line, calls in found.items()}
        whole_s = sum(totals.values())
        for (where, function), seconds in sorted(totals.items(), key=lambda pair: -pair[1]):
            if where and whole_s:
                calls = found[where, function]
                yield rows.Line(
                    loader=loader,
                    where=where,
                    function=function,
                    calls=max(calls, key=lambda name: calls[name]) or None,
                    share=seconds / whole_s,
                )


def spans(trace: Trace) -> Iterator[rows.Span]:
    """Yield a row for each of the first waits for a batch, and for each of the first reads."""
    found = [
        ("waiting", event.pid, trace.loader_number(event.pid, event.loader), event.spans)
        for event in trace.all(events.Steps)
    ]
    for loader, fetches in waiting.by_loader(trace).items():
        found += [("reading", event.pid, loader, event.spans or []) for event in fetches]
    for kind, pid, loader, spans in found:
        for began, ended in spans:
            yield rows.Span(
                **trace.with_worker(pid),
                loader=loader,
                kind="waiting" if kind == "waiting" else "reading",
                time_s=began - trace.meta["began"],
                seconds=ended - began,
            )


def stages(trace: Trace) -> Iterator[rows.ReadingStage]:
    """Yield the stages of each loader's reading, the slowest first."""
    for loader, fetches in waiting.by_loader(trace).items():
        seconds: defaultdict[str, float] = defaultdict(float)
        lines = {}
        sampled = [line for event in fetches for line in event.stages or ()]
        for line in sorted(sampled, key=lambda line: line.seconds):
            seconds[line.function] += line.seconds
            lines[line.function] = line
        sampled_s = sum(seconds.values())
        effort = waiting.effort(fetches)
        if not sampled_s or effort is None:
            continue
        states = [epoch.state for epoch in trace.epochs if epoch.loader == loader and epoch.state]
        pin_s = sum(state.pin_s or 0 for state in states)
        pin_share = pin_s / (pin_s + effort.seconds)
        about = next(event for event in trace.loaders.values() if event.loader == loader)
        built = about.lines[0] if about.lines else None
        found = [
            _stage(
                loader,
                lines[name],
                its_s / sampled_s * (1 - pin_share),
                about.chosen_at or {},
                built,
            )
            for name, its_s in seconds.items()
            if name
        ]
        if pin_s:
            pinning = events.Line("", "pin", events.LIBRARY, pin_s)
            found.append(_stage(loader, pinning, pin_share, {}, built))
        yield from sorted(found, key=lambda stage: -stage.share)


def _stage(
    loader: int, line: events.Line, share: float, chosen_at: dict[str, str], built: str | None
) -> rows.ReadingStage:
    """Return a stage's row. A library's stage gets the user's line that calls or chose it."""
    row = rows.ReadingStage(
        loader=loader, stage=line.function, share=share, where=line.place, library_line=None
    )
    if line.calls:
        of_dataset = chosen_at.get("dataset") if line.function in ("open", "decode") else None
        called_at = None if line.calls == events.LIBRARY else line.calls
        row.where = called_at or chosen_at.get(line.function) or of_dataset or built
        row.library_line = line.place or None
    return row


BUILDERS: dict[type, Callable[[Trace], Iterable[Any]]] = {
    rows.Line: lines,
    rows.Span: spans,
    rows.ReadingStage: stages,
}
