"""Every event, declared once for the probe that writes it and the tables that read it.

Saved runs hold these, so a field is never removed or given another meaning. A new field needs a
default, which is what older runs get. Times are seconds since 1970.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, TypedDict

KINDS: dict[str, type[Event]] = {}
STORED_AS = {"fingerprints": "prints", "large_objects": "holders"}
PEEK_BATCHES = 2  # A look at one batch takes two where a framework reads ahead.
# What an error's message was recognised as, and what its process was doing.
Cause = Literal[
    "main-guard",
    "open-files",
    "shared-memory",
    "disk",
    "cuda-fork",
    "peer",
    "worker-killed",
    "worker-gone",
    "rank-killed",
]
During = Literal["uncaught", "iter", "next", "starting", "pickling", "sending", "exiting"]


@dataclass
class Event:
    NAME: ClassVar[str]
    pid: int = field(init=False)
    t: float = field(init=False)

    def __init_subclass__(cls, name: str = "") -> None:
        if name:
            cls.NAME, KINDS[name] = name, cls

    def record(self, pid: int, t: float) -> dict[str, Any]:
        """As it is stored. A field whose default is None is left out while it has no value."""
        known = {
            STORED_AS.get(name, name): value
            for name, value in vars(self).items()
            if value is not None or not hasattr(type(self), name)
        }
        return {"event": self.NAME, "pid": pid, "t": t, **known}


# The life of a process.


@dataclass
class Started(Event, name="start"):
    parent: int
    forked: bool


@dataclass
class Stage(Event, name="stage"):
    stage: str
    rss_kib: int
    anonymous_kib: int | None


@dataclass
class JoinedGroup(Event, name="rank"):
    rank: int
    world_size: int
    environment: dict[str, str]


class WrappedModel(Event, name="ddp"):
    """A DistributedDataParallel was made."""


class EnteredJoin(Event, name="join"):
    """The process entered DDP's `join()`."""


class BecameProducer(Event, name="producer"):
    """The process loads batches for an experiment's ranks."""


@dataclass
class OwnMemory(Event, name="own_memory"):
    uss_mib: float


@dataclass
class Error(Event, name="error"):
    during: During
    where: str | None
    text: str
    cause: Cause | None
    from_worker: bool | None = None
    open_file_limit: int | None = None
    shared_memory_mib: float | None = None
    # What pickle refused: its path in the loader, its name, and where it was defined.
    path: str | None = None
    culprit: str | None = None
    defined: str | None = None


@dataclass
class ProbeFault(Event, name="probe_fault"):
    type: str
    where: str


# A rank's side of a loader.


class LargeObject(TypedDict):
    """A part of a dataset that takes 1 MiB or more."""

    path: str
    type: str
    items: int | None
    pickled: bool
    object_bytes: float
    buffer_bytes: float
    digest: str


class Subset(TypedDict):
    length: int | None  # Of the dataset that it was cut from.
    indices: str | None  # A digest.


@dataclass
class Loader(Event, name="loader"):
    loader: int  # Counted in this process.
    lines: list[str]  # The user's lines that built it, innermost first.
    num_workers: int
    batch_size: int | None
    persistent: bool
    method_origin: str
    default_method: str
    dataset: str
    stream: bool
    length: int | None
    own_ids: bool  # Its batches list their samples' ids, as an experiment's do.
    threads: int
    rank_variable: str | None
    # From the survey of its dataset.
    large_objects: list[LargeObject] | None = None
    digest: str | None = None
    reads_rank: bool | None = None
    gpu_tensors: list[str] | None = None
    subset_of: Subset | None = None
    # From the survey of its sampler. A stream has none.
    samplers: list[str] | None = None
    shuffles: bool | None = None
    draws: bool | None = None  # With replacement.
    chooses: bool | None = None  # It need not cover the dataset.
    drops_last: bool | None = None
    replicas: int | None = None  # This and the next are a DistributedSampler's.
    split_length: int | None = None
    expected_batches: int | None = None


@dataclass
class OwnIterator(Event, name="own_iterator"):
    """A loader was iterated without one of torch's iterators. A later event may take that back."""

    kind: str
    lines: list[str]
    followed: bool


@dataclass
class InEpoch(Event):
    loader: int
    epoch: int


@dataclass
class StartingWorker(InEpoch, name="starting_worker"):
    worker: int


@dataclass
class WorkerStarted(InEpoch, name="worker"):
    worker: int
    worker_pid: int
    start_method: str
    began: float
    pickled: float
    pickle_bytes: int | None


@dataclass
class IterReturned(InEpoch, name="iter"):
    began: float
    workers: list[int]


@dataclass
class Progress(InEpoch, name="progress"):
    """How far a loader had got when its process ended, hung or was killed."""

    batches: int
    samples: int
    wait_s: float


@dataclass
class EpochState(Progress, name="epoch"):
    first_batch: float | None
    held_s: float  # Spent waiting for a reading of memory.
    training: bool  # Gradients were on.
    complete: bool
    ended: bool
    order: int  # A checksum of the ids.
    stride: int | None = None
    ids: str | None = None
    built_graph: bool | None = None  # For a backward pass. It is known once the epoch has ended.


@dataclass
class Hold(InEpoch, name="hold"):
    """The rank waits until every process's memory has been read."""

    workers: list[int]
    last: bool = False  # Workers that outlived their epoch are about to end.


@dataclass
class Shutdown(InEpoch, name="shutdown"):
    seconds: float


# The side that reads samples. A worker counts its passes over the dataset in `nth`. A rank without
# workers gives its `loader` and `epoch` instead.


@dataclass
class WorkerReady(Event, name="ready"):
    nth: int
    born: float | None = None
    imported: float | None = None
    unpickled: float | None = None


@dataclass
class FirstFetch(Event, name="fetched"):
    nth: int
    began: float


@dataclass
class FirstSamples(Event, name="prints"):
    fingerprints: list[str | None]
    batch: str | None  # A digest of the first batch's indices.
    nth: int | None = None
    loader: int | None = None
    epoch: int | None = None


@dataclass
class States(Event, name="states"):
    """The random generators and inherited files that moved during a worker's first batches."""

    nth: int
    generators: dict[str, list[str | None]]
    files: list[str]
    reseeds: bool
    reorders: bool
    locks: bool


# CUDA.


@dataclass
class CudaCall(Event, name="cuda"):
    where: str | None
    unpickling: bool
    importing: bool
    failed: bool
    fatal: bool | None = None  # Nothing in this process caught its error.


@dataclass
class CudaLoad(Event, name="cuda_load"):
    location: str
    where: str | None


@dataclass
class CudaContext(Event, name="context"):
    device: int
    uuid: str | None = None
    tensor_mib: float | None = None
    stand_in: bool = False
    where: str | None = None


@dataclass
class CurrentDevice(Event, name="current_device"):
    device: int
