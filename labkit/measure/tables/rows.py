"""A row of each table. Its fields are the table's columns, after `run_id`.

Columns may be added, never removed or renamed. None is a missing value.
"""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, Literal

from labkit.measure.records.run import Status
from labkit.probe import events

Role = Literal["launcher", "rank", "worker", "producer", "forkserver", "helper"]
Severity = Literal["problem", "note"]
CudaOutcome = Literal["context", "error", "caught error", "no context"]


class CudaCause(StrEnum):
    OWN_CODE = "its own code"
    IMPORT = "imported a module again"
    UNPICKLING = "unpickled a CUDA tensor"
    STRAY = "stray: this rank trains on another GPU"


class Moment(StrEnum):
    END_OF_EPOCH = "end of epoch"
    LAST_SAMPLE = "last sample"


@dataclass(kw_only=True)
class Measures:
    """A run's figures. docs/measuring.md defines them."""

    iter_s: float | None = None
    first_batch_s: float | None = None
    later_first_batch_s: float | None = None
    shutdown_s: float | None = None
    pickle_bytes: int | None = None
    worker_rss_mib: float | None = None
    worker_pss_mib: float | None = None
    worker_uss_mib: float | None = None
    worker_private_anon_mib: float | None = None
    rank_rss_mib: float | None = None
    rank_uss_mib: float | None = None
    total_rss_mib: float | None = None
    total_pss_mib: float | None = None
    samples_per_s: float | None = None
    steps_per_s: float | None = None
    step_s: float | None = None
    data_wait_s: float | None = None
    cuda_processes: int | None = None
    gpu_mib: float | None = None
    queued_mib: float | None = None
    peak_mib: float | None = None
    wait_share: float | None = None
    gpu_busy_share: float | None = None
    total_uss_mib: float | None = None
    sync_share: float | None = None


@dataclass(kw_only=True)
class Summary:
    status: Status
    settings: dict[str, Any]  # A column for each setting.
    repeat: int | None
    jobs_at_once: int
    start_method_used: str | None
    default_start_method: str | None
    device_used: str | None
    measures: Measures  # A column for each figure.
    wall_s: float | None
    other_load_cores: float | None
    exit_code: int | None
    busy: bool | None
    recorded: bool
    command: str | None
    source: str | None
    host: str
    machine: str
    notes: str = ""
    missing: str = ""
    error: str | None


@dataclass(kw_only=True)
class _OfProcess:
    pid: int
    host: str
    role: Role
    rank: int | None


@dataclass(kw_only=True)
class _OfEpoch(_OfProcess):
    loader: int
    epoch: int | None


@dataclass(kw_only=True)
class _OfAnyone(_OfProcess):
    worker: int | None


@dataclass(kw_only=True)
class Phases:
    """Where a worker's start-up went, in order."""

    pickle_s: float | None
    interpreter_s: float | None
    import_s: float | None
    unpickle_s: float | None
    init_s: float | None
    idle_s: float | None
    first_fetch_s: float | None


@dataclass(kw_only=True)
class Sizes:
    rss_mib: float | None = None
    pss_mib: float | None = None
    uss_mib: float | None = None
    private_anon_mib: float | None = None


@dataclass(kw_only=True)
class Startup(_OfEpoch):
    start_method: str | None
    iter_s: float
    first_batch_s: float | None
    shutdown_s: float | None
    workers_started: int
    pickle_bytes: int | None
    phases: Phases  # The median worker's.


@dataclass(kw_only=True)
class Worker(_OfAnyone):
    loader: int
    epoch: int | None  # None if it was started for a peek at one batch.
    pickle_bytes: int | None
    start_method: str
    began_s: float  # From its rank's call to `iter`.
    phases: Phases


@dataclass(kw_only=True)
class Epoch(_OfEpoch):
    batches: int
    samples: int
    order: int | None
    seconds: float | None
    data_wait_s: float | None
    loss: float | None
    weights: float | None
    complete: bool | None
    ended: bool | None
    training: bool | None


@dataclass(kw_only=True)
class SampleRead:
    rank: int | None
    loader: int
    epoch: int
    worker: int | None
    position: int
    sample_id: int
    stride: int


@dataclass(kw_only=True)
class Process(_OfAnyone):
    loader: int | None
    epoch: int | None
    parent_pid: int | None
    sizes: Sizes = field(default_factory=Sizes)
    heap_pss_mib: float | None
    gpu_mib: float | None = None
    in_total: bool
    measured: Moment | None = None
    cuda_where: str | None = None
    cuda_cause: CudaCause | None = None
    cuda_failed: bool | None = None
    cuda_outcome: CudaOutcome | None = None


