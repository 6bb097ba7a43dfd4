"""A zipped Zarr store is opened before the fork, so workers move one file position under each other.

After https://github.com/czbiohub-sf/yogo/issues/132
"""

import os
import sys
import tempfile

import numpy as np
import torch
import zarr
from torch import nn
from torch.utils.data import DataLoader, Dataset


class Fields(Dataset):
    def __init__(self, path):
        self.path = path
        self.images = self.open()
        self.count = self.images.shape[0]
        if "--fixed" in sys.argv:
            self.images.store.close()
            self.images = None

    def open(self):
        return zarr.open_array(zarr.storage.ZipStore(self.path, mode="r"), mode="r")

    def __len__(self):
        return self.count

    def __getitem__(self, i):
        if self.images is None:
            self.images = self.open()
        return torch.from_numpy(self.images[i])[None] / 255


if __name__ == "__main__":
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        path = os.path.join(folder, "run.zip")
        with zarr.storage.ZipStore(path, mode="w") as store:
            zarr.create_array(
                store,
                data=np.random.default_rng(0).integers(0, 255, (800, 128, 128), dtype=np.uint8),
                chunks=(1, 128, 128),
            )
        loader = DataLoader(Fields(path), 16, num_workers=2)
        model = nn.Conv2d(1, 4, 8, stride=8).eval()
        print("symptom: inference starts", flush=True)
        with torch.no_grad():
            scores = [model(images).mean((1, 2, 3)) for images in loader]
    print(f"finished, {len(torch.cat(scores))} images")

# case: {"finding": "shared-file-offset", "names": "images", "needs": ["zarr"]}
