"""Two ranks that meet in several ways: `lockstep.py WAY`. Each saves what its own timer says.

A call that returns at once, followed by a spin, is how a collective looks to the host under NCCL.
"""

import contextlib
import json
import os
import sys
import threading
import time
from pathlib import Path

import group
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler

WAY = sys.argv[1]
STEPS = 40
waited_s = 0.0


class Rows:
    def __len__(self) -> int:
        return 2 * STEPS

    def __getitem__(self, index: int) -> torch.Tensor:
        if WAY == "slow disk":
            time.sleep(0.1 if rank else 0.005)
        is_long = WAY == "by turns" and index % 4 in (0, 3)
        return torch.rand(64 if is_long else 8, 4)


@contextlib.contextmanager
def timed():
    global waited_s
    began = time.perf_counter()
    yield
    waited_s += time.perf_counter() - began


def spin(work) -> None:
    with timed():
        while not work.is_completed():
            pass


def write_a_summary() -> None:
    time.sleep(0.1)


def step(number: int, rows: torch.Tensor) -> None:
    time.sleep(0.004 * len(rows) if WAY == "by turns" else 0.04)
    if WAY in ("returns at once", "runs ahead", "aborted"):
        if WAY == "aborted" and number == 20 and rank == 0:
            threading.Timer(9, os.abort).start()  # As NCCL's watchdog does.
            spin(dist.all_reduce(torch.ones(1), group=metrics, async_op=True))
        work = dist.all_reduce(torch.ones(1), async_op=True)
        if WAY != "runs ahead" or number % 10 == 9:
            spin(work)
    else:
        accumulates = WAY == "no_sync" and number % 4 < 3
        with model.no_sync() if accumulates else contextlib.nullcontext(), timed():
            model(rows).sum().backward()
    if rank == 0 and WAY not in ("slow disk", "by turns", "balanced", "aborted"):
        write_a_summary()


if __name__ == "__main__":
    torch.set_num_threads(1)
    rank = group.join()
    metrics = dist.new_group()
    layer = torch.nn.BatchNorm1d(4) if WAY == "buffers" else torch.nn.Linear(4, 1)
    model = torch.nn.parallel.DistributedDataParallel(layer)
    loader = DataLoader(Rows(), None, sampler=DistributedSampler(Rows(), shuffle=False))
    began = time.perf_counter()
    for number, rows in enumerate(loader):
        step(number, rows)
    Path(f"share-{rank}").write_text(json.dumps(waited_s / (time.perf_counter() - began)))
    dist.barrier()
    dist.destroy_process_group()
