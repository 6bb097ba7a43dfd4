"""Runs a learner's `train` with a slow upload."""

import time
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

STEPS = 6


def main(learners: Any) -> Any:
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

    learners.train(model, torch.rand(STEPS, 4, 8), upload)
    return {"steps": len(after_each_step), "uploads": uploads[:]}
