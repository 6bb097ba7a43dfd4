"""A background thread holds a lock when the workers fork, and their copy is never released."""

import sys
import threading
import time

from torch.utils.data import DataLoader, Dataset

catalogue_lock = threading.Lock()


def refresh_catalogue(started):
    with catalogue_lock:
        started.set()
        time.sleep(2)


class Catalogue(Dataset):
    def __len__(self):
        return 400

    def __getitem__(self, index):
        with catalogue_lock:
            return index * 3


if __name__ == "__main__":
    started = threading.Event()
    refresher = threading.Thread(target=refresh_catalogue, args=(started,))
    refresher.start()
    started.wait()
    if "--fixed" in sys.argv:
        refresher.join()
    print("symptom: asking for the first batch", flush=True)
    loader = DataLoader(Catalogue(), 20, num_workers=2, multiprocessing_context="fork")
    print(f"finished {sum(1 for _ in loader)} batches")

# case: {"finding": "hang", "names": "lock_at_fork.py:23", "seconds": 20}
