"""Ways in which a worker does, or does not, get onto the GPU: onto_gpu.py START_METHOD WAY..."""

import contextlib
import functools
import sys
import time

import torch
from torch.utils.data import DataLoader


def simulated():
    return sys.modules["simulated_cuda"]


def allocate():
    if "simulated_cuda" in sys.modules:
        return simulated().allocate()
    return torch.ones(1, device="cuda")


def sample(way, index):
    if way in ("name", "name-then-tensor"):
        torch.cuda.get_device_name(0)
    if way == "capability":
        torch.cuda.get_device_capability()
    if way == "current-device":
        torch.cuda.current_device()
    if way == "bf16":
        torch.cuda.is_bf16_supported()
    if way == "seed-then-tensor":
        torch.cuda.initial_seed()
    if way.endswith("tensor") or (way == "late" and index == 30):
        allocate()
    if way == "pin":
        torch.ones(1).pin_memory()
    if way == "empty-pinned":
        torch.empty(1, pin_memory=True)
    if way == "stream":
        torch.cuda.Stream()
    if way == "cupy":
        __import__("cupy").asarray([1.0])
    if way == "untraced":
        simulated().make_context()
    with contextlib.suppress(Exception):
        if way == "caught-name":
            torch.cuda.get_device_name(0)
        if way == "caught-stream":
            torch.cuda.Stream()
    if way == "other-error":
        raise ValueError("nothing to do with the GPU")
    return index


class Samples:
    def __init__(self, read):
        self.read = read

    def __len__(self):
        return 40

    def __getitem__(self, index):
        return self.read(index)


if __name__ == "__main__":
    method, *ways = sys.argv[1:]
    loaders = []
    for way in ways:
        if way == "rank-starts-cuda":
            allocate()
            continue
        samples = Samples(functools.partial(sample, way))
        loaders.append(DataLoader(samples, 4, num_workers=1, multiprocessing_context=method))
        with contextlib.suppress(Exception):
            for _ in loaders[-1]:
                time.sleep(0.01)
