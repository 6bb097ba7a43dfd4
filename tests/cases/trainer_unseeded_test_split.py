"""Each rank calls train_test_split with no seed before Trainer sets one, so each evaluates on rows the
other trains on.

After https://github.com/huggingface/accelerate/issues/2393
"""

import sys
import tempfile

import numpy as np
import torch
from accelerate.utils import gather_object
from datasets import Dataset
from transformers import Trainer, TrainingArguments


class Classifier(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.net, self.seen = torch.nn.Linear(16, 2), {"train": [], "eval": []}

    def forward(self, row_id, features, labels):
        self.seen["train" if self.training else "eval"] += row_id.tolist()
        logits = self.net(features)
        return {"loss": torch.nn.functional.cross_entropy(logits, labels), "logits": logits}


if __name__ == "__main__":
    features = np.random.default_rng(0).random((800, 16), dtype=np.float32)
    rows = Dataset.from_dict(
        {"row_id": range(800), "features": features, "labels": (features[:, 0] > 0.5).astype(int)}
    )
    parts = rows.train_test_split(test_size=0.2, seed=11 if "--fixed" in sys.argv else None)
    with tempfile.TemporaryDirectory() as folder:
        args = TrainingArguments(
            folder,
            num_train_epochs=2,
            eval_strategy="epoch",
            use_cpu=True,
            ddp_backend="gloo",
            report_to="none",
            save_strategy="no",
            disable_tqdm=True,
        )
        model = Classifier()
        trainer = Trainer(model, args, train_dataset=parts["train"], eval_dataset=parts["test"])
        trainer.train()
    trained, evaluated = (set(gather_object(model.seen[name])) for name in ("train", "eval"))
    print(
        f"symptom: {len(trained & evaluated)} of {len(evaluated)} evaluation rows were trained on"
    )
    trainer.accelerator.end_training()

# case: {"finding": "validation-leak", "names": "train_test_split", "launcher": "torchrun with a port", "needs": ["transformers", "datasets", "accelerate"]}
