"""A script to watch: steps of a fixed amount of time. It prints its own speed and memory as JSON.

steady_steps.py SAMPLES BATCH_SIZE STEP_S EPOCHS [READ_S]

Its worker computes for READ_S on each batch. Under torchrun, each step also trains a model under DDP.
"""

import json
import os
import sys
import time

import psutil
import torch
from torch.utils.data import DataLoader


def read(rows):
    until = time.perf_counter() + read_s
    while time.perf_counter() < until:
        sum(rows)
    return len(rows)


samples, batch_size, step_s, epochs, read_s = (float(word) for word in [*sys.argv[1:], 0][:5])
model = None
if os.environ.get("WORLD_SIZE", "1") != "1":
    torch.distributed.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1))
loader = DataLoader(
    range(int(samples)),
    int(batch_size),
    shuffle=False,
    num_workers=1,
    multiprocessing_context="fork",
    collate_fn=read if read_s else len,
)
began, steps = time.perf_counter(), 0
for _ in range(int(epochs)):
    for _ in loader:
        until = time.perf_counter() + step_s
        while time.perf_counter() < until:
            torch.ones(8).sum()
        if model:
            model(torch.ones(8)).sum().backward()
        steps += 1
        if steps == len(loader):
            uss = [
                p.memory_full_info().uss / 2**20
                for p in (psutil.Process(), *psutil.Process().children())
            ]
if os.environ.get("RANK", "0") == "0":
    print(json.dumps({"steps_per_s": steps / (time.perf_counter() - began), "uss": uss}))
if model:
    torch.distributed.destroy_process_group()
