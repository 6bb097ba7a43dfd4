"""The shares of reading's stages, against timers that are placed by hand in an unwatched run.

python benchmarks/stages.py      (it needs torchvision and webdataset)
"""

import functools
import io
import json
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np
import torch
import webdataset as wds
from PIL import Image
from torchvision import datasets, transforms
from torchvision.transforms import v2

SAMPLES = 640
spent = Counter()


def timed(name, function):
    """The function with a timer around it, in the run that is not watched."""
    if "--timers" not in sys.argv:
        return function

    def with_a_timer(*arguments):
        began = time.perf_counter()
        result = function(*arguments)
        spent[name] += time.perf_counter() - began
        return result

    return with_a_timer


def augmentation(library):
    steps = [library.RandomResizedCrop(224), library.ColorJitter(0.4, 0.4, 0.4, 0.1)]
    steps += [library.GaussianBlur(5), transforms.ToTensor()]
    return library.Compose([timed(type(step).__name__, step) for step in steps])


def folder_of_photos(folder, library):
    loader = timed("decode", datasets.folder.pil_loader)
    return datasets.ImageFolder(f"{folder}/photos", augmentation(library), loader=loader)


def tar_of_photos(folder):
    stream = wds.WebDataset(f"{folder}/photos.tar", shardshuffle=False)
    stream = stream.map(timed("Decoder", wds.Decoder([wds.imagehandler("pil")])))
    return stream.to_tuple("jpg").map_tuple(augmentation(transforms))


JOBS = {
    "torchvision": functools.partial(folder_of_photos, library=transforms),
    "torchvision v2": functools.partial(folder_of_photos, library=v2),
    "WebDataset": tar_of_photos,
}


def read(job, folder):
    def collate(samples):
        """In the worker, which has the timers: save their shares of the time since its first batch."""
        if "began" not in started:
            started["began"] = time.perf_counter()
            spent.clear()
        shares = {name: s / (time.perf_counter() - started["began"]) for name, s in spent.items()}
        Path(folder, "timers.json").write_text(json.dumps(shares))
        return torch.utils.data.default_collate(samples)

    started = {}
    for _ in torch.utils.data.DataLoader(JOBS[job](folder), 16, num_workers=1, collate_fn=collate):
        pass


def write_photos(folder):
    pixels = np.random.default_rng(0).integers(0, 255, (150, 200, 3), dtype=np.uint8)
    photo = io.BytesIO()
    Image.fromarray(pixels).resize((1200, 900)).save(photo, "JPEG")
    Path(folder, "photos/cats").mkdir(parents=True)
    with wds.TarWriter(f"{folder}/photos.tar") as tar:
        for number in range(SAMPLES):
            Path(folder, f"photos/cats/{number}.jpg").write_bytes(photo.getvalue())
            tar.write({"__key__": str(number), "jpg": photo.getvalue()})


def compare():
    from targets import row

    import labkit

    with tempfile.TemporaryDirectory() as folder:
        write_photos(folder)
        for job in JOBS:
            command = [sys.executable, __file__, job, folder]
            subprocess.run([*command, "--timers"], check=True)
            by_hand = json.loads(Path(folder, "timers.json").read_text())
            ours = labkit.watch(command).reading.set_index("stage")["share"]
            pairs = {name: (ours.get(name, 0), share) for name, share in by_hand.items()}
            figures = "; ".join(f"{name} {a:.2f} against {b:.2f}" for name, (a, b) in pairs.items())
            row(job, figures, "within 0.1", all(abs(a - b) <= 0.1 for a, b in pairs.values()))


if __name__ == "__main__":
    read(*sys.argv[1:3]) if sys.argv[1:] else compare()
