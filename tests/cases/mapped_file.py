"""Healthy: RSS and USS climb because a mapped file is read, and nothing is copied."""

import tempfile

import numpy as np
import psutil
from torch.utils.data import DataLoader, Dataset


class Tiles(Dataset):
    def __init__(self, path):
        self.pixels = np.memmap(path, np.uint8, "r", shape=(2_400, 131_072))

    def __len__(self):
        return len(self.pixels)

    def __getitem__(self, index):
        return index, int(self.pixels[index].sum())


if __name__ == "__main__":
    with tempfile.NamedTemporaryFile(buffering=0) as file:
        for _ in range(2_400):
            file.write(b"\1" * 131_072)
        loader = DataLoader(Tiles(file.name), 20, num_workers=2, multiprocessing_context="fork")
        sizes = [psutil.Process().children()[0].memory_full_info() for _ in loader]
    first, last = sizes[0], sizes[-1]
    print(
        f"symptom: worker RSS {first.rss >> 20} to {last.rss >> 20} MiB, "
        f"USS {first.uss >> 20} to {last.uss >> 20} MiB"
    )

# case: {"finding": null}
