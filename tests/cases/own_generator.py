"""The dataset owns a random generator, and every worker gets it in the same state."""

import sys

import numpy as np
from torch.utils.data import DataLoader, Dataset, get_worker_info


class Noisy(Dataset):
    def __init__(self):
        self.noise = np.random.default_rng(7)

    def __len__(self):
        return 800

    def __getitem__(self, index):
        return index, self.noise.random()


def reseed(_):
    worker = get_worker_info()
    worker.dataset.noise = np.random.default_rng(worker.seed)


if __name__ == "__main__":
    init = reseed if "--fixed" in sys.argv else None
    loader = DataLoader(Noisy(), 20, num_workers=2, worker_init_fn=init)
    draws = [d for _ in range(2) for _, batch in loader for d in batch.tolist()]
    print(f"symptom: {len(set(draws))} distinct values in {len(draws)} draws")

# case: {"finding": "repeated-randomness", "names": "noise"}