@dataclass(kw_only=True)
class Memory(_OfAnyone):
    time_s: float
    sizes: Sizes
    gpu_mib: float | None
    epoch_end: int | None


@dataclass(kw_only=True)
class Component(_OfAnyone):
    kind: str
    name: str
    rss_mib: float
    pss_mib: float
    time_s: float


@dataclass(kw_only=True)
class Stage(_OfAnyone):
    stage: str
    time_s: float
    rss_mib: float
    added_mib: float | None
    anonymous_mib: float | None


@dataclass(kw_only=True)
class Context(_OfAnyone):
    device: int
    gpu_mib: float | None
    tensor_mib: float | None
    context_mib: float | None
    stand_in: bool
    stray: bool
    cuda_where: str | None
    cuda_cause: CudaCause | None


@dataclass(kw_only=True)
class Finding:
    code: str
    severity: Severity
    message: str
    where: str | None
    fix: str
    lesson: str
    details: str | None = None  # Stacks, for a hang or a crash.
    gain: str | None = None  # What the fix brings.
    cost: float = 0  # For ordering: up to 1 for a share of time or memory, 2 or 3 for worse.


@dataclass(kw_only=True)
class Line:
    """A line that reading batches spends time in, with its share of that time."""

    loader: int
    where: str
    function: str
    calls: str | None  # The library's function or transform that it spends most in.
    share: float


@dataclass(kw_only=True)
class ReadingStage:
    """A stage of reading a batch, such as decoding or one transform, with its share of that time."""

    loader: int
    stage: str
    share: float
    where: str | None  # The user's line that defines it, or that chose it from a library.
    library_line: str | None


@dataclass(kw_only=True)
class Span(_OfAnyone):
    """One of an epoch's first batches: a rank's wait for it, or the reading of it."""

    loader: int
    kind: Literal["waiting", "reading"]
    time_s: float
    seconds: float


# The tables below hold the evidence that findings are drawn from.


@dataclass(kw_only=True)
class Loader(_OfEpoch):
    world_size: int
    num_workers: int
    batch_size: int | None
    length: int | None
    threads: int
    cores: int
    replicas: int | None
    split_length: int | None
    expected_batches: int | None
    stream: bool
    persistent: bool
    shuffles: bool | None
    draws: bool | None
    chooses: bool | None
    drops_last: bool | None
    own_ids: bool
    reads_rank: bool | None
    ddp: bool
    joins: bool
    where: str | None
    dataset: str
    samplers: list[str] | None
    method_origin: str
    digest: str | None
    subset_of: events.Subset | None
    gpu_tensors: list[str] | None
    prefetch_factor: int | None
    pin_memory: bool | None
    in_order: bool | None
    batch_mib: float | None
    framework: str | None
    handles: list[str] | None
    may_be_random: bool | None
    library: str | None
    under_trainer: bool | None
    workers_option: str | None


@dataclass(kw_only=True)
class LargeObject(_OfEpoch):
    path: str
    type: str
    digest: str
    object_mib: float
    buffer_mib: float
    items: int | None
    pickled: bool


@dataclass(kw_only=True)
class Reader(_OfEpoch):
    worker: int | None
    first_indices: str | None = None
    fingerprints: list[str | None] = field(default_factory=list)
    generators: dict[str, list[str | None]] | None = None
    files: list[str] | None = None
    reseeds: bool | None = None
    reorders: bool | None = None
    locks: bool | None = None
    labels: list[str | None] = field(default_factory=list)


@dataclass(kw_only=True)
class Error(_OfAnyone):
    during: events.During
    cause: events.Cause | None
    where: str | None
    text: str
    limit: str | None
    fix: str | None
    path: str | None
    culprit: str | None
    defined: str | None


TABLES: dict[str, type] = {
    "summary": Summary,
    "startup": Startup,
    "workers": Worker,
    "epochs": Epoch,
    "samples": SampleRead,
    "processes": Process,
    "memory": Memory,
    "components": Component,
    "stages": Stage,
    "gpus": Context,
    "findings": Finding,
    "loaders": Loader,
    "holders": LargeObject,
    "readers": Reader,
    "errors": Error,
    "lines": Line,
    "spans": Span,
    "reading": ReadingStage,
}
