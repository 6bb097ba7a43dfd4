"""Only rank 0 logs a score with sync_dist=True, so it waits in a reduction that the other rank never
joins.

After https://github.com/dvl-tum/center-group/pull/2
"""

import sys
import tempfile

import lightning as L
import torch
from torch.utils.data import DataLoader


class Regressor(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.errors = torch.nn.Linear(16, 1), []

    def training_step(self, batch):
        return self.net(batch).square().mean()

    def validation_step(self, batch):
        self.errors.append(self.net(batch).abs().mean())

    def on_validation_epoch_end(self):
        error = torch.stack(self.errors).mean()
        self.errors.clear()
        if self.trainer.is_global_zero or "--fixed" in sys.argv:
            self.log("val_error", error, sync_dist=True)

    def on_train_epoch_start(self):
        print(
            f"symptom: rank {self.global_rank} began epoch {self.current_epoch + 1} of 3",
            flush=True,
        )

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


if __name__ == "__main__":
    L.seed_everything(0)
    rows = torch.rand(800, 16)
    with tempfile.TemporaryDirectory() as folder:
        trainer = L.Trainer(
            accelerator="cpu",
            devices=2,
            strategy="ddp",
            max_epochs=3,
            num_sanity_val_steps=0,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            default_root_dir=folder,
        )
        trainer.fit(Regressor(), DataLoader(rows[:640], 8, shuffle=True), DataLoader(rows[640:], 8))

# case: {"finding": "hang", "names": "sync_dist", "launcher": "torchrun with a port", "seconds": 35, "needs": ["lightning"]}
