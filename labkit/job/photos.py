"""`dataset="photos"`: JPEG files that are decoded and augmented with Pillow, and a small CNN."""

import random
import time
from pathlib import Path

import numpy as np
import platformdirs
import torch
from filelock import FileLock
from PIL import Image, ImageEnhance, ImageOps
from torch import nn
from torch.utils.data import Dataset

FILES = 128
SIZE = (640, 480)
SIDE = 96
CLASSES = 8


def cached_files() -> list[Path]:
    """Return made-up pictures, about 15 MiB in all. One process makes them, and the others wait."""
    folder = platformdirs.user_cache_path("labkit", appauthor=False) / "photos-1"
    folder.mkdir(parents=True, exist_ok=True)
    files = [folder / f"{number}.jpg" for number in range(FILES)]
    with FileLock(folder / "lock"):
        for number, file in enumerate(files):
            if not file.exists():
                patches = np.random.default_rng(number).integers(0, 200, (60, 80, 3), np.uint8)
                tint = np.array([number >> bit & 1 for bit in range(3)], np.uint8) * 55
                photo = Image.fromarray(patches + tint).resize(SIZE, Image.Resampling.BICUBIC)
                photo.save(folder / "partial", "JPEG", quality=90)
                (folder / "partial").replace(file)
    return files


class Photos(Dataset):
    """A sample is a random crop of one file. Its class is the picture's tint."""

    def __init__(self, samples: int, latency_s: float) -> None:
        self.files = cached_files()
        self.samples = samples
        self.latency_s = latency_s

    def __len__(self) -> int:
        return self.samples

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        if self.latency_s:
            time.sleep(self.latency_s)  # As if the file were on another machine.
        photo = Image.open(self.files[index % FILES]).convert("RGB")
        side = random.randint(240, min(SIZE))
        left, top = (random.randint(0, length - side) for length in SIZE)
        photo = photo.resize((SIDE, SIDE), box=(left, top, left + side, top + side))
        photo = ImageOps.mirror(photo) if random.random() < 0.5 else photo
        photo = ImageEnhance.Brightness(photo).enhance(random.uniform(0.8, 1.2))
        return torch.from_numpy(np.array(photo)).permute(2, 0, 1) / 255, index % CLASSES


def model(width: int) -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(3, width, 4, stride=4), nn.ReLU()),
        *(nn.Conv2d(width, width, 3, stride=2), nn.ReLU()),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, CLASSES)),
    )
