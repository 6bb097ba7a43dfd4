"""Runs a learner's `train` with a slow upload: `uploading.py FILE RESULT`, under torchrun."""

import importlib
import json
import os
import sys
import time
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_post_hook

STEPS = 6


def main(file: str, result: str) -> None:
    sys.path.insert(0, os.path.dirname(os.path.abspath(file)))
    train = importlib.import_module(Path(file).stem).train
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1))
    after_each_step = []
    uploads: list[dict[str, bool]] = []
    register_optimizer_step_post_hook(
        lambda *_: after_each_step.append(model.module.weight.detach().clone())
    )

    def upload(step: int, weights: Any) -> None:
        """Last until the next step is done, which it cannot be if this runs in the training loop."""
        needed = min(step + 2, STEPS)
        deadline = time.time() + (0.2 if any(u["held_up"] for u in uploads) else 5)
        while len(after_each_step) < needed and time.time() < deadline:
            time.sleep(0.005)
        held_up = len(after_each_step) < needed
        time.sleep(0.1)
        uploads.append({"held_up": held_up, "is_of_its_step": weights.equal(after_each_step[step])})

    train(model, torch.rand(STEPS, 4, 8), upload)
    found = {"steps": len(after_each_step), "uploads": uploads[:]}
    Path(f"{result}-{dist.get_rank()}").write_text(json.dumps(found))


if __name__ == "__main__":
    dist.init_process_group("gloo")
    main(*sys.argv[1:])
    dist.barrier()
    os._exit(0)  # A thread of gloo's that is still tidying up can abort Python's usual exit.
