"""Two ranks on a real framework: `frameworks.py NAME [--fixed]`. Each has one fault unless fixed."""

import sys

import numpy as np
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset

FIXED = "--fixed" in sys.argv
WORKERS = {"num_workers": 2, "multiprocessing_context": "fork"}
ROWS = torch.linspace(0, 1, 400).view(400, 1)


class Noisy(Dataset):
    def __init__(self):
        self.noise = np.random if FIXED else np.random.default_rng(0)

    def __len__(self):
        return 400

    def __getitem__(self, index):
        return torch.tensor([index / 400 + self.noise.random()])


class Stream(IterableDataset):
    """Unless fixed, every worker gives all of it."""

    def __iter__(self):
        worker = torch.utils.data.get_worker_info()
        rows = ROWS[worker.id :: worker.num_workers] if FIXED else ROWS
        return ({"inputs": row} for row in rows)


def lightning():
    import lightning

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(1, 1)

        def training_step(self, batch):
            return self.layer(batch).mean()

        def validation_step(self, batch):
            self.layer(batch)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.01)

    trainer = lightning.Trainer(
        accelerator="cpu", devices=2, strategy="ddp", max_epochs=2, barebones=True
    )
    trainer.fit(Model(), DataLoader(Noisy(), 10, shuffle=True, **WORKERS), DataLoader(ROWS, 10))


def accelerate(loader=None):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True)
    loader = DataLoader(Noisy(), 10, shuffle=True, **WORKERS) if loader is None else loader
    model, loader = accelerator.prepare(torch.nn.Linear(1, 1), loader)
    for _ in range(2):
        for batch in loader:
            accelerator.backward(model(batch["inputs"] if type(batch) is dict else batch).mean())
    accelerator.end_training()


def accelerate_stream():
    accelerate(DataLoader(Stream(), 10, **WORKERS))


def shard_rows(shards):
    return ({"inputs": [shard + n / 100]} for shard in shards for n in range(100))


def transformers():
    """A streaming dataset of Hugging Face's shares itself out among the workers."""
    import datasets
    from transformers import Trainer, TrainingArguments

    class Model(torch.nn.Linear):
        def forward(self, inputs):
            return {"loss": super().forward(inputs).mean()}

    stream = datasets.IterableDataset.from_generator(
        shard_rows, gen_kwargs={"shards": [0, 1, 2, 3]}
    )
    arguments = TrainingArguments(
        "output",
        max_steps=30,
        use_cpu=True,
        ddp_backend="gloo",
        dataloader_num_workers=2,
        save_strategy="no",
        report_to=[],
    )
    Trainer(Model(1, 1), arguments, train_dataset=stream if FIXED else Stream()).train()


def by_hand(make, epochs=2):
    """Unless fixed, both ranks read everything."""
    dist.init_process_group("gloo")
    sampler = DistributedSampler(ROWS) if FIXED else None
    loader = make(ROWS, batch_size=16, sampler=sampler, drop_last=True, **WORKERS)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
    for epoch in range(epochs):
        if sampler:
            sampler.set_epoch(epoch)
        for batch in loader:
            model(batch).mean().backward()
    return loader, model


def torchdata():
    from torchdata.stateful_dataloader import StatefulDataLoader

    loader, model = by_hand(StatefulDataLoader)
    if FIXED:  # An epoch that is resumed halfway reads only the rest, and misses nothing.
        loader.sampler.set_epoch(2)
        list(zip(range(6), loader, strict=False))
        loader.load_state_dict(loader.state_dict())
        for batch in loader:
            model(batch).mean().backward()


def timm():
    from timm.data.loader import MultiEpochsDataLoader

    by_hand(MultiEpochsDataLoader, epochs=3)


def monai():
    from monai.data import ThreadDataLoader

    by_hand(ThreadDataLoader)
    with torch.no_grad():
        list(ThreadDataLoader(ROWS[:200], batch_size=16))


if __name__ == "__main__":
    globals()[sys.argv[1]]()
    if dist.is_initialized():
        dist.barrier()
        dist.destroy_process_group()
