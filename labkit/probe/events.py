"""Every event, declared once for the probe that writes it and the tables that read it.

Saved runs hold these, so a field is never removed or given another meaning. A new field needs a
default, which is what older runs get. Times are seconds since 1970.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, NamedTuple, TypedDict

KINDS: dict[str, type[Event]] = {}
STORED_AS = {"fingerprints": "prints", "large_objects": "holders"}
PEEK_BATCHES = 2  # A peek at one batch takes two where a framework reads ahead.
LIBRARY = "library"
KEYS = 512  # A dataset's `Members` are this many, or else all of them.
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
    "not-importable",
    "no-shard",
]
# What kept the probe from seeing all of a dataset.
Blindness = Literal[
    "compiled",
    "many objects",
    "many objects for a worker",
    "long container",
    "descriptor",
    "partly compared",
    "not compared",
]
During = Literal["uncaught", "iter", "next", "starting", "pickling", "sending", "exiting"]


class Place(NamedTuple):
    """A line of code. An event stores it as text, such as "train.py:12"."""

    file: str
    line: int
    function: str = ""
    module: str = ""

    @classmethod
    def parse(cls, text: str) -> Place:
        file, _, line = text.rpartition(":")
        return cls(file, int(line))


@dataclass
class Event:
    NAME: ClassVar[str]
    pid: int = field(init=False)
    t: float = field(init=False)

    def __init_subclass__(cls, name: str = "") -> None:
        if name:
            cls.NAME = name
            KINDS[name] = cls

    def record(self, pid: int, t: float) -> dict[str, Any]:
        """Return the event as it is stored, without the optional fields that have no value."""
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
    # From 2 on it follows hangs, deaths, growth, stale workers and connections, and from 3 on
    # collectives, the splits of datasets and a stream's shuffling.
    probe: int = 1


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
    salt_id: str | None = None  # Digests can be compared only between ranks that have the same one.


class WrappedModel(Event, name="ddp"):
    """A DistributedDataParallel was made."""


@dataclass
class DataParallel(Event, name="data_parallel"):
    """DDP or FSDP averages this rank's gradients within a group, which is known by its first rank."""

    first_rank: int


class EnteredJoin(Event, name="join"):
    """The process entered DDP's `join()`."""


class BecameProducer(Event, name="producer"):
    """The process loads batches for an experiment's ranks."""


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


class SharedObject(TypedDict):
    """A part of a dataset that lies in shared memory."""

    path: str
    segment: int  # An inode.
    mib: float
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
    own_ids: bool  # An id means the same sample on every rank, though their datasets may differ.
    threads: int
    rank_variable: str | None
    # From the survey of its dataset.
    large_objects: list[LargeObject] | None = None
    digest: str | None = None
    reads_rank: bool | None = None
    gpu_tensors: list[str] | None = None
    subset_of: Subset | None = None
    # From the survey of its sampler.
    samplers: list[str] | None = None
    shuffles: bool | None = None  # A stream has this one, if it is meant to shuffle.
    draws: bool | None = None  # With replacement.
    chooses: bool | None = None  # It need not cover the dataset.
    drops_last: bool | None = None
    replicas: int | None = None  # This and the next are a DistributedSampler's.
    split_length: int | None = None
    expected_batches: int | None = None
    prefetch_factor: int | None = None
    pin_memory: bool | None = None
    in_order: bool | None = None
    shared_objects: list[SharedObject] | None = None
    mapped_mib: dict[str, float] | None = None  # By path, its arrays that lie in mapped files.
    handles: list[str] | None = None  # The paths of some generators, files and compiled objects.
    may_be_random: bool | None = None  # A stream's code speaks of random draws or of shuffling.
    framework: str | None = None  # "lightning" or "accelerate", if that iterates the loader.
    library: str | None = None  # "datasets" or "webdataset", if a stream is built on that.
    under_trainer: bool | None = None  # Hugging Face's Trainer iterates the loader.
    workers_option: str | None = None  # The script's own option that sets `num_workers`.
    chosen_at: dict[str, str] | None = (
        None  # By name, the user's line that chose a library's stage.
    )


