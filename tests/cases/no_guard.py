"""The loop sits at the top of the script, so each spawned worker runs it again."""

import sys

from torch.utils.data import DataLoader

if "--fixed" not in sys.argv or __name__ == "__main__":
    loader = DataLoader(
        range(100), 10, num_workers=1, multiprocessing_context="spawn", persistent_workers=True
    )
    print(f"symptom: none, {len(list(loader))} batches read")

# case: {"finding": "missing-main-guard", "names": "no_guard.py"}
