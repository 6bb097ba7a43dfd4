"""A stream is split by rank and then prepared by Accelerate, which splits it again, so half of the
rows are never read.

After https://github.com/huggingface/accelerate/issues/3547
"""

import sys
import tempfile

import numpy as np
import torch
from accelerate import Accelerator, DataLoaderConfiguration
from accelerate.utils import gather_object
from datasets import IterableDataset
from torch.utils.data import DataLoader


def read_rows(files):
    for file in files:
        for row in np.load(file):
            yield {"id": int(row[0]), "x": row[1:]}


if __name__ == "__main__":
    accelerator = Accelerator(
        cpu=True, dataloader_config=DataLoaderConfiguration(dispatch_batches=False)
    )
    with tempfile.TemporaryDirectory() as folder:
        table = np.c_[np.arange(640), np.random.default_rng(0).random((640, 16))].astype("float32")
        files = [f"{folder}/{n}.npy" for n in range(8)]
        for file, part in zip(files, np.split(table, 8), strict=True):
            np.save(file, part)
        stream = IterableDataset.from_generator(read_rows, gen_kwargs={"files": files}).with_format(
            "torch"
        )
        if "--fixed" not in sys.argv:
            stream = stream.shard(accelerator.num_processes, accelerator.process_index)
        model = torch.nn.Linear(16, 1)
        model, optimizer, loader = accelerator.prepare(
            model, torch.optim.SGD(model.parameters(), 0.01), DataLoader(stream, 8)
        )
        for epoch in range(2):
            seen = []
            for batch in loader:
                optimizer.zero_grad()
                accelerator.backward(model(batch["x"]).square().mean())
                optimizer.step()
                seen += batch["id"].tolist()
        accelerator.print(f"symptom: an epoch covered {len(set(gather_object(seen)))} of 640 rows")
    accelerator.end_training()

# case: {"finding": "missing-samples", "names": "prepare", "launcher": "torchrun with a port", "needs": ["accelerate", "datasets"]}
