"""Refuses an experiment that cannot run here, before anything starts."""

import ast
import importlib.util
import json
import os
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

from labkit import host
from labkit.errors import (
    DiskFull,
    InvalidSyntax,
    InvalidValue,
    NotFound,
    Unavailable,
)
from labkit.experiment import DATASETS, SETTINGS, Experiment
from labkit.host import gpu, machine
from labkit.text import nearest

LIMITS = {"ranks": 64, "num_workers": 128, "samples": 100_000_000, "sweep_runs": 2000}
NOT_FOR_OWN_LOADERS = (
    *("samples", "latency_s", "model_width", "augment", "feed", "moves_batches", "join"),
    *("cuda_trigger", "garbage", "preload_torch"),
)
RESERVE_MIB = 200  # Kept free, so that the out-of-memory killer has no reason to pick Jupyter.
# Rough private bytes per sample, used only to refuse what is far too large. `forecast` measures.
_SAMPLE_BYTES = {"arrays": 420, "dicts": 2300, "strings": 230, "flat": 290, "tensor": 290}


def check_count(name: str, count: int) -> None:
    variable = f"LABKIT_MAX_{name.upper()}"
    limit = _number(variable) or LIMITS[name]
    if count > limit:
        raise InvalidValue(
            f"{name}={count:,} is above the limit of {limit:,.0f}. Lower it, or raise the limit "
            f"with the environment variable {variable}."
        )


def budget() -> tuple[float, str]:
    """The MiB that a run may take, and where that figure comes from."""
    if chosen := _number("LABKIT_MEMORY_MIB"):
        return chosen, "set by LABKIT_MEMORY_MIB"
    free, limit = machine.free_memory()
    return free - RESERVE_MIB, f"what is free of {limit}"


def _method(e: Experiment) -> str:
    chosen = e.start_method or {"spawn": "spawn", "warm": "fork"}.get(e.launcher)
    return chosen or host.system.start_methods()[0]


def workers_import(e: Experiment) -> bool:
    """Whether each worker imports torch for itself."""
    return _method(e) == "spawn" or (_method(e) == "forkserver" and not e.preload_torch)


def estimate_mib(experiment: Experiment) -> float:
    """A low estimate of a job's total memory, from its settings alone."""
    e = experiment
    loaders = 1 if e.feed == "producer" else e.world_size
    method = _method(e)
    data = e.samples * _SAMPLE_BYTES.get(e.dataset, 0) / host.MIB
    copied = {"dicts": 0.7, "strings": 0.7, "arrays": 0.1} if method == "fork" else {"tensor": 0}
    worker = (140 if workers_import(e) else 10) + data * copied.get(e.dataset, method != "fork")
    model = 3 * 4 * e.model_width**2 / host.MIB
    rank = (50 if e.launcher == "warm" else 200) + model
    indices = e.samples * 40 / host.MIB * (e.dataset != "stream")
    processes = 200 + indices + e.world_size * rank + loaders * (data + e.num_workers * worker)
    return processes + queued_mib(e)


def batches_in_flight(workers: int, prefetch_factor: int) -> int:
    """Every queue full, and the batch that the rank is working on."""
    return workers * prefetch_factor + 1 if workers else 0


def queued_mib(e: Experiment) -> float:
    """The batches in shared memory when every queue is full. Those of your own loader are unknown."""
    size = 0 if e.has_own_loader else 3 * 96 * 96 * 4 if e.dataset == "photos" else 60 * 2
    batches = batches_in_flight(e.num_workers, e.prefetch_factor)
    loaders = 1 if e.feed == "producer" else e.world_size
    share = e.samples if e.split == "none" else e.samples / loaders
    return loaders * min(batches * e.batch_size, share) * size / host.MIB


def check(experiment: Experiment) -> None:
    for name in ("ranks", "num_workers", "samples"):
        check_count(name, getattr(experiment, name))
    dataset_file(experiment)
    if experiment.has_own_loader:
        _check_own_loader(experiment)
    _check_platform(experiment)
    check_memory([experiment])
    _check_resources(experiment)


def check_memory(experiments: list[Experiment]) -> None:
    needed, (allowed, source) = sum(map(estimate_mib, experiments)), budget()
    if needed > allowed:
        raise Unavailable(
            f"This needs about {needed:,.0f} MiB of memory, and the limit is {allowed:,.0f} MiB "
            f"({source}). Lower num_workers, ranks or samples, or set LABKIT_MEMORY_MIB to "
            "another limit. labkit.forecast(experiment) predicts the cost without running it."
        )


