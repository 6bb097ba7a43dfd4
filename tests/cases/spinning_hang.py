"""Rank 0 alone reduces a metric. As under NCCL, each call returns at once, and the rank then spins on
a core.
"""

import sys
import time
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader


def item(work):
    """Stands for Tensor.item(), which waits for the GPU."""
    while not work.is_completed():
        pass


if __name__ == "__main__":
    dist.init_process_group("gloo", timeout=timedelta(days=1))
    metrics, model = dist.new_group(timeout=timedelta(days=1)), torch.nn.Linear(1, 1)
    for step, rows in enumerate(DataLoader(torch.rand(100, 1) + dist.get_rank(), 1)):
        loss = model(rows).sum()
        loss.backward()
        time.sleep(0.01)
        if step == 50 and (dist.get_rank() == 0 or "--fixed" in sys.argv):
            item(dist.all_reduce(torch.ones(1), group=metrics, async_op=True))
        item(dist.all_reduce(loss.detach(), async_op=True))
    dist.destroy_process_group()

# case: {"finding": "hang", "names": "spinning_hang.py:28", "launcher": "torchrun with a port", "seconds": 15}
