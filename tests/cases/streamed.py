"""Faulty streams of two ranks: `streamed.py LIBRARY FRAMEWORK [--advised]`.

With --advised, each does what its findings' fixes say. Every rank saves the keys of each epoch.
"""

import json
import os
import random
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

LIBRARY, FRAMEWORK, ADVISED = sys.argv[1], sys.argv[2], "--advised" in sys.argv
RANK, WORLD, SAMPLES, EPOCHS = int(os.environ["RANK"]), 2, 320, 2
SPLITS_ITSELF = FRAMEWORK == "accelerate"
SHARDS = (2 if SPLITS_ITSELF else 4) if ADVISED else 1
BY_RANK = ADVISED and not SPLITS_ITSELF
given = [[] for _ in range(EPOCHS)]


class Plain(IterableDataset):
    epoch = 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __iter__(self):
        worker = get_worker_info()
        shards = range(RANK, SHARDS, WORLD) if BY_RANK else range(SHARDS)
        for shard in shards[worker.id :: worker.num_workers]:
            keys = list(range(shard, SAMPLES, SHARDS))
            random.Random(5 + self.epoch * ADVISED).shuffle(keys)
            yield from ({"key": key} for key in keys)


def hugging_face():
    from datasets import Dataset
    from datasets.distributed import split_dataset_by_node

    stream = Dataset.from_dict({"key": range(SAMPLES)}).to_iterable_dataset(num_shards=SHARDS)
    if BY_RANK:
        stream = split_dataset_by_node(stream, RANK, WORLD)
    return stream.shuffle(seed=5, buffer_size=50)


def web():
    import webdataset as wds

    os.makedirs(f"shards-{RANK}", exist_ok=True)
    with wds.ShardWriter(f"shards-{RANK}/%d.tar", maxcount=SAMPLES // SHARDS, verbose=0) as sink:
        for key in range(SAMPLES):
            sink.write({"__key__": str(key), "cls": key})
    return wds.DataPipeline(
        wds.SimpleShardList([f"shards-{RANK}/{shard}.tar" for shard in range(SHARDS)]),
        *[wds.split_by_node] * BY_RANK,
        wds.split_by_worker,
        wds.tarfile_to_samples(),
        wds.detshuffle(50, 20, seed=5),
        lambda samples: ({"key": int(sample["cls"])} for sample in samples),
    )


def loss_of(model, batch, epoch):
    given[epoch] += batch["key"].tolist()
    return model(batch["key"].float().view(-1, 1)).mean()


def ddp(stream, loader):
    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
    for epoch in range(EPOCHS):
        if ADVISED and LIBRARY != "webdataset":
            stream.set_epoch(epoch)
        for batch in loader:
            loss_of(model, batch, epoch).backward()


def accelerate(stream, loader):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True)
    model, loader = accelerator.prepare(torch.nn.Linear(1, 1), loader)
    for epoch in range(EPOCHS):
        for batch in loader:
            accelerator.backward(loss_of(model, batch, epoch))


def lightning(stream, loader):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(1, 1)

        def on_train_epoch_start(self):
            if ADVISED and LIBRARY != "webdataset":
                stream.set_epoch(self.current_epoch)

        def training_step(self, batch):
            return loss_of(self.layer, batch, self.current_epoch)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.0)

    settings = {"accelerator": "cpu", "devices": 2, "strategy": "ddp", "barebones": True}
    lightning.Trainer(max_epochs=EPOCHS, **settings).fit(Module(), loader)


if __name__ == "__main__":
    stream = {"plain": Plain, "datasets": hugging_face, "webdataset": web}[LIBRARY]()
    persistent = ADVISED and LIBRARY == "webdataset"
    workers = {
        "num_workers": 2,
        "multiprocessing_context": "fork",
        "persistent_workers": persistent,
    }
    globals()[FRAMEWORK](stream, DataLoader(stream, 8, **workers))
    Path(f"given-{RANK}.json").write_text(json.dumps(given))
    dist.barrier()
