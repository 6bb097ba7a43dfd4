"""The raw record of one run: its metadata, the probe's events and the samples of memory.

These stay the plain JSON that is on disk. The types here say what is in it, and msgspec holds a
saved run to them, so that code which reads a run need not doubt it.
"""

import secrets
import time
from dataclasses import dataclass, field
from typing import Any, Literal, NotRequired, Self, TypedDict, TypeVar, cast

import msgspec

from labkit.errors import Unreadable
from labkit.experiment import completed
from labkit.host.gpu import Reading
from labkit.host.machine import Machine
from labkit.host.memory import Component, Figures

NODE = 2**32  # In a run joined from several nodes, a process is known as node * NODE + pid.
Status = Literal["running", "ok", "failed", "timeout", "cancelled"]
T = TypeVar("T")


class Purpose(TypedDict):
    """What is known of a run before it starts."""

    mode: Literal["experiment", "watch", "summary"]
    """A "summary" is a row of a summary.csv, and has no other key but `run_id` and `summary`."""
    settings: dict[str, Any]
    command: NotRequired[str]
    dataset_digest: NotRequired[str | None]
    device_used: NotRequired[str]
    repeat: NotRequired[int]
    jobs_at_once: NotRequired[int]
    notes: NotRequired[list[str]]


class Meta(Purpose):
    run_id: str
    status: Status
    began: float
    machine: Machine
    memory_gaps: dict[str, str]
    gpu_before: Reading
    labkit: NotRequired[str]
    owner: NotRequired[int]
    """The pid of the process that records the run."""
    memory_limit: NotRequired[tuple[float, str] | None]
    cpus: NotRequired[list[int]]
    """The numbers of the cores that the run may use."""
    # Added as the run ends.
    wall_s: NotRequired[float]
    exit_code: NotRequired[int | None]
    error: NotRequired[str | None]
    load_cores: NotRequired[float]
    """The cores that the job kept busy, on average. The next figure is that of everyone else."""
    other_load_cores: NotRequired[float]
    log_full: NotRequired[bool]
    records: NotRequired[int]
    """How many events and samples there are, so that a file that was cut shows."""
    incomplete: NotRequired[str]
    """Why records are missing."""
    stopped_s: NotRequired[float]
    """When the job was asked to stop, if it was."""
    left_running: NotRequired[list[str]]
    going_on: NotRequired[list[str]]
    """What the command left running, and was still running when labkit stopped waiting."""
    killed: NotRequired[bool]
    """Something was still running at the end of its grace."""
    # Added on loading.
    source: NotRequired[str]
    summary: NotRequired[dict[str, Any]]
    nodes: NotRequired[list[Machine]]
    nodes_host_cores: NotRequired[list[int]]
    nodes_gpu_before: NotRequired[list[Reading]]
    # Added by a lesson.
    recorded: NotRequired[bool]
    step: NotRequired[str]
    told_busy: NotRequired[bool]
    step_digest: NotRequired[str | None]


class Sample(TypedDict):
    """One reading of every process. JSON's keys are text, so a pid is too."""

    t: float
    processes: dict[str, Figures]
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


def taken_mib(sample: Sample) -> float:
    """What the job took from the machine. Where there is no PSS, USS or else RSS stands in."""
    held = sum(pss or uss or rss for rss, pss, uss, _ in sample["processes"].values())
    return held + sample.get("unmapped", 0)


@dataclass(eq=False)
class Run:
    """Every table is computed from this."""

    meta: Meta
    events: list[dict[str, Any]] = field(default_factory=list)
    memory: list[Sample] = field(default_factory=list)
    output: str = ""
    salt: bytes = field(default=b"", repr=False)
    """That of the run's digests. Only the process that made the run has it."""

    @classmethod
    def from_summary(cls, row: dict[str, Any]) -> Self:
        return cls(cast(Meta, up_to_date({"run_id": row["run_id"], "summary": row})))

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "salt": b""}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, meta=up_to_date(state["meta"]))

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


def new_run_id() -> str:
    return f"run-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}"


def up_to_date(meta: dict[str, Any]) -> dict[str, Any]:
    """Metadata from any release, with its mode and with the settings that came later."""
    if "summary" in meta:
        row = meta["summary"]
        if row.get("launcher"):  # An experiment's. In a CSV file, its empty label is no value.
            row = row | completed(row) | {"label": row.get("label") or ""}
        return {**meta, "mode": "summary", "summary": row}
    settings = meta.get("settings")
    if isinstance(settings, dict) and settings and meta.get("mode") != "watch":
        return {"mode": "experiment", **meta, "settings": completed(settings)}
    return {"mode": "watch", **meta}


def typed(record: object, kind: type[T], place: object) -> T:
    """A record as an object of its declared type. `place` names it if it does not fit."""
    try:
        return msgspec.convert(record, kind, strict=False)
    except msgspec.ValidationError as error:
        raise damaged(place, f"a record is off ({error})") from None


def checked(record: object, kind: type[T], place: object) -> T:
    """The record itself, with any keys that a later release has added, if it fits its type."""
    typed(record, kind, place)
    return cast(T, record)


def damaged(place: object, problem: str) -> Unreadable:
    return Unreadable(
        f"{place} is damaged: {problem}. Restore it from a copy, or move its run's folder away to "
        "load the other runs."
    )
