"""The events by which a job tells `tune` how it stands. They are never saved."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, TypedDict

from ..events import Event
from ..loader.flags import Flag


class Step(TypedDict):
    """What a script does after each `burst` of batches. Most take one at a time."""

    burst: int
    wall_s: float
    cpu_s: float
    crowded_s: float | None  # Its time beside busy threads, if it computes on several of its own.


@dataclass
class Seen(Event, name="seen"):
    """A rank has begun to read a loader. The key is the same on every rank."""

    key: str
    where: str
    wanted: bool


@dataclass
class Held(Event, name="held"):
    """A rank waits inside `next`, and describes its loader."""

    round: int
    key: str
    lines: list[str]  # The user's lines that built it, innermost first.
    folder: str
    arguments: list[str]
    flags: list[Flag]
    hydra: bool
    settings: dict[str, Any]
    without_workers: dict[str, Any]  # What else must change for `num_workers=0`.
    start_method: str
    guarded: bool  # A spawned worker would not run the training again.
    sets_up_workers: bool
    on_gpu: bool
    trains: bool
    step: Step | None
    period_s: float
    digests: list[str | None]  # Of its first batches.
    changed: list[str]  # Parts of the dataset that have changed since `iter`, or will.
    closable: list[str]  # Its compiled objects that can be closed, and so are handles.
    uneven_stream: str | None  # Why a stream's epoch depends on the number of workers.
    plainly_split: bool  # A stream's own code deals out a whole, and has no quota for a worker.


@dataclass
class TrialEnded(Event, name="trial_ended"):
    number: int
    began: float
    digests: list[str | None]
    length: int | None = None  # The batches of an epoch.
    failure: str | None = None


@dataclass
class AskedWorkerInfo(Event, name="asked_worker_info"):
    attribute: str
    by_library: bool
