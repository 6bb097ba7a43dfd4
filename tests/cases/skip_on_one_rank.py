"""A rank skips the backward pass of a batch that has nothing to learn from, and the other rank waits
for its gradients.

After https://github.com/NVIDIA-NeMo/Automodel/pull/2468
"""

import sys
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

if __name__ == "__main__":
    dist.init_process_group("gloo", timeout=timedelta(days=365))
    torch.manual_seed(0)
    turns = TensorDataset(torch.rand(400, 16), torch.randint(1, 40, (400,)))
    sampler = DistributedSampler(turns)
    loader = DataLoader(turns, 2, sampler=sampler, num_workers=1)
    model = nn.parallel.DistributedDataParallel(nn.Linear(16, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for epoch in range(2):
        sampler.set_epoch(epoch)
        steps = 0
        for rows, lengths in loader:
            long_enough = lengths >= 10
            usable = long_enough.any().int()
            if "--fixed" in sys.argv:
                dist.all_reduce(usable, dist.ReduceOp.MIN)
            if not usable:
                continue
            optimizer.zero_grad()
            model(rows[long_enough]).square().mean().backward()
            optimizer.step()
            steps += 1
        print(f"symptom: rank {dist.get_rank()} made {steps} steps in epoch {epoch}", flush=True)
        dist.barrier()
    print("finished")
    dist.destroy_process_group()

# case: {"finding": "hang", "names": "backward passes", "launcher": "torchrun with a port", "seconds": 15}
