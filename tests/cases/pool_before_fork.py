"""A pool's threads stay behind in the rank, and forked workers wait for their results."""

import sys
from concurrent.futures import ThreadPoolExecutor

from torch.utils.data import DataLoader, Dataset

FIXED = "--fixed" in sys.argv


class Tiles(Dataset):
    def __init__(self):
        self.pool = ThreadPoolExecutor(1)

    def __len__(self):
        return 200

    def __getitem__(self, index):
        return self.pool.submit(abs, -index).result()


if __name__ == "__main__":
    tiles = Tiles()
    if not FIXED:
        print(f"The first tile is {tiles[0]}.")
    list(DataLoader(tiles, 10, num_workers=2, multiprocessing_context="fork"))

# case: {"finding": "hang", "names": "for another thread", "seconds": 12}
