"""There is one WebDataset shard for two ranks, so rank 1 gets no batch and rank 0 waits for its
gradients.

After https://github.com/webdataset/webdataset/issues/188
"""

import sys
import tempfile
from datetime import timedelta

import numpy as np
import torch
import torch.distributed as dist
import webdataset as wds
from torch import nn
from torch.utils.data import DataLoader


def write_shards(folder, per_shard):
    with wds.ShardWriter(f"{folder}/speech-%03d.tar", maxcount=per_shard, verbose=0) as sink:
        for i in range(400):
            sink.write(
                {
                    "__key__": f"utt{i:04d}",
                    "npy": np.random.default_rng(i).random(40, dtype=np.float32),
                    "cls": i % 4,
                }
            )
    return [f"{folder}/speech-{n:03d}.tar" for n in range(-(-400 // per_shard))]


if __name__ == "__main__":
    dist.init_process_group("gloo", timeout=timedelta(days=365))
    with tempfile.TemporaryDirectory() as folder:
        shards = write_shards(folder, 100 if "--fixed" in sys.argv else 1000)
        speech = wds.DataPipeline(
            wds.SimpleShardList(shards),
            wds.split_by_node,
            wds.split_by_worker,
            wds.tarfile_to_samples(),
            wds.decode(),
            wds.to_tuple("npy", "cls"),
        )
        loader = DataLoader(speech, 10, num_workers=2)
        model = nn.parallel.DistributedDataParallel(nn.Linear(40, 4))
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for epoch in range(2):
            steps = 0
            for features, language in loader:
                optimizer.zero_grad()
                nn.functional.cross_entropy(model(features), language).backward()
                optimizer.step()
                steps += 1
            print(
                f"symptom: rank {dist.get_rank()} made {steps} steps in epoch {epoch}", flush=True
            )
            dist.barrier()
    print("finished")
    dist.destroy_process_group()

# case: {"finding": "uneven-batches", "names": "shard", "launcher": "torchrun with a port", "seconds": 45, "needs": ["webdataset"], "may_add": ["hang"]}
