"""The raw record of one run: its metadata, the probe's events and the samples of memory.

These stay the plain JSON that is on disk. The types here say what is in it, and msgspec holds a
saved run to them, so that code which reads a run need not doubt it.
"""

import math
import secrets
import time
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, NotRequired, TypedDict, TypeVar, cast

import msgspec

from labkit.errors import Unreadable
from labkit.measure.host.gpu import Reading
from labkit.measure.host.machine import Machine, MemoryLimit
from labkit.measure.host.memory import Component, Figures

NODE = 2**32  # In a run joined from several nodes, a process is known as node * NODE + pid.
Status = Literal["running", "ok", "failed", "timeout", "cancelled"]
T = TypeVar("T")
Lack = Literal["collectives", "hangs", "loader settings", "open epochs", "queues"]
CUT_SHORT = "its files have been cut short"


class Purpose(TypedDict):
    """What is known of a run before it starts."""

    mode: Literal["experiment", "watch", "summary"]
    """A "summary" is a row of a summary.csv, and has no other key but `run_id` and `summary`."""
    settings: dict[str, Any]
    command: NotRequired[str]
    """Only a script of the user's has one: a watched script, or an experiment's that was edited."""
    dataset_digest: NotRequired[str | None]
    device_used: NotRequired[str]
    repeat: NotRequired[int]
    jobs_at_once: NotRequired[int]
    notes: NotRequired[list[str]]


class _Start(Purpose):
    """What every run has from its start."""

    run_id: str
    status: Status
    began: float
    machine: Machine
    memory_gaps: dict[str, str]
    gpu_before: Reading


class Meta(_Start, total=False):
    """A run's metadata. A run may lack any of the keys below."""

    labkit: str
    owner: int
    """The pid of the process that records the run."""
    memory_limit: tuple[float, str] | None
    cpus: list[int]
    """The numbers of the cores that the run may use."""
    so_far: tuple[float, float | None]
    """Until it ends: the seconds that it has run, and the cores that others kept busy."""
    # Added as the run ends.
    wall_s: float
    exit_code: int | None
    error: str | None
    load_cores: float
    """The cores that the job kept busy, on average. The next figure is that of everyone else."""
    other_load_cores: float
    log_full: bool
    records: int
    """How many events and samples there are, so that a file that was cut shows."""
    incomplete: str
    """Why records are missing."""
    stopped_s: float
    """When the job was asked to stop, if it was."""
    left_running: list[str]
    going_on: list[str]
    """What the command left running, and was still running when labkit stopped waiting."""
    killed: bool
    """Something was still running at the end of its grace."""
    # Added on loading.
    lacks: list[Lack]
    """What the release that made the run did not record."""
    source: str
    summary: dict[str, Any]
    nodes: list[Machine]
    nodes_host_cores: list[int]
    nodes_gpu_before: list[Reading]
    # Added by a lesson.
    recorded: bool
    step: str
    told_busy: bool
    step_digest: str | None


class Sample(TypedDict):
    """One reading of every process. JSON's keys are text, so a pid is too."""

    t: float
    processes: dict[str, tuple[float, float | None, float | None, float | None]]
    """Read these with `figures_in`."""
    kinds: NotRequired[dict[str, tuple[str, int]]]
    """What its command line says a process is, and its parent."""
    hold: NotRequired[tuple[int, int]]
    """The loader and epoch at whose end the ranks waited for this reading."""
    queued: NotRequired[float]
    """MiB of shared memory that workers made."""
    unmapped: NotRequired[float]
    """MiB of torch's shared memory that is in no process's PSS."""
    components: NotRequired[dict[str, list[Component]]]
    gpu: NotRequired[Reading]
    node: NotRequired[int]


def figures_in(sample: Sample) -> dict[int, Figures]:
    """Return each process's memory in a sample, by pid."""
    return {int(pid): Figures(*figures) for pid, figures in sample["processes"].items()}


