"""The collate function reads a global setting. The other changes here are all harmless."""

import multiprocessing
import random
import sys

from torch.utils.data import DataLoader, Dataset, Sampler

SETTINGS = {"longest": 4}


class Texts(Dataset):
    def __init__(self):
        self.level = multiprocessing.get_context("spawn").Value("i", 0)
        self.last_score, self.hardness = 0, [1] * 100  # Only the rank reads these.
        self.seen, self.noise = {}, None  # Each process changes its own.

    def __len__(self):
        return 100

    def __getitem__(self, index):
        self.noise = self.noise or random.Random()
        self.seen[index] = self.noise.random()
        return [index + self.level.value] * 16


class HardFirst(Sampler):
    def __init__(self, texts):
        self.texts = texts

    def __iter__(self):
        return iter(sorted(range(100), key=self.texts.hardness.__getitem__))


def cut(texts):
    return [text[: SETTINGS["longest"]] for text in texts]


if __name__ == "__main__":
    texts = Texts()
    options = {"persistent_workers": True, "multiprocessing_context": "spawn"}
    loader = DataLoader(
        texts, 10, sampler=HardFirst(texts), num_workers=1, collate_fn=cut, **options
    )
    for epoch in range(1, 4):
        list(loader)
        texts.level.value = texts.last_score = epoch
        texts.hardness = [random.random() for _ in range(100)]
        print(texts[epoch][0])
        if "--fixed" not in sys.argv:
            SETTINGS["longest"] += 4

# case: {"finding": "stale-workers", "names": "SETTINGS["}
