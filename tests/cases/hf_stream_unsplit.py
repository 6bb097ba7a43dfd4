"""Both ranks stream the whole of a Hugging Face dataset, because nothing splits it between them.

After https://github.com/Smith42/astroPT/pull/64
"""

import os
import sys
import tempfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
import torch.distributed as dist
from datasets import load_dataset
from datasets.distributed import split_dataset_by_node
from torch import nn
from torch.utils.data import DataLoader

if __name__ == "__main__":
    dist.init_process_group("gloo")
    with tempfile.TemporaryDirectory() as folder:
        for part in range(4):
            rows = {
                "id": np.arange(200) + 200 * part,
                "flux": np.random.default_rng(part).random((200, 16)).tolist(),
            }
            pq.write_table(pa.table(rows), os.path.join(folder, f"part{part}.parquet"))
        stream = load_dataset(
            "parquet",
            data_files=f"{folder}/*.parquet",
            split="train",
            streaming=True,
            cache_dir=folder,
        )
        if "--fixed" in sys.argv:
            stream = split_dataset_by_node(stream, dist.get_rank(), dist.get_world_size())
        loader = DataLoader(stream.with_format("torch"), 20, num_workers=2)
        model = nn.parallel.DistributedDataParallel(nn.Linear(16, 1))
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        seen = set()
        for epoch in range(2):
            for batch in loader:
                optimizer.zero_grad()
                model(batch["flux"]).square().mean().backward()
                optimizer.step()
                seen.update(batch["id"].tolist())
    everyone = [None, None]
    dist.all_gather_object(everyone, seen)
    if dist.get_rank() == 0:
        print(
            f"symptom: {len(everyone[0] & everyone[1])} of 800 rows were trained on by both ranks"
        )
    dist.destroy_process_group()

# case: {"finding": "duplicate-samples", "names": "split_dataset_by_node", "launcher": "torchrun with a port", "needs": ["datasets"]}
