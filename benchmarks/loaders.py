"""Jobs whose best loader settings differ. It prints its own speed.

python benchmarks/loaders.py JOB SECONDS [num_workers=4 ...]
"""

import ast
import io
import json
import os
import sys
import time

import numpy as np
import torch
import torch.distributed as dist
from PIL import Image, ImageFilter
from torch.utils import data


class Photos(data.Dataset):
    """The cores set the pace."""

    step_s, samples = 0.02, 10**6

    def __init__(self):
        coarse = np.random.default_rng(0).integers(0, 255, (30, 40, 3), np.uint8)
        with io.BytesIO() as file:
            Image.fromarray(coarse).resize((400, 300), Image.Resampling.BICUBIC).save(file, "JPEG")
            self.jpeg = file.getvalue()

    def __len__(self):
        return self.samples

    def __getitem__(self, index):
        blurred = Image.open(io.BytesIO(self.jpeg)).filter(ImageFilter.GaussianBlur(2))
        return torch.from_numpy(np.array(blurred.resize((64, 64))))


class Remote(Photos):
    """Storage sets the pace."""

    def __getitem__(self, index):
        time.sleep(0.01)
        return torch.zeros(64)


class Table(Photos):
    """Nothing takes time but the loader itself."""

    step_s = 0

    def __getitem__(self, index):
        return index


class Clips(Photos):
    """Slow storage, and batches of 48 MiB."""

    step_s = 0.1

    def __getitem__(self, index):
        time.sleep(0.03)
        return torch.ones(3 * 2**20, dtype=torch.uint8)


class Short(Remote):
    """Epochs of 12 batches, under spawn."""

    samples = 192


class Stream(data.IterableDataset):
    """Slow storage without indices, and without an end."""

    step_s = 0.03

    def __iter__(self):
        worker = data.get_worker_info()
        for index in range(worker.id if worker else 0, 10**9, worker.num_workers if worker else 1):
            time.sleep(0.007)
            yield torch.full((64,), index)


def main(job, seconds, *pairs):
    settings = {"num_workers": 1}
    settings |= {name: ast.literal_eval(text) for name, text in (p.split("=") for p in pairs)}
    dataset, ranks = globals()[job.title()](), int(os.environ.get("WORLD_SIZE", 1))
    if job == "short" and settings["num_workers"]:
        settings["multiprocessing_context"] = "spawn"
    if ranks > 1:
        rank = int(os.environ["RANK"])
        dist.init_process_group(
            "gloo", f"file://{os.environ['STORE']}", rank=rank, world_size=ranks
        )
        settings["sampler"] = data.DistributedSampler(dataset)
    elif job != "stream":
        settings["shuffle"] = True
    loader, times, over = data.DataLoader(dataset, 16, **settings), [], torch.zeros(1)
    while not over:
        for _ in loader:
            times.append(time.perf_counter())
            if dataset.step_s:
                time.sleep(dataset.step_s)
            late = times[-1] > times[0] + float(seconds)
            if ranks > 1:
                dist.all_reduce(over.fill_(late))
            if (over if ranks > 1 else late) and job != "short":
                break
        over = over if ranks > 1 else late
    # The first quarter is left out. Of short epochs, whole ones are timed.
    later = times[11::12] if job == "short" else times[len(times) // 4 :]
    samples = (192 if job == "short" else 16 * ranks) * (len(later) - 1)
    if os.environ.get("RANK", "0") == "0":
        print(json.dumps(samples / (later[-1] - later[0])))


if __name__ == "__main__":
    main(*sys.argv[1:])
