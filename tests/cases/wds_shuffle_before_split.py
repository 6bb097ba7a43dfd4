"""Each rank and worker shuffles the shard list its own way before taking its share, so some shards are
read twice.

After https://github.com/webdataset/webdataset/issues/233
"""

import sys
import tempfile

import numpy as np
import torch
import torch.distributed as dist
import webdataset as wds

if __name__ == "__main__":
    dist.init_process_group("gloo")
    with tempfile.TemporaryDirectory() as folder:
        with wds.ShardWriter(f"{folder}/train-%02d.tar", maxcount=32, verbose=0) as writer:
            for n, row in enumerate(np.random.default_rng(0).random((768, 16), dtype=np.float32)):
                writer.write({"__key__": f"{n:04d}", "npy": row})
        pipeline = wds.DataPipeline(
            wds.SimpleShardList(folder + "/train-{00..23}.tar"),
            wds.detshuffle(100, seed=5) if "--fixed" in sys.argv else wds.shuffle(100),
            wds.split_by_node,
            wds.split_by_worker,
            wds.tarfile_to_samples(),
            wds.shuffle(64),
            wds.decode(),
            wds.to_tuple("__key__", "npy"),
        )
        loader = torch.utils.data.DataLoader(pipeline, 8, num_workers=2, persistent_workers=True)
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(16, 1))
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for epoch in range(2):
            seen = []
            for keys, rows in loader:
                optimizer.zero_grad()
                model(rows).square().mean().backward()
                optimizer.step()
                seen += keys
        both = [None, None]
        dist.all_gather_object(both, seen)
        print(
            f"symptom: {len(set(both[0] + both[1]))} different samples among the epoch's {len(both[0] + both[1])}"
        )
    dist.destroy_process_group()

# case: {"finding": "duplicate-samples", "names": "shuffle", "launcher": "torchrun with a port", "needs": ["webdataset"]}
