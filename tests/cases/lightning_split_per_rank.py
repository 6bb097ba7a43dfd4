"""A data module calls random_split without a seed, so each rank validates on rows that the other
trains on.

After https://github.com/Lightning-AI/pytorch-lightning/issues/7728
"""

import sys

import lightning as L
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split


class Digits(L.LightningDataModule):
    def setup(self, stage):
        everything = TensorDataset(
            torch.arange(1000), torch.rand(1000, 16, generator=torch.Generator().manual_seed(5))
        )
        if "--fixed" in sys.argv:
            self.train_rows, self.val_rows = random_split(
                everything, [800, 200], torch.Generator().manual_seed(0)
            )
        else:
            self.train_rows, self.val_rows = random_split(everything, [800, 200])

    def train_dataloader(self):
        return DataLoader(self.train_rows, 20, shuffle=True)

    def val_dataloader(self):
        return DataLoader(self.val_rows, 20)


class Classifier(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.trained, self.validated = nn.Linear(16, 1), set(), set()

    def training_step(self, batch, index):
        self.trained.update(batch[0].tolist())
        return self.net(batch[1]).square().mean()

    def validation_step(self, batch, index):
        self.validated.update(batch[0].tolist())
        self.log("val_loss", self.net(batch[1]).square().mean(), sync_dist=True)

    def on_train_end(self):
        both = [None, None]
        dist.all_gather_object(both, (self.trained, self.validated))
        trained, validated = both[0][0] | both[1][0], both[0][1] | both[1][1]
        self.print(
            f"symptom: {len(trained & validated)} of {len(validated)} validation rows were trained on"
        )

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


if __name__ == "__main__":
    L.Trainer(
        accelerator="cpu",
        devices=2,
        strategy="ddp",
        max_epochs=3,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    ).fit(Classifier(), Digits())

# case: {"finding": "validation-leak", "names": "random_split", "launcher": "torchrun with a port", "needs": ["lightning"]}
