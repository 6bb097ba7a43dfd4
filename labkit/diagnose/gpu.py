"""Findings about processes that are on a GPU and need not be."""

from collections.abc import Iterator

from labkit.diagnose.evidence import Evidence, Finding, Record, grouped
from labkit.words import counted

LESSON = "05_workers_on_the_gpu"
_FIXES = {
    "imported a module again": "Keep that value on the CPU, or move the line into the training function.",
    "unpickled a CUDA tensor": "Keep that tensor out of the dataset and the collate object, or on the CPU.",
    "its own code": "Return CPU tensors from workers, and move each batch in the training loop. "
    "To pin batches, give the DataLoader pin_memory=True.",
    None: "Look in the dataset, collate_fn, worker_init_fn and the modules that they import for "
    "pinned tensors, CUDA streams and other GPU libraries, such as CuPy. Move that work to the "
    "training loop. To pin batches, give the DataLoader pin_memory=True.",
}


def _stand_in(evidence: Evidence) -> str:
    return " (Stand-in device.)" if evidence.rows("summary")[0].device_used == "stand-in" else ""


def cuda_in_worker(evidence: Evidence) -> Iterator[Finding]:
    """Workers that have a context, or that failed to get one. A call alone proves neither."""
    workers = evidence.rows("processes", role="worker")
    loaders = {loader.loader: loader.where for loader in evidence.rows("loaders")}
    touched = [worker for worker in workers if worker.cuda_outcome not in (None, "no context")]
    for alike in grouped(touched, "cuda_where", "cuda_outcome", "loader"):
        first = alike[0]
        who = counted(len({(worker.rank, worker.worker) for worker in alike}), "worker")
        did = "used CUDA, at a line that was not traced"
        if first.cuda_cause:
            did = first.cuda_cause.replace("its own code", "called CUDA")
            did += f" at {first.cuda_where}" if first.cuda_where else ""
        yield Finding(
            "cuda-in-worker",
            "note" if first.cuda_outcome == "caught error" else "problem",
            f"{who} {did}. {_outcome(alike)}{_stand_in(evidence)}",
            first.cuda_where or loaders.get(first.loader),
            _FIXES[first.cuda_cause],
            LESSON,
        )


def _outcome(workers: list[Record]) -> str:
    if workers[0].cuda_outcome == "error":
        return "The attempt failed."
    if workers[0].cuda_outcome == "caught error":
        return (
            "The attempt failed, and the script went on. Where it succeeds, it can cost a context."
        )
    sizes = [worker.gpu_mib for worker in workers if worker.gpu_mib]
    return f"Each holds {max(sizes):,.0f} MiB of GPU memory." if sizes else "Each gets a context."


def stray_context(evidence: Evidence) -> Iterator[Finding]:
    for strays in grouped(evidence.rows("gpus", stray=True), "cuda_where"):
        ranks = ", ".join(str(stray.rank) for stray in strays)
        size = sum(stray.gpu_mib or 0 for stray in strays)
        yield Finding(
            "stray-gpu-context",
            "problem",
            f"Rank {ranks} trains on another GPU but also has a context on GPU 0"
            f"{f', which takes {size:,.0f} MiB' if size else ''}.{_stand_in(evidence)}",
            strays[0].cuda_where,
            "Call torch.cuda.set_device(local_rank) before any CUDA work, also if you use .to(rank): "
            "pinning uses the current device. Give torch.load a map_location.",
            LESSON,
        )
