"""The tables of one run, with the questions that several findings ask of them."""

import itertools
import statistics
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from functools import cached_property
from typing import TypeVar

import pandas as pd

from labkit.measure.tables import columns, rows, syncing, waiting
from labkit.measure.tables.tables import Tables
from labkit.probe import events

FEW_BATCHES = 8
R = TypeVar("R")
OfLoader = TypeVar(
    "OfLoader",
    rows.Epoch,
    rows.Startup,
    rows.Worker,
    rows.Process,
    rows.Reader,
    rows.LargeObject,
    rows.Line,
    rows.ReadingStage,
    rows.Loader,
)


def grouped(found: Iterable[R], key: Callable[[R], Hashable]) -> list[list[R]]:
    groups = defaultdict(list)
    for row in found:
        groups[key(row)].append(row)
    return list(groups.values())


class Evidence(Tables):
    @property
    def summary(self) -> rows.Summary:
        return self.all(rows.Summary)[0]

    @cached_property
    def samples(self) -> pd.DataFrame:
        return columns.frame("samples", map(vars, self.all(rows.SampleRead)))

    def of(self, loader: rows.Loader, kind: type[OfLoader]) -> list[OfLoader]:
        """Return a loader's rows, from every rank."""
        return [row for row in self.all(kind) if row.loader == loader.loader]

    @cached_property
    def loaders(self) -> list[rows.Loader]:
        """Each loader once, as the first rank that used it has it."""
        outer = (row for row in self.all(rows.Loader) if row.role != "worker")
        return [copies[0] for copies in grouped(outer, lambda row: row.loader)]

    def copies(self, loader: rows.Loader) -> list[rows.Loader]:
        """Return a loader as each rank has it."""
        return [copy for copy in self.of(loader, rows.Loader) if copy.role != "worker"]

    def pace(self, loader: rows.Loader) -> waiting.Pace | None:
        epochs = [epoch for epoch in self.trace.epochs if epoch.loader == loader.loader]
        return waiting.pace(self.trace, epochs)

    @cached_property
    def syncing(self) -> syncing.Syncing | None:
        return syncing.syncing(self.trace)

    def job_pace(self, loader: rows.Loader) -> waiting.Pace | None:
        """Return a loader's pace, with the time that a rank waits for another rank's data.

        A stall on one rank holds up all of them, so stalls at different steps add up.
        """
        pace = self.pace(loader)
        timed = self.syncing
        if pace is None or timed is None or not self.is_main(loader):
            return pace
        waits_s: defaultdict[int, float] = defaultdict(float)
        for meeting in timed.meetings:
            longest_s = max(call.data_s for call in meeting.calls.values())
            for pid, call in meeting.calls.items() if meeting.in_epoch else ():
                for_theirs_s = min(meeting.waits_s[pid], longest_s - call.data_s)
                waits_s[pid] += meeting.stands_for * (call.data_s + for_theirs_s)
        share = min(1, max(waits_s.values()) / timed.seconds)
        # Less than this is noise, or a wait for a core.
        return (
            pace._replace(wait_s=share * pace.seconds) if share > pace.wait_share + 0.03 else pace
        )

    def effort(self, loader: rows.Loader) -> waiting.Effort | None:
        return waiting.effort(self.fetches.get(loader.loader, []))

    @cached_property
    def fetches(self) -> dict[int, list[events.Fetches]]:
        return waiting.by_loader(self.trace)

    def first_error(
        self, cause: events.Cause | None, during: events.During | None = None
    ) -> rows.Error | None:
        """Return the first error with this cause, at any time or only during something."""
        errors = (error for error in self.all(rows.Error) if error.cause == cause)
        return next((error for error in errors if during in (None, error.during)), None)

    def where(self, number: int | None = None) -> str | None:
        """Return the line that built the loader with this number, or the first loader."""
        return next(
            (row.where for row in self.all(rows.Loader) if number in (None, row.loader)), None
        )

    def ranks_on_host(self, loader: rows.Loader) -> int:
        """Return how many ranks on a loader's machine have a copy of it."""
        return sum(copy.host == loader.host for copy in self.copies(loader))

    def is_main(self, loader: rows.Loader) -> bool:
        """Return whether it is the loader that the summary describes."""
        return any(epoch.loader == loader.loader for epoch in self.trace.main_epochs)

    def trains(self, loader: rows.Loader) -> bool:
        """Return whether gradients were on while the loader was read. Evaluation may repeat on purpose."""
        return any(epoch.training for epoch in self.of(loader, rows.Epoch))

    def was_read(self, loader: rows.Loader) -> bool:
        """Return whether it gave a whole epoch, or at least more than a few batches."""
        return any(
            epoch.complete or epoch.batches >= FEW_BATCHES for epoch in self.of(loader, rows.Epoch)
        )

    def whole_epochs(self, loader: rows.Loader) -> int:
        """Return how many epochs were finished by every rank that read from it."""
        reading = [epoch for epoch in self.of(loader, rows.Epoch) if epoch.batches]
        ranks = len({epoch.rank for epoch in reading})
        by_epoch = grouped(
            (epoch for epoch in reading if epoch.complete), lambda epoch: epoch.epoch
        )
        return sum(len({epoch.rank for epoch in same}) == ranks for same in by_epoch)

    def in_step(self, loader: rows.Loader) -> bool:
        """Return whether its ranks took equally many passes. One's extra pass shifts its epochs' numbers."""
        by_rank = grouped(self.of(loader, rows.Epoch), lambda epoch: (epoch.role, epoch.rank))
        return len({len(epochs) for epochs in by_rank}) <= 1

    def trainings(self, loader: rows.Loader) -> dict[int, int]:
        """Return, for each epoch of a loader in its own process, the training that it is part of."""
        return {
            epoch.number: epoch.iter.training
            for epoch in self.trace.epochs
            if epoch.loader == loader.loader
            and self.trace.who(epoch.pid).rank == loader.rank
            and epoch.number is not None
        }

    def judged(self) -> list[rows.Loader]:
        """Return the loaders that train, or else all that were read.

        One's epochs do not vouch for another.
        """
        read = [loader for loader in self.loaders if self.was_read(loader)]
        return [loader for loader in read if self.trains(loader)] or read

    @property
    def crowded(self) -> bool:
        """Whether other jobs took a fair part of the machine's cores."""
        return bool(self.summary.busy) or self.summary.jobs_at_once > 1

    def only_reads(self, loader: rows.Loader) -> bool:
        """Return whether the loop does nothing with its batches.

        On a busy machine, a few waits for a core look like a step, so there the median step counts.
        """
        pace = self.pace(loader)
        if pace is None or pace.has_graph or not self.crowded:
            return pace is not None and pace.only_reads
        gaps = [
            asked - given
            for steps in self.trace.all(events.Steps)
            if self.trace.loader_number(steps.pid, steps.loader) == loader.loader
            for (_, given), (asked, _) in itertools.pairwise(steps.spans)
        ]
        return pace.only_reads or (bool(gaps) and statistics.median(gaps) < 0.001)

    def wait_share_alone(self, loader: rows.Loader) -> float | None:
        """Return the share of its time that a rank would wait for batches, from what reading takes.

        It leaves out the time that readers waited for a core, and what a short epoch gains from
        batches that were read ahead.
        """
        pace = self.pace(loader)
        effort = self.effort(loader)
        if pace is None or effort is None:
            return None
        helpers_s = sum(event.helpers_queued_s or 0 for event in self.fetches[loader.loader])
        read_s = effort._replace(queued_s=(effort.queued_s or 0) + helpers_s).alone_s
        if not loader.num_workers:
            return read_s / (read_s + pace.step_s)
        computing_s = effort.cpu_s / effort.batches * self.ranks_on_host(loader) / loader.cores
        period_s = max(pace.step_s, read_s / loader.num_workers, computing_s)
        return 1 - pace.step_s / period_s
