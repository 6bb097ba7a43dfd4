"""Healthy. Accelerate reads a stream on rank 0 and deals the batches out; other ranks only prefetch."""

import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader, IterableDataset, get_worker_info


class Counter(IterableDataset):
    def __iter__(self):
        worker = get_worker_info()
        return (torch.tensor([float(n)]) for n in range(worker.id, 400, worker.num_workers))


if __name__ == "__main__":
    accelerator = Accelerator(cpu=True)
    model, loader = accelerator.prepare(
        torch.nn.Linear(1, 1), DataLoader(Counter(), 10, num_workers=2)
    )
    seen = []
    for batch in loader:
        accelerator.backward(model(batch).mean())
        seen.append(batch)
    everyone = accelerator.gather(torch.cat(seen))
    accelerator.print(f"{len(everyone)} samples, {len(everyone.unique())} distinct")
