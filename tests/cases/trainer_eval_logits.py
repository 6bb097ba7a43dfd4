"""With compute_metrics set, Hugging Face's Trainer keeps every logit of the evaluation set in memory.

After https://github.com/huggingface/transformers/issues/8476
"""

import resource
import sys
import tempfile

import torch
from torch.utils.data import Dataset
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments


class Passages(Dataset):
    def __init__(self, count, seed):
        self.tokens = torch.randint(
            0, 8000, (count, 64), generator=torch.Generator().manual_seed(seed)
        )

    def __len__(self):
        return len(self.tokens)

    def __getitem__(self, i):
        return {"input_ids": self.tokens[i], "labels": self.tokens[i]}


def accuracy(result):
    guesses = result.predictions if result.predictions.ndim == 2 else result.predictions.argmax(-1)
    return {"accuracy": float((guesses[:, :-1] == result.label_ids[:, 1:]).mean())}


if __name__ == "__main__":
    config = GPT2Config(
        vocab_size=8000,
        n_positions=64,
        n_embd=32,
        n_layer=1,
        n_head=2,
        bos_token_id=0,
        eos_token_id=0,
        use_cache=False,
    )
    with tempfile.TemporaryDirectory() as folder:
        settings = TrainingArguments(
            folder,
            use_cpu=True,
            num_train_epochs=1,
            per_device_train_batch_size=8,
            per_device_eval_batch_size=8,
            eval_strategy="epoch",
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
        )
        shrink = (lambda logits, labels: logits.argmax(-1)) if "--fixed" in sys.argv else None
        trainer = Trainer(
            GPT2LMHeadModel(config),
            settings,
            train_dataset=Passages(240, 0),
            eval_dataset=Passages(320, 1),
            compute_metrics=accuracy,
            preprocess_logits_for_metrics=shrink,
        )
        trainer.train()
    print(f"symptom: peak memory {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024} MiB")

# case: {"finding": "memory-grows", "names": "preds", "needs": ["transformers"]}
