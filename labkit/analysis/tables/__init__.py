"""Turns the raw record of a run into rows. `rows.py` says what each table holds."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from labkit.analysis.tables import datasets, errors, gpu, loading, memory, rows, summary, waiting
from labkit.analysis.tables.trace import Trace
from labkit.records.run import Run

R = TypeVar("R")
_BUILDERS: dict[type, Callable[[Trace], Iterable[Any]]] = {
    rows.Summary: summary.summary,
    rows.Error: errors.errors,
    rows.Startup: loading.startup,
    rows.Worker: loading.workers,
    rows.Epoch: loading.epochs,
    rows.SampleRead: loading.samples,
    rows.Loader: datasets.loaders,
    rows.LargeObject: datasets.large_objects,
    rows.Reader: datasets.readers,
    rows.Process: memory.processes,
    rows.Memory: memory.over_time,
    rows.Component: memory.components,
    rows.Stage: memory.stages,
    rows.Context: gpu.contexts,
    rows.Line: waiting.lines,
    rows.Span: waiting.spans,
}


class Tables:
    """One run's rows, each kind made when it is first asked for."""

    def __init__(self, run: Run) -> None:
        self.trace = Trace(run)
        self._made: dict[type, list[Any]] = {}

    def all(self, kind: type[R]) -> list[R]:
        if kind in self._made:
            return self._made[kind]
        made = list(_BUILDERS[kind](self.trace))
        if kind not in (rows.SampleRead, rows.Memory):  # These are too many to keep.
            self._made[kind] = made
        return made
