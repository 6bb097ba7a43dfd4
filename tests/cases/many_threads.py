"""One process asks for far more compute threads than there are cores."""

import sys

import torch
from torch.utils.data import DataLoader

torch.set_num_threads(1 if "--fixed" in sys.argv else 500)
list(DataLoader(range(600)))

# case: {"finding": "threads-oversubscribed", "severity": "note", "names": "500"}
