"""Something kills a worker that has plenty of memory."""

import multiprocessing
import sys
import time

from torch.utils.data import DataLoader, Dataset

FIXED = "--fixed" in sys.argv


class Numbers(Dataset):
    def __len__(self):
        return 400

    def __getitem__(self, index):
        return index


if __name__ == "__main__":
    for step, _ in enumerate(DataLoader(Numbers(), 10, num_workers=2)):
        if step == 20 and not FIXED:
            multiprocessing.active_children()[0].kill()
        time.sleep(0.02)

# case: {"finding": "worker-killed", "names": "Nothing points to a lack of memory"}
