"""A loop that stops early. Prefetched samples were never delivered, so they are not throughput."""

import time

import torch
from torch.utils.data import DataLoader

if __name__ == "__main__":
    for step, batch in enumerate(DataLoader(torch.zeros(100_000, 4), 100, num_workers=8), start=1):
        time.sleep(0.2)
        if step == 20:
            break
    print("truth: samples_per_s 500")
