"""Faulty trainings of two ranks on a real framework: `advised.py FRAMEWORK [--advised]`.

With --advised, each does what its finding's fix says, and no more. Every rank saves what it was given.
"""

import itertools
import json
import os
import sys
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch.utils import data

FRAMEWORK, ADVISED, SEED, EPOCHS = sys.argv[1], "--advised" in sys.argv, 42, 3
RANK, WORLD = int(os.environ["RANK"]), 2
SPLITS_ITSELF = FRAMEWORK in ("accelerate", "transformers")
WORKERS = {"num_workers": 2, "multiprocessing_context": "fork"}
given = defaultdict(list)


class Rows(data.Dataset):
    def __init__(self, count=101):
        self.count = count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return {"key": index, "noise": self.draw()}

    def draw(self):
        return 0.0


class GlobalNoise(Rows):
    def draw(self):
        return torch.rand((), dtype=torch.float64).item()


class OwnNoise(Rows):
    def __init__(self):
        super().__init__(120)
        self.noise, self.seeded = np.random.RandomState(RANK), False

    def draw(self):
        if ADVISED and not self.seeded:
            self.noise.seed(data.get_worker_info().seed % 2**32)
            self.seeded = True
        return self.noise.rand()


class Stream(data.IterableDataset):
    def __init__(self, rank=0, world_size=1):
        self.rank, self.world_size = rank, world_size

    def __iter__(self):
        keys = iter(range(161))
        if ADVISED:
            groups = zip(*[keys] * self.world_size, strict=False)
            keys = (group[self.rank] for group in groups)
            if info := data.get_worker_info():
                keys = itertools.islice(keys, info.id, None, info.num_workers)
        return ({"key": key, "noise": 0.0} for key in keys)


class Thirds(data.Sampler):
    def __init__(self):
        self.generator = torch.Generator().manual_seed(SEED)

    def __iter__(self):
        chosen = (3 * torch.randperm(33, generator=self.generator)).tolist()
        return iter(chosen[: len(chosen) // WORLD * WORLD][RANK::WORLD] if ADVISED else chosen)

    def __len__(self):
        return 33 // WORLD if ADVISED else 33


class Model(torch.nn.Linear):
    def __init__(self, name):
        super().__init__(1, 1)
        self.name = name

    def forward(self, key, noise):
        given[self.name] += zip(key.tolist(), noise.tolist(), strict=True)
        return {"loss": super().forward(noise.float().view(-1, 1)).mean()}


def by_hand(name, dataset, trains=True, **options):
    make, model = data.DataLoader, Model(name)
    if FRAMEWORK == "torchdata":
        from torchdata.stateful_dataloader import StatefulDataLoader as make
    elif FRAMEWORK == "timm" and not isinstance(dataset, Stream):
        from timm.data.loader import MultiEpochsDataLoader as make
    elif FRAMEWORK == "monai":
        from monai.data import ThreadDataLoader as make
    if FRAMEWORK == "fsdp":
        from torch.distributed.fsdp import fully_shard

        fully_shard(model, mesh=dist.init_device_mesh("cpu", (WORLD,)))
    else:
        model = torch.nn.parallel.DistributedDataParallel(model)
    loader = make(dataset, batch_size=4, **{**WORKERS, **options})
    for epoch in range(EPOCHS if trains else 1):
        if trains and isinstance(options.get("sampler"), data.DistributedSampler):
            options["sampler"].set_epoch(epoch)
        with torch.set_grad_enabled(trains):
            for batch in loader:
                loss = model(**batch)["loss"]
                if trains:
                    loss.backward()


def lightning(name, dataset, trains=True, splits=True, **options):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = Model(name)

        def training_step(self, batch):
            return self.model(**batch)["loss"]

        validation_step = training_step

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.01)

    settings = {"accelerator": "cpu", "devices": 2, "strategy": "ddp", "barebones": True}
    trainer = lightning.Trainer(max_epochs=EPOCHS, use_distributed_sampler=splits, **settings)
    loader = data.DataLoader(dataset, 4, **WORKERS, **options)
    (trainer.fit if trains else trainer.validate)(Module(), loader)


def seed_apart():
    from accelerate.utils import set_seed

    set_seed(SEED, device_specific=True)


def accelerate(name, dataset, **options):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True)
    loader = data.DataLoader(dataset, 4, **WORKERS, **options)
    model, loader = accelerator.prepare(Model(name), loader)
    if ADVISED and name == "seeds":
        seed_apart()
    for _ in range(EPOCHS):
        for batch in loader:
            accelerator.backward(model(**batch)["loss"])


def transformers(name, dataset, **_):
    from transformers import Trainer, TrainerCallback, TrainingArguments

    class SeedApart(TrainerCallback):
        def on_train_begin(self, *_, **__):
            seed_apart()

    length = {"max_steps": 20 * EPOCHS} if isinstance(dataset, Stream) else {}
    arguments = TrainingArguments(
        "output",
        num_train_epochs=EPOCHS,
        per_device_train_batch_size=4,
        use_cpu=True,
        ddp_backend="gloo",
        dataloader_num_workers=0 if name == "seeds" else 2,
        save_strategy="no",
        report_to=[],
        **length,
    )
    callbacks = [SeedApart()] if ADVISED and name == "seeds" else []
    Trainer(Model(name), arguments, train_dataset=dataset, callbacks=callbacks).train()


def main():
    fit = globals().get(FRAMEWORK, by_hand)
    if fit is by_hand:
        dist.init_process_group("gloo")
    torch.manual_seed(SEED)
    if FRAMEWORK == "lightning":
        from lightning import seed_everything

        seed_everything(SEED, workers=ADVISED)

    def split(dataset):
        return (
            {"sampler": data.DistributedSampler(dataset)} if fit is by_hand else {"shuffle": True}
        )

    train, held_out = data.random_split(GlobalNoise(200), [160, 40])
    given["held out"] = held_out.indices
    apart = {"generator": torch.Generator().manual_seed(SEED + RANK)}
    fit("seeds", train, **split(train), **(apart if ADVISED and fit is by_hand else {}))
    noisy = OwnNoise()
    fit("own generator", noisy, **split(noisy))
    stream = Stream(RANK, WORLD) if ADVISED and not SPLITS_ITSELF else Stream()
    spawned = {"multiprocessing_context": "spawn", "persistent_workers": True}
    fit("stream", stream, **(spawned if FRAMEWORK == "ddp" else {}))
    rows = Rows()
    if FRAMEWORK == "lightning":
        fit("shuffled", rows, shuffle=True, splits=ADVISED)
        fit("evaluation", rows, trains=False)
    elif fit is by_hand:
        fit("shuffled", rows, **(split(rows) if ADVISED else {"shuffle": True}))
        in_order = data.DistributedSampler(rows, shuffle=False) if ADVISED else None
        fit("evaluation", rows, trains=False, sampler=in_order)
        generator = torch.Generator().manual_seed(SEED + RANK * ADVISED)
        count = 100 // WORLD if ADVISED else 100
        weighted = data.WeightedRandomSampler([1] * 50 + [0] * 51, count, generator=generator)
        fit("weighted", rows, sampler=weighted)
        fit("chosen", rows, sampler=Thirds())
    Path(f"given-{RANK}.json").write_text(json.dumps(given))
    dist.barrier()


if __name__ == "__main__":
    main()
