"""Each rank's storage stalls now and then, at other steps. No rank waits much, but DDP waits for all."""

import sys
import time

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler

STALL_S = 0.005 if "--fixed" in sys.argv else 2.2


class Rows:
    def __len__(self):
        return 2 * 160

    def __getitem__(self, index):
        step, rank = divmod(index, 2)
        time.sleep(STALL_S if step % 80 == 10 + 40 * rank else 0.005)
        return torch.ones(4)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    model, data = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1)), Rows()
    loader = DataLoader(data, 1, sampler=DistributedSampler(data, shuffle=False), num_workers=1)
    began = time.perf_counter()
    for rows in loader:
        time.sleep(0.07)
        model(rows).sum().backward()
    print(f"symptom: the loop took {time.perf_counter() - began:.1f} s")
    dist.destroy_process_group()

# case: {"finding": "loader-bottleneck", "names": "stalls_in_turn.py:19", "launcher": "torchrun with a port"}