class Total(NamedTuple):
    """The memory of all processes in a sample, in MiB. A figure that none of them has is 0."""

    rss: float
    pss: float
    uss: float
    anonymous: float
    queued: float
    unmapped: float
    taken: float
    """What the job took from the machine. Where there is no PSS, USS or else RSS stands in."""
    at_least: float
    """What it is sure to have taken. A sum of RSS would count shared pages again and again."""


def total(sample: Sample) -> Total:
    """Add up the memory in a sample."""
    processes = figures_in(sample).values()
    unmapped = sample.get("unmapped", 0)
    uss = sum(process.uss or 0 for process in processes)
    taken = sum(process.pss or process.uss or process.rss for process in processes) + unmapped
    has_pss = all(process.pss is not None for process in processes)
    return Total(
        rss=sum(process.rss for process in processes),
        pss=sum(process.pss or 0 for process in processes),
        uss=uss,
        anonymous=sum(process.anonymous or 0 for process in processes),
        queued=sample.get("queued", 0),
        unmapped=unmapped,
        taken=taken,
        at_least=taken if has_pss else max(uss, *(process.rss for process in processes)),
    )


@dataclass(eq=False)
class Run:
    """Every table is computed from this."""

    meta: Meta
    events: list[dict[str, Any]] = field(default_factory=list)
    memory: list[Sample] = field(default_factory=list)
    output: str = ""
    script: str = ""
    """The text that ran. A watched script's is never kept, and an early release's runs have none."""
    salt: bytes = field(default=b"", repr=False)
    """That of the run's digests. Only the process that made the run has it."""

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "salt": b""}

    @property
    def id(self) -> str:
        return self.meta["run_id"]

    @property
    def watched(self) -> bool:
        return self.meta["mode"] == "watch"

    @property
    def only_summary(self) -> bool:
        return self.meta["mode"] == "summary"

    @property
    def machines(self) -> list[Machine]:
        """One for each node."""
        return self.meta.get("nodes", [self.meta["machine"]])

    @property
    def host_cores(self) -> list[int]:
        """For each node, the cores that the whole job has on its host. Several may be on one."""
        return self.meta.get("nodes_host_cores", [machine["cores"] for machine in self.machines])

    @property
    def gpus_before(self) -> list[Reading]:
        """What NVML said on each node as the run began."""
        return self.meta.get("nodes_gpu_before", [self.meta["gpu_before"]] * len(self.machines))

    @property
    def stopped_at(self) -> float:
        """When the job was asked to stop, which is infinity if it never was."""
        return self.meta["began"] + self.meta.get("stopped_s", math.inf)

    def lacks(self, what: Lack) -> bool:
        """Return whether the run is from a release that did not record something."""
        return what in self.meta.get("lacks", ())

    def memory_limit(self, node: int = 0) -> MemoryLimit:
        """Return what the job was allowed to take on a node: a cgroup's or Slurm's limit, or all."""
        if limit := self.meta.get("memory_limit"):
            return MemoryLimit(*limit)
        gib = self.machines[node]["memory_gib"]
        return MemoryLimit(1024 * gib, f"the machine's {gib:g} GiB")


def new_run_id() -> str:
    return f"run-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}"


def typed(record: object, kind: type[T], place: object) -> T:
    """Return a record as an object of its declared type. `place` names it if it does not fit."""
    try:
        return msgspec.convert(record, kind, strict=False)
    except msgspec.ValidationError as error:
        raise damaged(place, f"a record is off ({error})") from None


def checked(record: object, kind: type[T], place: object) -> T:
    """Return the record itself, with any keys that a later release has added, if it fits its type."""
    typed(record, kind, place)
    return cast(T, record)


def damaged(place: object, problem: str) -> Unreadable:
    return Unreadable(
        f"{place} is damaged: {problem}. Restore it from a copy, or move its run's folder away to "
        "load the other runs."
    )
