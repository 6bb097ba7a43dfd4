"""Leads a running job through the trials of a search: gives the orders, and reads the marks."""

import contextlib
import json
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

from labkit.analysis.tables import waiting
from labkit.analysis.tuning import trial as measuring
from labkit.analysis.tuning.search import Search
from labkit.analysis.tuning.trial import SHORT_PASS, Trial
from labkit.host.files import write_text
from labkit.launch.recorder import Recorder
from labkit.probe import events
from labkit.probe.trials import ORDERS
from labkit.records.run import typed

_READ = (events.Tunable, events.Mark, events.Fetches, events.Obstacle, events.Error)
_OBSTACLES = {
    "replays": "Its workers gave the same batches, as the stream does not split itself.",
    "stale": "The script changes its dataset between epochs, unseen by persistent workers.",
}


class Steering:
    """`tell` gets each trial as it begins, and again as it ends."""

    def __init__(
        self,
        begin: Callable[[events.Tunable], Search],
        loader_at: str | None,
        tell: Callable[[Trial], None],
        deadline: float,
    ) -> None:
        self.begin, self.loader_at, self.tell = begin, loader_at, tell
        self.deadline = deadline
        self.loaders: dict[str, events.Tunable] = {}
        self.search: Search | None = None
        self.trial: Trial | None = None
        self.trains = self.finished = self.unsent = False
        self.number = 0  # Of the order. The ranks begin with today's settings as 0.
        self.launch_s = 0.0

    def launch(self, scratch: Path) -> None:
        """The job is about to start, for the first time or again."""
        self.scratch, self.launched, self.since = scratch, time.time(), time.time()
        self.read, self.looked, self.fresh = 0, 0.0, True
        self.marks: defaultdict[tuple[str, int], list[events.Mark]] = defaultdict(list)
        self.fetches: list[events.Fetches] = []
        self.obstacles: list[events.Obstacle] = []
        self.readers: set[int] = set()
        self.pass_ended, self.stopped = 0.0, False
        self.recorder: Recorder | None = None
        self.number += self.trial is not None
        self._send()

    def step(self, recorder: Recorder) -> bool:
        """Whether the job is to be stopped now: for good if `finished`, or else to start again."""
        if time.time() > self.looked + 0.05:
            self.looked, self.recorder = time.time(), recorder
            over = self.looked > self.deadline or "incomplete" in recorder.run.meta
            try:
                self.stopped = over or self._advance(recorder)
            except OSError:  # The recorder will find out why the orders could not be written.
                self.stopped = False
        return self.stopped

    def _advance(self, recorder: Recorder) -> bool:
        if self.unsent:
            self._send()
        self._read(recorder)
        if self.search is None or self.trial is None:
            return self.finished
        trial, search = self.trial, self.search
        own = [one for one in self.obstacles if one.trial == self.number]
        if any(one.kind == "restart" for one in own) and not self.fresh:
            return True
        marks = self._measure(recorder)
        for obstacle in own:
            trial.failure = obstacle.text or _OBSTACLES.get(
                obstacle.kind, "It could not be started."
            )
            search.replays |= obstacle.kind == "replays"
            search.stale |= obstacle.kind == "stale"
        if self._trying and (trial.peak_mib or 0) > search.limit_mib:
            trial.failure = f"It outgrew the limit, at {trial.peak_mib:,.0f} MiB."
        if trial.failure or self._enough(recorder):
            self._conclude()
            self._send()
            return self.finished or any(one.kind == "error" and one.stuck for one in own)
        # A stream's new workers come with its next pass, unless starting again is quicker.
        patience = max(self.launch_s, 1) if self.since < self.pass_ended + self.launch_s else 0
        waiting_for_pass = search.loader.stream and not marks and not self.fresh
        return waiting_for_pass and time.time() > self.since + patience and self._reads_on()

    def ended(self, failure: str | None) -> bool:
        """The job has ended by itself. Returns whether starting it again can bring the search on."""
        if (recorder := self.recorder) is None:
            return False
        self._read(recorder)
        if self.trial is not None and self.search is not None:
            marks = self._measure(recorder)
            if failure and self._trying:
                self.trial.failure = failure
            elif not self.fresh and not failure:
                return True
            elif self.trial.speed is None and marks and self.search.trials:
                self.trial.failure = "The script ended before it could be timed."
            if self.trial.failure or self.trial.speed:
                self._conclude()
                return not self.finished
        return False

    def _conclude(self) -> None:
        """Keep the present trial, and choose the next."""
        assert self.search and self.trial
        done = self.trial
        self.search.trials.append(done)
        self.tell(done)
        self.trial, self.since, self.fresh = self.search.next(), time.time(), False
        self.finished = self.trial is None
        if self.trial is not None:
            self.tell(self.trial)
            self.number += self.trial.settings != done.settings

    def _send(self) -> None:
        order: dict[str, Any] = {}
        if self.trial and self.search and self.number:
            slowest = max((t.speed.first_batch_s for t in self.search.trials if t.speed), default=0)
            patience = 60 + 10 * slowest * self.trial.settings.num_workers
            order = {
                "key": self.search.loader.key,
                "trial": self.number,
                "settings": self.trial.settings._asdict(),
                "between_passes": (self.search.length or SHORT_PASS) < SHORT_PASS,
                "timeout_s": patience if self._trying else 0,
            }
        self.unsent = True
        with contextlib.suppress(PermissionError):  # On Windows, while a rank is reading the file.
            write_text(self.scratch / ORDERS, json.dumps(order))
            self.unsent = False

    def _read(self, recorder: Recorder) -> None:
        fresh, self.read = recorder.run.events[self.read :], len(recorder.run.events)
        for record in fresh:
            kind = events.KINDS.get(record["event"])
            event = typed(record, kind, recorder.run.id) if kind and kind in _READ else None
            if isinstance(event, events.Tunable):
                self.loaders.setdefault(event.key, event)
                self.finished |= bool(event.refusal and self.search is None and self._wanted(event))
            elif isinstance(event, events.Mark):
                self.marks[event.key, event.trial].append(event)
                recorder.workers.update(event.workers)
                self._note(event)
            elif isinstance(event, events.Fetches):
                self.fetches.append(event)
            elif isinstance(event, events.Obstacle):
                self.obstacles.append(event)
            elif isinstance(event, events.Error) and event.during == "sending" and self._trying:
                text = f"A worker could not send its batch: {event.text.splitlines()[-1]}"
                self.obstacles.append(events.Obstacle(self.number, "error", text, stuck=True))

    @property
    def _trying(self) -> bool:
        """Whether the present settings are other than the script's own."""
        return bool(self.trial and self.search and self.trial.settings != self.search.today)

    def _wanted(self, loader: events.Tunable) -> bool:
        return self.loader_at is None or f"/{loader.where}".endswith(f"/{self.loader_at}")

    def _note(self, mark: events.Mark) -> None:
        """The loader to tune is the first that is read for long. One that trains takes its place."""
        loader = self.loaders[mark.key]
        first = self.search is None or (mark.trains and not self.trains and not self.loader_at)
        if self._wanted(loader) and first and mark.batches > events.PEEK_BATCHES:
            self.trains = mark.trains
            if self.search is None or self.search.loader.key != mark.key:
                self.search, self.number, self.since = self.begin(loader), 0, self.launched
                self.launch_s, self.readers = loader.t - self.launched, set()
                self.search.length, self.trial = loader.batches, Trial(self.search.today)
                self._send()
                self.tell(self.trial)
        if self.search and mark.key == self.search.loader.key:
            self.readers.add(mark.pid)
            self.search.on_gpu |= mark.on_gpu
            if mark.length:
                self.search.length, self.pass_ended = mark.length, mark.t

    def _reads_on(self) -> bool:
        """Whether the ranks are still in a pass that began before the order."""
        assert self.search
        latest = [own[-1] for (key, _), own in self.marks.items() if key == self.search.loader.key]
        last = max(latest, key=lambda mark: mark.t, default=None)
        return last is not None and not last.length

    def _measure(self, recorder: Recorder) -> list[events.Mark]:
        assert self.search and self.trial
        trial, search = self.trial, self.search
        marks = self.marks[search.loader.key, self.number]
        if not marks:
            self.marks.pop((search.loader.key, self.number))
            return []
        pids = {mark.pid for mark in marks}
        workers = {pid for mark in marks for pid in mark.workers}
        if self.readers <= pids:
            trial.speed = measuring.speed(marks, self.since, trial.settings, search.length)
        trial.ranks, trial.start_method = len(pids), marks[0].start_method
        trial.batch_mib = max(mark.batch_bytes for mark in marks) / 2**20
        began = marks[0].first_batch
        fetches = [e for e in self.fetches if e.pid in (workers or pids) and e.t > marks[0].began]
        search.asks_for_worker |= any(event.asks_for_worker for event in fetches)
        trial.effort, trial.lines = waiting.effort(fetches), list(waiting.slowest(0, fetches))
        measuring.add_memory(trial, (s for s in recorder.run.memory if s["t"] > began), workers)
        return marks

    def _enough(self, recorder: Recorder) -> bool:
        """A job that is slow to start is a large one, and worth a longer look."""
        assert self.trial
        speed, wanted = self.trial.speed, min(10, max(1, self.launch_s / 5))
        wanted *= 2 if self.trial.confirms else 1
        if speed is None or speed.seconds < wanted or (speed.laps < 2 and not speed.whole_passes):
            return False
        if self.trial.peak_mib is None:
            recorder.hurry()
            return False
        return speed.error < 0.02 or speed.seconds > 2 * wanted
