"""`Tables`: all the rows of one run."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from labkit.measure.tables import (
    columns,
    errors,
    loading,
    memory,
    rows,
    summary,
)
from labkit.measure.tables.trace import Trace

R = TypeVar("R")
_BUILDERS: dict[type, Callable[[Trace], Iterable[Any]]] = {
    rows.Summary: summary.summary,
    rows.Error: errors.errors,
    rows.Startup: loading.startup,
    rows.Worker: loading.workers,
    rows.Epoch: loading.epochs,
    rows.SampleRead: loading.samples,
    rows.Process: memory.processes,
    rows.Memory: memory.over_time,
    rows.Component: memory.components,
    rows.Stage: memory.stages,
}


def _builder(kind: type) -> Callable[[Trace], Iterable[Any]]:
    if kind in _BUILDERS:
        return _BUILDERS[kind]
    from labkit.measure.tables import contexts, datasets, reading  # A sweep asks for none of these.

    return {rows.Context: contexts.contexts, **datasets.BUILDERS, **reading.BUILDERS}[kind]


class Tables:
    """One run's rows, each kind made when it is first asked for."""

    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.run = trace.run
        self._made: dict[type, list[Any]] = {}

    def all(self, kind: type[R]) -> list[R]:
        """Return the rows of one kind. A run from a summary.csv has none."""
        if kind in self._made:
            return self._made[kind]
        made = [] if self.run.only_summary else list(_builder(kind)(self.trace))
        if kind not in (rows.SampleRead, rows.Memory):  # These are too many to keep.
            self._made[kind] = made
        return made

    def summary_cells(self) -> dict[str, Any]:
        """Return the run's row of the summary table, by column."""
        if self.run.only_summary:
            return self.run.meta["summary"]
        return {"run_id": self.run.id, **columns.cells(self.all(rows.Summary)[0])}
