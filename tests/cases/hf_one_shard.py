"""A Hugging Face stream has one shard, so one of four workers fetches every clip and three stop at
once.

After https://github.com/hiyouga/LlamaFactory/pull/7530
"""

import sys
import time

import numpy as np
import torch
from datasets import Dataset
from torch import nn
from torch.utils.data import DataLoader


def fetch_clip(row):
    time.sleep(0.008)  # Stands for network storage.
    return {"clip": np.random.default_rng(row["clip_id"]).random(64, dtype=np.float32)}


if __name__ == "__main__":
    torch.set_num_threads(1)
    index = Dataset.from_dict({"clip_id": list(range(640))})
    stream = (
        index.to_iterable_dataset(num_shards=4)
        if "--fixed" in sys.argv
        else index.to_iterable_dataset()
    )
    loader = DataLoader(stream.map(fetch_clip).with_format("torch"), 8, num_workers=4)
    model = nn.Linear(64, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    began = time.perf_counter()
    for epoch in range(2):
        for batch in loader:
            optimizer.zero_grad()
            model(batch["clip"]).square().mean().backward()
            optimizer.step()
            time.sleep(0.02)  # Stands for the accelerator's part of the step.
    print(f"symptom: {1280 / (time.perf_counter() - began):.0f} clips a second with 4 workers")

# case: {"finding": "idle-workers", "names": "shard", "needs": ["datasets"], "may_add": ["loader-bottleneck"]}