@dataclass
class Members(Event, name="members"):
    """The samples of a loader's dataset that have the smallest keys, as in a MinHash sketch."""

    loader: int
    source: str  # A digest of what the keys refer to. Only those of one source can be compared.
    keys: list[int]
    split_at: str | None = None  # The line that called `random_split`.


@dataclass
class ShardedByRank(Event, name="sharded_by_rank"):
    """The user's code cut a Hugging Face stream into as many parts as there are ranks."""

    where: str


@dataclass
class BlindSpot(Event, name="blind_spot"):
    kind: Blindness
    path: str | None


@dataclass
class Lengths(Event, name="lengths"):
    """Two fields of a `Loader`, which became known only as its sampler gave the first indices."""

    loader: int
    length: int | None
    expected_batches: int | None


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
    where: str | None = None  # The user's line that called `iter`, from a loader's second pass on.
    training: int = 0  # It changes when a new model or optimizer has been made.
    weights: str | None = None  # A digest of the model, at a loader's first pass.


@dataclass
class Progress(InEpoch, name="progress"):
    """How far a loader had got when its process ended, hung or was killed."""

    batches: int
    samples: int
    wait_s: float


@dataclass
class EpochState(Progress, name="epoch"):
    first_batch: float | None
    held_s: float  # Spent waiting for a reading of memory, or for a rank that did.
    training: bool  # Gradients were on.
    complete: bool
    ended: bool
    order: int  # A checksum of the ids.
    stride: int | None = None
    ids: str | None = None
    built_graph: bool | None = None  # For a backward pass. It is known once the epoch has ended.
    batch_bytes: int | None = None  # The tensors of the largest batch that was looked at.
    pin_s: float | None = None


@dataclass
class Steps(InEpoch, name="steps"):
    """When the script asked for each of an epoch's first batches, and when it got it."""

    spans: list[tuple[float, float]]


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
    queued_s: float | None = None  # It has waited for a core for this long since it was born.


@dataclass
class FirstFetch(Event, name="fetched"):
    nth: int
    began: float


class Line(NamedTuple):
    place: str
    function: str
    calls: str
    seconds: float


@dataclass
class Fetches(Event, name="fetches"):
    """The batches that a process has read since its last such event."""

    lengths: list[tuple[int, float]]  # A count and its seconds, for each doubling of the time.
    cpu_s: float
    lines: list[Line]
    loader: int | None = None
    queued_s: float | None = None  # It was ready to run, and had no core.
    helpers_queued_s: float | None = None  # The same, for its other Python threads.
    spans: list[tuple[float, float]] | None = None
    cores: list[int] | None = None  # The first few that a worker may use.
    # By `function`. For a library's, `calls` is the user's line that calls it, or `LIBRARY`.
    stages: list[Line] | None = None
    threads: int | None = None  # A worker's own, and those of libraries that were at work.


@dataclass
class FirstSamples(Event, name="prints"):
    fingerprints: list[str | None]
    batch: str | None  # A digest of the first batch's indices.
    nth: int | None = None
    loader: int | None = None
    epoch: int | None = None
    labels: list[str | None] | None = None  # Of a stream: digests that augmentation leaves alone.
    unsplit: list[str | None] | None = None  # Of a stream, before Accelerate took this rank's part.
    knows_its_worker: bool | None = None  # A stream has called `get_worker_info`.


@dataclass
class States(Event, name="states"):
    """The random generators and inherited files that moved during a worker's first batches."""

    nth: int
    generators: dict[str, list[str | None]]
    files: list[str]
    reseeds: bool
    reorders: bool
    locks: bool
    loader: int | None = None
    epoch: int | None = None


@dataclass
class Stale(Event, name="stale"):
    """The rank has changed these parts of the dataset, and this worker has them as they were."""

    nth: int
    paths: list[str]


@dataclass
class ReadsConnection(Event, name="reads_connection"):
    """A worker reads from a socket that was open at the fork."""

    inode: int
    path: str | None
    where: str | None
    locks: bool


# Ranks that wait for each other.


class Collective(NamedTuple):
    """One rank's call of a collective in which all ranks take part."""

    name: str
    called: float
    seconds: float | None  # None if it was asked to return at once.
    data_s: float  # Spent waiting for batches since the call before it.
    elements: int  # In the tensors of this step's batches.
    held_s: float = 0  # For how long some rank was held, since the call before it began.


