# %% [markdown]
# # 13. Your own script
#
# A script runs without an error, and its loss goes down. How would you know if it had any of the
# faults of this course?
#
# After this lesson you can:
#
# - review a training script for silent faults,
# - give each worker random numbers of its own,
# - measure a script of your own, before and after a fix.
#
# It takes about 30 minutes.

# %%
import labkit

lab = labkit.lesson("your-own-script")

# %% [markdown]
# ## The script
#
# It has two files, with nothing of labkit in them. The first is the training loop, which is correct.
# It starts its own two ranks with `mp.spawn`. They find each other through a **FileStore**, a file in
# which each leaves its address, and then talk through **gloo**.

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
# The second file loads the data, and it has three faults. Read it closely, with the questions of this
# drawing in mind.
#
# ![A batch passes through the sampler, the workers, the queue and the rank. The sampler can repeat samples on two ranks, repeat its order, or give uneven batches. Workers can start slowly, copy the dataset, or draw the same noise. The queue can be empty or too full. The rank can have too many threads, keep its losses, or have a stray context.](drawings/where-faults-are.svg)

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
# `lab.watch` runs the script unchanged, while labkit measures it. Each **finding** in the report
# gives the evidence, the place and the fix. A finding is called a problem if it is very likely a
# fault, and a note if it may be fine.

# %%
before = lab.watch("lesson_train.py", "lesson_data.py", step="before")
before

# %%
guess.compare(before.epochs.query("epoch == 0")["samples"].sum(), "samples")

# %% [markdown]
# None of the three raises an error, or shows in the time of a step. You know two of them from lessons
# 4 and 5.
#
# The third is new. In each worker, the loader gives new seeds to the global random functions of
# `random`, NumPy and torch. But `self.noise` is a **random generator** that the dataset owns, so it
# is simply copied with the dataset. Every worker then draws the same noise from its copy.

# %% [markdown]
# ## Exercise 1 (easy): start the workers once
#
# Fix `slow-worker-start`, and keep 2 workers. The check watches the whole script again.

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
# The ranks come from `mp.spawn`, so they spawn their workers. Lesson 5 has a fix that works on every
# platform.

# %% [markdown]
# ## Exercise 2 (harder): fix the data
#
# This version has the fix from exercise 1. Now fix `duplicate-samples` and `repeated-randomness`, at
# the three comments. Take care not to bring in a new fault.
#
# The loader calls `worker_init_fn` in each new worker. There, `get_worker_info()` gives that worker's
# copy of the `dataset`, and a `seed` that no other worker has.
#
# <details><summary>If your own script calls <code>torch.manual_seed</code></summary>
#
# When all ranks set the same seed, their workers get the same seeds too. Then give the loader
# `generator=torch.Generator().manual_seed(seed + rank)`. Keep the global seed the same on all
# ranks, or a `random_split` would differ between them.
#
# </details>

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
# Make a new `np.random.default_rng` from the worker's seed. The sampler is `loader.sampler`. Remember
# trap 1 of lesson 4.

# %% [markdown]
# ## Before and after
#
# Give `report` two runs, and it shows what has changed.

# %%
after = lab.watch("lesson_train.py", "lesson_data.py", step="after")
labkit.report(before, after)

# %% [markdown]
# Persistent workers still start slowly, but only once, so `slow-worker-start` is at most a note
# now. The wait share is still large, but only because this toy model's step takes almost no time.
#
# The next pictures show two of the fixes. If before and after look alike, solve exercise 2, and
# then run the cell above and the cell below again.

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
# Samples per second would not have shown these gains. Splitting the data halves both the samples
# that are read in an epoch and the time that this takes, so samples per second stays about the
# same. And that number leaves out the wait for the first batch, which is what you removed. In
# epochs this short it is also noisy. So judge such fixes by the findings, and by the time of the
# whole script.

# %% [markdown]
# ## Now your own
#
# Put your own command in the next cell, as a list of words. `seconds` stops a long job, and you still
# get the report. Some findings need two whole epochs, so use a small part of your data if you can.
# The script runs for real, so it writes its logs and checkpoints as usual.

# %%
command = []  # For example: ["torchrun", "--nproc-per-node", "2", "/path/to/train.py"]
labkit.watch(command, seconds=120) if command else "Set `command` to watch a script of your own."

# %% [markdown]
# In a terminal, the first of these commands does the same. The second writes a page with the
# pictures, and the third draws the two plots of lesson 0 for your script.
#
# ```
# labkit watch --out runs/before --seconds 120 -- torchrun --nproc-per-node 2 train.py
# labkit report runs/before
# labkit sweep --out runs/sweep -- torchrun --nproc-per-node 2 train.py
# ```
#
# <details><summary>If those commands are not found</summary>
#
# If you started with `python3 start.py`, type that in place of `labkit`. If your script lives in
# another Python environment, give the full path of its `python` or `torchrun`. On Windows, torch's
# `torchrun` does not start, so use `python train.py` there, with `mp.spawn` for several ranks.
#
# </details>

# %% [markdown]
# ## Without labkit
#
# Before a long training, make a short one, and check five things:
#
# 1. The ranks together read each sample once in an epoch (lesson 4).
# 2. The second epoch has a different order, and different random noise (lesson 4, and this one).
# 3. The first batch of the second epoch comes quickly (lesson 5).
# 4. The wait share is small (lesson 2).
# 5. The workers' USS levels off, and `nvidia-smi` lists only the ranks (lessons 7 and 8).

# %% [markdown]
# ## Explore
#
# Build the script that you would like to start from, and press Save script. To try settings on a
# `DataLoader` of your own, call `labkit.explorer(loader)`.

# %% tags=["explorer"]
lab.explorer(labkit.Experiment(launcher="warm", samples=20_000))

# %% [markdown]
# ## Quick questions
#
# 1. Your dataset calls `np.random.rand()` in `__getitem__`. Do all workers of a rank draw the same
#    numbers?
#
# <details><summary>Answer</summary>
#
# No. The loader seeds NumPy's global functions anew in each worker. Only a generator object that you
# made yourself is copied as it is.
#
# </details>
#
# 2. Why is `worker_id` a poor seed?
#
# <details><summary>Answer</summary>
#
# It repeats on every rank, and in every epoch. `get_worker_info().seed` does not, unless all ranks
# have set the same seed.
#
# </details>
#
# 3. After you add a `DistributedSampler`, the samples per second are the same as before. Did the fix
#    do nothing?
#
# <details><summary>Answer</summary>
#
# It removed the repeats. Each sample is now read once in an epoch, so an epoch takes half as many
# steps.
#
# </details>

# %% [markdown]
# ## Key points
#
# - The costly faults are silent, so check a short run before a long one.
# - A random generator that the dataset owns is copied to every worker. Seed it in `worker_init_fn`.
# - Fix one fault, measure again, and compare.

# %% [markdown]
# ## When this does not hold
#
# labkit sees only `torch.utils.data.DataLoader`. It stays quiet when it is unsure, so a clean
# report is no proof. Also read the report's lines that begin with "Not checked".

# %% [markdown]
# ## Further reading
#
# - The whole course on one page: [symptom, cause and fix](summary.md).
# - The [glossary](glossary.md).
