"""Saves a watched job's progress as it runs, and says each problem in one line once it is certain."""

import contextlib
import sys
import time
from collections import Counter

import psutil

from labkit.diagnose.diagnosis import Diagnosis
from labkit.diagnose.findings import Evidence, hang
from labkit.measure import host
from labkit.measure.host import machine
from labkit.measure.host.tree import GONE
from labkit.measure.launch.recorder import Recorder
from labkit.measure.records.run import Run
from labkit.measure.tables.trace import Trace
from labkit.probe import events
from labkit.views import terminal

FIRST_AFTER_S = 3
REST_RATIO = 300  # The pause after a review, over what that took.
# These are rates, which warm-up can distort, so they must hold in this many reviews in a row.
_REVIEWS = {
    "loader-bottleneck": 2,
    "slow-rank": 2,
    "workers-on-one-core": 2,
    "threads-oversubscribed": 2,
    "iterator-per-step": 2,
    "memory-grows": 5,
}


class Reviewer:
    """Is called with a run that is going on. It reviews that ever more rarely."""

    def __init__(self) -> None:
        self.cpu_before = machine.others_cpu_s()
        self.first_batch: float | None = None
        self.due = 0.0
        self.in_a_row: Counter[tuple[str, str | None]] = Counter()
        self.said: set[tuple[str, str | None]] = set()

    def __call__(self, recorder: Recorder, keeper: psutil.Process) -> None:
        self._publish(recorder, keeper)
        self._review_if_due(recorder.run)

    def _publish(self, recorder: Recorder, keeper: psutil.Process) -> None:
        """Save how far the job has got, so that a report can be made while it runs."""
        meta = recorder.run.meta
        wall_s = time.time() - meta["began"]
        others_s = machine.others_cpu_s() - self.cpu_before
        for process in (keeper, *recorder.family.values()):
            with contextlib.suppress(*GONE):
                others_s -= sum(process.cpu_times()[:4])  # With its children that have ended.
        others = round(max(0.0, others_s / wall_s), 2) if host.system.adopts_orphans else None
        meta["so_far"] = round(wall_s, 1), others
        recorder.publish()

    def _review_if_due(self, run: Run) -> None:
        if self.first_batch is None:
            batches = (
                event["t"] for event in run.events if event["event"] == events.EpochState.NAME
            )
            self.first_batch = next(batches, None)
        now = time.time()
        if self.first_batch is None or now < max(self.due, self.first_batch + FIRST_AFTER_S):
            return
        cpu_before = time.thread_time()
        with contextlib.suppress(Exception):  # The report at the end shows such a fault.
            self._review(run)
        cost_s = time.thread_time() - cpu_before
        self.due = now + max(FIRST_AFTER_S, (now - self.first_batch) / 2, REST_RATIO * cost_s)

    def _review(self, run: Run) -> None:
        found = Diagnosis(Evidence(Trace(run))).found
        problems = {
            (f.code, f.where): f for f in found if f.severity == "problem" and f.code != "hang"
        }
        self.in_a_row = Counter({key: self.in_a_row[key] + 1 for key in problems})
        for key, problem in problems.items():
            if key not in self.said and self.in_a_row[key] >= _REVIEWS.get(problem.code, 1):
                self.said.add(key)
                first_sentence = problem.message.partition(". ")[0].rstrip(".")
                terminal.interject(
                    f"{problem.code} at {problem.where}: {first_sentence}.", sys.stderr
                )


def announce_silence(run: Run) -> None:
    terminal.interject(hang.announcement(Evidence(Trace(run))), sys.stderr)