def dataset_file(experiment: Experiment) -> Path | None:
    """The file of a learner's dataset, checked without running it. None for a built-in one."""
    if experiment.dataset in DATASETS or experiment.has_own_loader:
        return None
    path, _, name = experiment.dataset.rpartition(":")
    file = Path(path).expanduser().absolute()
    if not file.is_file():
        raise NotFound(f"The dataset file {path} does not exist in {Path.cwd()}.")
    if "." in file.stem or file.stem in {*sys.stdlib_module_names, "torch", "numpy", "labkit"}:
        raise InvalidValue(f"{file.name} cannot be imported under that name. Rename the file.")
    tree = parsed(file.read_bytes(), file.name)
    defined = {n.name for n in ast.walk(tree) if isinstance(n, ast.ClassDef | ast.FunctionDef)}
    imported = {n.asname or n.name for n in ast.walk(tree) if isinstance(n, ast.alias)}
    assigned = {n.id for n in ast.walk(tree) if isinstance(n, ast.Name)}
    if name not in defined | imported | assigned and "*" not in imported:
        public = sorted(known for known in defined if not known.startswith("_"))
        raise InvalidValue(f"{file.name} does not define {name}. {nearest(name, public)}")
    # Python would reuse the compiled file after an edit of the same length in the same second.
    if os.access(cached := importlib.util.cache_from_source(str(file)), os.W_OK):
        Path(cached).unlink(missing_ok=True)
    return file


def about_packed(experiment: Experiment) -> dict[str, Any]:
    try:
        return json.loads(Path(experiment.dataset, "about").read_text())
    except OSError:
        name = Path(experiment.dataset).name
        raise NotFound(f"{name} stood for a DataLoader. Give that loader itself.") from None


def _check_own_loader(e: Experiment) -> None:
    if about_packed(e)["batches_itself"] and e.batch_size != 1:
        raise InvalidValue("This loader has no batch_size to change. Build another loader instead.")
    for name in NOT_FOR_OWN_LOADERS:
        if getattr(e, name) != SETTINGS[name].default:
            raise InvalidValue(
                f"{name} belongs to the built-in datasets and model, so it cannot change your own "
                "loader. Leave it out."
            )
    if e.ranks != e.world_size:
        raise InvalidValue(f'launcher="python" runs one rank, not {e.ranks}. Add launcher="spawn".')


def parsed(source: str | bytes, name: str) -> ast.Module:
    try:
        return ast.parse(source, name)
    except SyntaxError as error:
        raise InvalidSyntax(*error.args) from None


def _number(variable: str) -> float | None:
    try:
        return float(os.environ[variable]) if os.environ.get(variable) else None
    except ValueError:
        raise InvalidValue(f"{variable}={os.environ[variable]!r} must be a plain number.") from None


def _check_platform(experiment: Experiment) -> None:
    if experiment.num_workers and experiment.start_method not in (
        None,
        *host.system.start_methods(),
    ):
        raise Unavailable(
            f'start_method="{experiment.start_method}" does not exist on {host.system.name}. Use '
            '"spawn", or look at a recorded run with labkit.recorded("start-methods").'
        )
    if experiment.launcher == "warm" and not host.system.can_warm:
        raise Unavailable(f'launcher="warm" is not safe on {host.system.name}. Use "spawn".')
    if experiment.device == "cuda" and (reason := gpu.why_no_cuda()):
        raise Unavailable(f'device="cuda" cannot run here: {reason}. Use "stand-in" or "auto".')
    sent = experiment.feed == "producer" and experiment.moves_batches == "producer"
    sent = sent or (experiment.cuda_trigger == "dataset" and experiment.num_workers > 0)
    on_gpu = experiment.device == "cuda" or (experiment.device == "auto" and not gpu.why_no_cuda())
    if sent and on_gpu and not host.system.shares_cuda_tensors:
        raise Unavailable(
            f'{host.system.name} cannot send a CUDA tensor to another process. Use device="stand-in".'
        )


def check_shared_memory(needed: float) -> None:
    free = host.system.free_shared_memory_mib()
    if free is not None and needed > free:
        raise Unavailable(
            f"Batches in flight need about {needed:,.1f} MiB of shared memory, and /dev/shm has "
            f"{free:,.1f} MiB free. Lower num_workers or batch_size, or enlarge it (in Docker: "
            "--shm-size=2g)."
        )


def _check_resources(e: Experiment) -> None:
    check_shared_memory(queued_mib(e))
    descriptors, limit = 30 + e.world_size + 5 * e.num_workers, host.system.open_file_limit()
    if limit is not None and 0 < limit < descriptors:
        raise Unavailable(
            f"A rank needs about {descriptors} open files, and the limit is {limit}. Raise it with "
            "`ulimit -n 4096` before starting, or lower num_workers."
        )


def check_disk(folder: Path | None) -> None:
    for place, fix in ((tempfile.gettempdir(), "set TMPDIR to"), (folder, "save the runs on")):
        if place is not None and (free := shutil.disk_usage(place).free / host.MIB) < 2:
            raise DiskFull(
                f"The disk of {place} is full ({free:.1f} MiB free). Free some space, or {fix} "
                "another disk."
            )
