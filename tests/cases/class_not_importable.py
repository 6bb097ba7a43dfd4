"""As in a notebook, the dataset's class exists only in the main process, so spawned workers lack it."""

import sys

from torch.utils.data import DataLoader, Dataset


class Importable(Dataset):
    def __len__(self):
        return 200

    def __getitem__(self, index):
        return index * index


if __name__ == "__main__":

    class CellCounts(Importable):
        pass

    counts = Importable() if "--fixed" in sys.argv else CellCounts()
    loader = DataLoader(counts, 20, num_workers=1, multiprocessing_context="spawn")
    print(f"symptom: none, finished {sum(1 for _ in loader)} batches")

# case: {"finding": "unpicklable", "names": "CellCounts"}
