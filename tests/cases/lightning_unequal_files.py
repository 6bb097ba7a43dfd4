"""Ranks stream files of unequal length under Lightning, so one ends the epoch while the other still
waits for gradients.

After https://github.com/Lightning-AI/pytorch-lightning/issues/20404
"""

import sys
import tempfile
from pathlib import Path

import lightning as L
import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset


class Sessions(IterableDataset):
    def __init__(self, files, rank, world):
        self.files, self.rank, self.world = files, rank, world

    def __iter__(self):
        if "--fixed" in sys.argv:
            yield from np.concatenate([np.load(file) for file in self.files])[
                self.rank :: self.world
            ]
        else:
            for file in self.files[self.rank :: self.world]:
                yield from np.load(file)


class Ranker(L.LightningModule):
    def __init__(self, files):
        super().__init__()
        self.files, self.net = files, torch.nn.Linear(16, 1)

    def train_dataloader(self):
        data = Sessions(self.files, self.global_rank, self.trainer.world_size)
        return DataLoader(data, 8)

    def training_step(self, batch):
        return self.net(batch).square().mean()

    def on_train_epoch_end(self):
        print(
            f"symptom: rank {self.global_rank} ended its epoch after {self.global_step} steps",
            flush=True,
        )

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        random = np.random.default_rng(0)
        for day, length in enumerate([240, 120, 200, 160]):
            np.save(f"{folder}/day-{day}.npy", random.random((length, 16), dtype=np.float32))
        trainer = L.Trainer(
            accelerator="cpu",
            devices=2,
            strategy="ddp",
            max_epochs=1,
            logger=False,
            enable_progress_bar=False,
            default_root_dir=folder,
        )
        trainer.fit(Ranker(sorted(Path(folder).glob("*.npy"))))

# case: {"finding": "uneven-batches", "names": "Sessions", "launcher": "torchrun with a port", "seconds": 35, "needs": ["lightning"], "may_add": ["hang"]}