@dataclass
class Collectives(Event, name="collectives"):
    """Calls that follow each other, and what the rank has done since its last such event."""

    first: int  # All ranks count their calls alike.
    stands_for: int  # A long run has only some of its calls timed.
    calls: list[Collective]
    queued_s: float | None  # It was ready to run, and had no core.
    lines: list[Line]  # Where it was during epochs,
    lines_between: list[Line]  # and between them.


class Calls(TypedDict):
    """How often a rank has called one collective in one process group, and its latest call."""

    name: str
    group: str
    ranks: list[int]
    count: int
    where: str | None
    age_s: float


# Hangs, deaths and growth.


class Frame(NamedTuple):
    place: str
    function: str
    is_users: bool

    @property
    def is_fetch(self) -> bool:
        """Whether it is in torch's code that reads a batch."""
        return "torch/utils/data/_utils/fetch.py" in self.place.replace("\\", "/")


class Reading(NamedTuple):
    """A process's memory after so many batches."""

    t: float
    batches: int
    mib: float
    trains: bool


class Batch(TypedDict):
    """The last one that a worker began."""

    reading: bool  # Else it was finished.
    size: int  # A stream's is 0.
    samples: list[int]  # The first few hundred.


@dataclass
class Silence(Event, name="silence"):
    """No rank has had a batch for a while. The recorder writes it, with a `Stack` of the same time."""

    quiet_s: float
    step_s: float | None
    patience_s: float  # From this length on, a silence is announced.
    earlier_s: float = 0  # The longest one at the same lines that came to an end.
    others_work: bool = False  # A process without a stack computes.
    starting: int = 0  # Workers that still import, and so have no stack.
    ended: bool = False


@dataclass
class Stack(Event, name="stack"):
    """Where a rank or worker is. Frames are innermost first, and none if it did not answer."""

    frames: list[Frame]
    threads: list[list[Frame]] | None = None
    sample: int | None = None
    # Only a forked worker has these.
    lock: str | None = None
    held_at_fork: bool | None = None
    threads_at_fork: list[str] | None = None  # Where the rank's other threads were.
    alone: bool | None = None  # It has no other thread.
    waits_for_thread: bool | None = None  # In `threading`, without a timeout.
    # Only a rank in a process group has these.
    calls: list[Calls] | None = None
    backward_passes: int | None = None
    synced_logs: list[str] | None = None  # The lines of Lightning's `self.log(sync_dist=True)`.
    # From the recorder.
    same_s: float = 0  # For this long it has been at that sample, or at those lines of the user's.
    works: bool = False  # It has used a core since, or has waited for one.
    passes: list[tuple[int, int, int]] | None = None  # Each loader, its epoch and its batches then.
    batch: Batch | None = None
    state: Literal["stopped", "keeps the GIL"] | None = None


@dataclass
class WorkerDied(Event, name="worker_died"):
    worker_pid: int
    exit_code: int
    signal: str | None = None
    batch: Batch | None = None
    frames: list[Frame] | None = None  # Those of a crash.
    finished: bool | None = None  # Its loop had returned, and it was exiting.


@dataclass
class KilledForMemory(Event, name="killed_for_memory"):
    """The kernel's count of such kills rose as this worker died. The recorder writes it."""


class Grown(TypedDict):
    path: str
    kind: Literal[
        "container", "plain", "buffer", "memoised", "graph", "graphs", "batches", "reserved"
    ]
    items: int
    mib: float  # An estimate, which is whole only for "plain" items, a buffer and batches.
    bound: int | None  # The most items that it will hold.


@dataclass
class Growth(Event, name="growth"):
    """A process's readings since its last such event, and what has grown since the last count."""

    readings: list[Reading]
    grown: list[Grown] | None = None
    freed_mib: float | None = None  # What glibc's heap keeps of memory that was given back to it.


# CUDA.


@dataclass
class CudaCall(Event, name="cuda"):
    where: str | None
    unpickling: bool
    importing: bool
    failed: bool
    fatal: bool | None = None  # Nothing in this process caught its error.


class CudaRefused(Event, name="cuda_refused"):
    """CUDA refused a forked worker. Only `records.upgrade` writes it."""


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
