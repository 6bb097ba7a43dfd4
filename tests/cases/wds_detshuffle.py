"""WebDataset's detshuffle counts epochs inside workers that are thrown away, so every epoch has the
first one's order.

After https://github.com/webdataset/webdataset/issues/172
"""

import sys
import tempfile

import numpy as np
import torch
import webdataset as wds
from torch import nn
from torch.utils.data import DataLoader

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        with wds.ShardWriter(f"{folder}/pairs-%03d.tar", maxcount=100, verbose=0) as sink:
            for i in range(800):
                sink.write(
                    {
                        "__key__": f"{i:05d}",
                        "npy": np.random.default_rng(i).random(24, dtype=np.float32),
                        "cls": i % 4,
                    }
                )
        pairs = wds.DataPipeline(
            wds.SimpleShardList(folder + "/pairs-{000..007}.tar"),
            wds.detshuffle(8, 8, seed=3),
            wds.split_by_worker,
            wds.tarfile_to_samples(),
            wds.detshuffle(200, 100, seed=3),
            wds.decode(),
            wds.to_tuple("__key__", "npy", "cls"),
        )
        loader = DataLoader(pairs, 20, num_workers=2, persistent_workers="--fixed" in sys.argv)
        model = nn.Linear(24, 4)
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        orders = set()
        for epoch in range(4):
            order = []
            for keys, features, label in loader:
                optimizer.zero_grad()
                nn.functional.cross_entropy(model(features), label).backward()
                optimizer.step()
                order += keys
            orders.add(tuple(order))
        print(f"symptom: {len(orders)} distinct orders in 4 epochs")

# case: {"finding": "same-order-every-epoch", "names": "persistent_workers", "needs": ["webdataset"]}
