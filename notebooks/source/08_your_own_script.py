# %% [markdown]
# # 8. Your own script
#
# > "My script runs without an error, and the loss goes down. How would I know if it has any of these
# > faults?"
#
# In this lesson you will diagnose a script with three faults, fix them, and then watch a script of
# your own. It takes about 25 minutes.

# %%
import labkit

lab = labkit.lesson("your-own-script")

# %% [markdown]
# ## The script
#
# It has two files, with nothing of labkit in them. `%%writefile` saves a cell as a file. The first is
# the training loop. It is correct, and you will not need to change it. Its `init_process_group` line
# connects the two ranks: they find each other through a file, and then talk through **gloo**, torch's
# library for ranks on the CPU.

# %%
# %%writefile lesson_train.py
import os
import sys
import tempfile

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from lesson_data import make_loader, start_epoch


def train(rank, store):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store=dist.FileStore(store, 2), rank=rank, world_size=2)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    loader = make_loader()
    for epoch in range(2):
        start_epoch(loader, epoch)
        for inputs, targets in loader:
            optimizer.zero_grad()
            torch.nn.functional.mse_loss(model(inputs), targets).backward()
            optimizer.step()
    dist.destroy_process_group()


if __name__ == "__main__":
    if sys.platform != "win32":  # The ranks talk on this machine only.
        os.environ["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    with tempfile.TemporaryDirectory() as folder:
        mp.spawn(train, args=(f"{folder}/store",), nprocs=2)

# %% [markdown]
# The second file loads the data. Read it closely, and try to name its three faults.

# %%
# %%writefile lesson_data.py
import numpy as np
from torch.utils.data import DataLoader, Dataset


class Readings(Dataset):
    def __init__(self):
        self.rows = np.random.default_rng(0).random((2_000, 8), np.float32)
        self.noise = np.random.default_rng(1)

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        row = self.rows[index]
        return row + self.noise.random(8, np.float32) / 10, row.sum(keepdims=True)


def make_loader():
    return DataLoader(Readings(), batch_size=50, shuffle=True, num_workers=2)


def start_epoch(loader, epoch):
    pass


# %%
guess = lab.predict(
    "The dataset has 2,000 samples. How many do the two ranks read together in one epoch?",
    {"2,000": 2000, "4,000": 4000, "8,000": float("inf")},
)
guess

# %% [markdown]
# ## Watch it
#
# To **watch** a script is to run it unchanged while labkit measures it. Each **finding** in the report
# gives the evidence, the place and the fix. A finding is a **problem** if it is very likely a fault,
# and a **note** if it may be fine.

# %%
before = lab.watch("lesson_train.py", "lesson_data.py", step="before")
before

# %%
guess.compare(before.epochs.query("epoch == 0")["samples"].sum(), "samples")

# %% [markdown]
# None of the three raises an error or shows in the time per step.
#
# ## Exercise 1: start the workers once
#
# Fix `slow-worker-start`. Keep 2 workers. The check watches the whole script again.

# %% tags=["exercise"]
# %%writefile lesson_data.py
import numpy as np
from torch.utils.data import DataLoader, Dataset


class Readings(Dataset):
    def __init__(self):
        self.rows = np.random.default_rng(0).random((2_000, 8), np.float32)
        self.noise = np.random.default_rng(1)

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        row = self.rows[index]
        return row + self.noise.random(8, np.float32) / 10, row.sum(keepdims=True)


def make_loader():
    return DataLoader(Readings(), batch_size=50, shuffle=True, num_workers=2)


def start_epoch(loader, epoch):
    pass


# %% tags=["wrong"]
# - return DataLoader(Readings(), batch_size=50, shuffle=True, num_workers=2)
# + return DataLoader(Readings(), batch_size=50, shuffle=True, num_workers=0)

# %% tags=["solution"]
# - return DataLoader(Readings(), batch_size=50, shuffle=True, num_workers=2)
# + return DataLoader(Readings(), 50, shuffle=True, num_workers=2, persistent_workers=True)

# %% tags=["check"]
lab.check("script-start-up", "lesson_train.py")

# %% [markdown] tags=["hint"]
# The ranks come from `mp.spawn`. Lesson 1 has a fix that works on every platform.

# %% [markdown]
# ## Exercise 2: fix the data
#
# This version has the start-up fix. Now fix `duplicate-samples` and `repeated-randomness`, at the
# three comments. Take care not to bring in a new fault.
#
# The loader calls `worker_init_fn` in each new worker. There, `get_worker_info()` gives that worker's
# copy of the `dataset`, and a `seed` that no other worker has. (If all ranks of a script call
# `torch.manual_seed` with the same number, their workers get the same seeds. Then give the loader
# `generator=torch.Generator().manual_seed(seed + rank)`. Leave the global seed alike on all ranks, or a
# `random_split` would differ between them.)

# %% tags=["exercise"]
# %%writefile lesson_data.py
import numpy as np
from torch.utils.data import DataLoader, Dataset, DistributedSampler, get_worker_info


class Readings(Dataset):
    def __init__(self):
        self.rows = np.random.default_rng(0).random((2_000, 8), np.float32)
        self.noise = np.random.default_rng(1)

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        row = self.rows[index]
        return row + self.noise.random(8, np.float32) / 10, row.sum(keepdims=True)


def start_worker(worker_id):
    worker = get_worker_info()
    # Give this worker noise of its own.


def make_loader():
    data = Readings()
    sampler = None  # Give this rank its share.
    return DataLoader(
        data,
        50,
        sampler=sampler,
        num_workers=2,
        persistent_workers=True,
        worker_init_fn=start_worker,
    )


def start_epoch(loader, epoch):
    pass  # Does the sampler need anything?


# %% tags=["wrong"]
# - # Give this worker noise of its own.
# + worker.dataset.noise = np.random.default_rng(worker.seed)
# - sampler = None  # Give this rank its share.
# + sampler = DistributedSampler(data)

# %% tags=["solution"]
# - # Give this worker noise of its own.
# + worker.dataset.noise = np.random.default_rng(worker.seed)
# - sampler = None  # Give this rank its share.
# + sampler = DistributedSampler(data)
# - pass  # Does the sampler need anything?
# + loader.sampler.set_epoch(epoch)

# %% tags=["check"]
lab.check("script-all-clear", "lesson_train.py")

# %% [markdown] tags=["hint"]
# Make a new `np.random.default_rng` from the worker's seed. The sampler is `loader.sampler`, and trap
# 1 of lesson 4 is waiting for you.

# %% [markdown]
# ## Before and after
#
# Give `report` two runs, and it shows what changed.

# %%
after = lab.watch("lesson_train.py", "lesson_data.py", step="after")
labkit.report(before, after)

# %% [markdown]
# Persistent workers still start slowly, but only once. So `slow-worker-start` is at most a note.
#
# The next pictures show two of the fixes. If they look alike, solve exercise 2. Then run the cell with
# `after = ...` again, and the pictures.

# %%
import matplotlib.pyplot as plt

figure, axes = plt.subplots(2, figsize=(8, 7), layout="constrained")
for ax, name, run in zip(axes, ("Before", "After"), (before, after), strict=True):
    labkit.plot.samples(run, ax).set_title(
        f"{name}: who read which sample", loc="left", weight="bold"
    )
figure, ax = plt.subplots(figsize=(8, 2), layout="constrained")
waits = [run.value("later_first_batch_s") for run in (before, after)]
ax.bar_label(ax.barh(["Before", "After"], waits, color="#56B4E9"), fmt="%.3f s", padding=4)
ax.set(xlabel="The second epoch's wait for its first batch (s)", xlim=(0, 1.2 * max(waits)))
ax.invert_yaxis()

# %%
for name, run in (("Before", before), ("After", after)):
    seconds = run.epochs["samples"].sum() / run.value("samples_per_s")
    lab.say(
        f"{name}: {run.epochs['samples'].sum():,} samples were read in {seconds:.2f} s of steps, and "
        f"the whole script took {run.value('wall_s'):.0f} s."
    )

# %% [markdown]
# **Samples per second can fall after a good fix.** That figure counts every sample that was read, and before
# the fix half of them were repeats. It also leaves out the wait for the first batch, which is what you
# removed. And these epochs are so short that one slow first step changes it a lot. Judge these fixes by the
# findings, and by the time of the whole script.
#
# ## Now your own
#
# Put your own command in the next cell, as a list of words. `seconds` stops a long job, and you still
# get the report. Some findings need two whole epochs, so use a small part of your data if you can.

# %%
command = []  # For example: ["torchrun", "--nproc-per-node", "2", "/path/to/train.py"]
labkit.watch(command, seconds=120) if command else "Set `command` to watch a script of your own."

# %% [markdown]
# From a terminal it works the same way. The second command writes one HTML file with the pictures.
#
# ```
# labkit watch --out runs/before --seconds 120 -- torchrun --nproc-per-node 2 train.py
# labkit report runs/before
# ```
#
# If you started with `python3 start.py`, type that in place of `labkit`. Your script may live in
# another Python environment: give the full path of its `python` or `torchrun`. On Windows, torch's
# `torchrun` does not start. Use `python train.py` there, with `mp.spawn` for several ranks.
#
# ## Explore
#
# To try settings on a `DataLoader` of your own, call `labkit.explorer(loader)`.
# [Lesson 9](09_how_many_workers.ipynb) shows how to find its slow line, and how to tune it.

# %% tags=["explorer"]
lab.explorer(labkit.Experiment(launcher="warm", samples=20_000))

# %% [markdown]
# ## Key points
#
# - The costly faults are silent. Watch a short run before a long one.
# - Fix one finding, watch again, and compare.
# - Read what the report could not check.
#
# ## When this does not hold
#
# labkit sees only `torch.utils.data.DataLoader`. It stays quiet when it is unsure, so a clean report
# is no proof.
#
# Next: [10. Why did it hang, grow or die?](10_when_workers_go_wrong.ipynb) The whole course on one page:
# [symptom, cause and fix](summary.md).
