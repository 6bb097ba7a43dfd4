"""A file opened before the fork has one read position for all workers."""

import sys
import tempfile
import time

from torch.utils.data import DataLoader, Dataset, get_worker_info


class Ledger(Dataset):
    def __init__(self, path):
        self.path = path
        self.file = open(path, "rb", buffering=0)

    def __len__(self):
        return 1_000

    def __getitem__(self, index):
        self.file.seek(8 * index)
        time.sleep(0.001)
        return index, int(self.file.read(8) or -1)


def reopen(_):
    ledger = get_worker_info().dataset
    ledger.file = open(ledger.path, "rb", buffering=0)


if __name__ == "__main__":
    with tempfile.NamedTemporaryFile(buffering=0) as file:
        file.write(b"".join(b"%08d" % i for i in range(1_000)))
        loader = DataLoader(
            Ledger(file.name),
            20,
            num_workers=2,
            multiprocessing_context="fork",
            worker_init_fn=reopen if "--fixed" in sys.argv else None,
        )
        wrong = sum(int((asked != got).sum()) for asked, got in loader)
    print(f"symptom: {wrong} of 1000 records read wrongly")

# case: {"finding": "shared-file-offset", "names": "file"}
