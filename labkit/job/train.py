"""The training script: `python -m labkit.job.train SETTINGS_AS_JSON STORE_FILE`."""

import contextlib
import json
import os
import sys
import time
import warnings
from typing import Any

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from labkit.experiment import Experiment
from labkit.job import datasets, gpu, loading, packed, producer

INPUTS = 16


@datasets.no_exit()
def train(rank: int, e: Experiment, store: str, queues: list[Any]) -> None:
    warnings.filterwarnings("ignore", "This DataLoader will create")  # More workers than cores.
    torch.set_num_threads(e.threads)
    if e.stray_context:
        gpu.move(torch.zeros(1))  # Before set_device, "cuda" means GPU 0.
    gpu.set_device(rank)
    distributed = e.launcher != "python"
    if distributed:
        # NCCL refuses two ranks on one GPU, and Windows lacks it. Gloo takes CUDA tensors too.
        one_each = gpu.KIND == "cuda" and torch.cuda.device_count() >= e.ranks
        backend = "nccl" if one_each and dist.is_nccl_available() else "gloo"
        dist.init_process_group(
            backend, store=dist.FileStore(store, e.ranks), rank=rank, world_size=e.ranks
        )
    torch.manual_seed(0)
    if e.has_own_loader or e.sleep_s:
        without_a_model(rank, e, queues)
    else:
        with_a_model(rank, e, queues)
    if distributed:
        dist.barrier()
        dist.destroy_process_group()


def without_a_model(rank: int, e: Experiment, queues: list[Any]) -> None:
    """Read every epoch. A step is the learner's function, or a sleep that stands for a GPU's work."""
    loader, step = packed.load(e, rank) if e.has_own_loader else (loader_of(rank, e, queues), None)
    for epoch in range(e.epochs):
        loading.start_epoch(e, loader, epoch)
        if dist.is_initialized():
            dist.barrier()
        for batch in loading.for_a_while(loader, e.read_s):
            if step:
                step(batch)
            if e.sleep_s:
                time.sleep(e.sleep_s)


def loader_of(rank: int, e: Experiment, queues: list[Any]) -> Any:
    if queues:
        return producer.read(queues[rank], lists_sample_ids=e.dataset != "photos")
    return loading.make_loader(e, rank, e.world_size)


def with_a_model(rank: int, e: Experiment, queues: list[Any]) -> None:
    distributed = dist.is_initialized()
    model = model_of(e)
    model = model.cuda() if gpu.KIND == "cuda" else model
    model = DistributedDataParallel(model) if distributed else model
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    loader = loader_of(rank, e, queues)
    may_be_uneven = not queues and (e.split in ("slice", "scatter") or loader.batch_size)

    for epoch in range(e.epochs):
        loading.start_epoch(e, loader, epoch)
        if distributed:
            dist.barrier()
        losses = []
        joins = distributed and ((e.join and may_be_uneven) or e.read_s)
        with model.join() if joins else contextlib.nullcontext():
            for batch in loading.for_a_while(loader, e.read_s):
                optimizer.zero_grad()
                loss = loss_of(model, batch, e)
                loss.backward()  # DDP averages the gradients over the ranks here.
                optimizer.step()
                losses.append(loss.item())
        mean = sum(losses) / len(losses) if losses else float("nan")
        weights = sum(parameter.sum().item() for parameter in model.parameters())
        os.write(1, f"rank {rank} epoch {epoch} loss {mean:.6f} weights {weights:.6f}\n".encode())


def model_of(e: Experiment) -> Any:
    width = e.model_width
    if e.dataset == "photos":
        from labkit.job import photos

        return photos.model(width)
    return nn.Sequential(
        nn.Linear(INPUTS, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 1)
    )


def loss_of(model: nn.Module, batch: Any, e: Experiment) -> torch.Tensor:
    """Return the loss in naming a photo's tint, or the largest of a sentence's first tokens."""
    if e.dataset == "photos":
        images, classes = (gpu.values(gpu.move(part)) for part in batch)
        return nn.functional.cross_entropy(model(images), classes)
    tokens = gpu.values(gpu.move(batch["tokens"]))
    if e.augment == "device":
        tokens = loading.augment(tokens.int())
    inputs = nn.functional.pad(tokens, (0, INPUTS - tokens.shape[1])) / datasets.VOCABULARY
    return nn.functional.mse_loss(model(inputs), inputs.amax(1, keepdim=True))


def main(e: Experiment, store: str) -> None:
    method = "fork" if e.launcher == "warm" else "spawn"
    queues: list[Any] = []
    if e.feed == "producer":
        context: Any = mp.get_context(method)
        queues = [context.Queue(4) for _ in range(e.world_size)]
        finished = context.Event()
        feeder = context.Process(target=producer.produce, args=(e, queues, finished))
        feeder.start()
    if e.launcher == "torchrun":
        train(int(os.environ["RANK"]), e, store, queues)
    elif e.launcher == "python":
        train(0, e, store, queues)
    else:  # With method="spawn", this is torch.multiprocessing.spawn.
        mp.start_processes(train, (e, store, queues), nprocs=e.ranks, start_method=method)
    if queues:
        finished.set()
        feeder.join()


if __name__ == "__main__":
    main(Experiment(**json.loads(sys.argv[1])), sys.argv[2])
