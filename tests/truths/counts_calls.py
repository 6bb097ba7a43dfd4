"""Logs each call of a method of its own, in every process. Right: the same calls as it makes alone."""

import collections
import os
import random
from pathlib import Path

import numpy as np
import torch
from torch.utils import data

LOG = Path(f"calls-{os.getpid()}")


def logged(base, *names):
    def method(name):
        def call(self, *args, **kwargs):
            with LOG.open("a") as log:
                log.write(f"{base.__name__}.{name}\n")
            return getattr(base, name)(self, *args, **kwargs)

        return call

    return type(base.__name__, (base,), {name: method(name) for name in names})


class Tagged(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, *args, **kwargs):
        with LOG.open("a") as log:
            log.write(f"Tagged.{function.__name__}\n")
        return super().__torch_function__(function, *args, **kwargs)


class Rows:
    def __init__(self):
        ways = "__len__", "__iter__", "__repr__", "__eq__", "__getattribute__"
        self.parts = [logged(kind, *ways)([1, 2]) for kind in (list, set, collections.deque)]
        self.table = logged(dict, *ways, "items", "values")(one=1)
        self.array = np.zeros(9).view(logged(np.ndarray, *ways))
        self.tensor = torch.zeros(9).as_subclass(Tagged)
        self.noise = logged(random.Random, "getstate")(0)

    def __len__(self):
        return 400

    def __getitem__(self, key):
        return self.noise.random()


class Key:
    def __index__(self):
        return 0


class Backwards(data.Sampler):
    def __len__(self):
        return 400

    def __iter__(self):
        return iter(range(399, -1, -1))


rows = logged(Rows, "__len__", "__repr__", "__eq__", "__hash__")()
batch, key = (
    logged(list, "__len__", "__getitem__", "__iter__"),
    logged(Key, "__index__", "__repr__"),
)
for options in ({}, {"num_workers": 1, "persistent_workers": True}):
    for loader in (
        data.DataLoader(rows, 8, **options),
        data.DataLoader(rows, 8, shuffle=True, **options),
        data.DataLoader(rows, 8, sampler=logged(Backwards, "__len__")(), **options),
        data.DataLoader(rows, 8, sampler=data.DistributedSampler(rows, 2, 0), **options),
        data.DataLoader(data.Subset(rows, batch(range(40))), 8, **options),
        data.DataLoader(rows, batch_sampler=[[key(), key()]] * 4),
    ):
        for epoch in range(2):
            rows.epoch = epoch
            list(iter(loader))
print(sorted(collections.Counter(LOG.read_text().split()).items()))
