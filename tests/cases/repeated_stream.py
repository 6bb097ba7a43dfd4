"""Each worker replays the whole stream."""

import sys

from torch.utils.data import DataLoader, IterableDataset, get_worker_info


class Events(IterableDataset):
    def __init__(self, sharded):
        self.sharded = sharded

    def __iter__(self):
        worker = get_worker_info()
        first, stride = (worker.id, worker.num_workers) if self.sharded else (0, 1)
        for number in range(first, 1_200, stride):
            yield {"number": number, "text": f"event {number}"}


if __name__ == "__main__":
    loader = DataLoader(Events("--fixed" in sys.argv), 20, num_workers=3)
    seen = [number for batch in loader for number in batch["number"].tolist()]
    print(f"symptom: {len(seen)} events read, {len(set(seen))} distinct")

# case: {"finding": "duplicate-samples", "names": "get_worker_info"}
