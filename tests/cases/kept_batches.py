"""Every batch that is kept holds a shared-memory descriptor open."""

import resource
import sys

import torch
from torch.utils.data import DataLoader, TensorDataset

if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    labels = []
    for (batch,) in DataLoader(TensorDataset(torch.arange(2_000)), 2, num_workers=1, timeout=20):
        labels.append(batch.clone() if "--fixed" in sys.argv else batch)
    print(f"symptom: none, {len(labels)} batches kept")

# case: {"finding": "too-many-open-files", "names": "256"}
