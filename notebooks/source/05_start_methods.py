# %% [markdown]
# # 5. Why does `iter(loader)` take minutes under DDP?
#
# Someone keeps a text corpus as a list of NumPy arrays. In one process, an epoch starts at once. With
# DDP on 2 ranks, it takes minutes to start. Is DDP to blame, and does each worker get a copy of the
# dataset?
#
# This comes from the forum post "DataLoader behaves differently in the time when initializing an
# iterator in single-GPU and distributed multi-GPUs configurations". A `for` loop calls
# `iter(loader)` to begin each epoch, and the person who asked, whom we call the asker, reported
# these seconds for that call:
#
# | Workers | 0 | 1 | 6 |
# | --- | --- | --- | --- |
# | One process | 0.7 | 0.8 | 1.1 |
# | DDP, 2 ranks | 0.8 | 37 | 210 |
#
# After this lesson you can:
#
# - say which start method a script's workers get, and why,
# - explain why spawned workers start one after another,
# - choose among four fixes.
#
# It takes about 35 minutes.

# %%
import labkit

lab = labkit.lesson("start-methods")
corpus = labkit.Experiment(dataset="arrays", samples=30_000, num_workers=3)
one = corpus.replace(launcher="warm", ranks=1, num_workers=1, start_method="spawn")

# %% [markdown]
# ## Reproduce it
#
# Our dataset is like the asker's, but small. The post does not say how its ranks were started. We
# assume `mp.spawn`, where `mp` is `torch.multiprocessing`:
#
# ```python
# def train(rank):
#     dataset = Sentences(30_000)  # a list of 30,000 small arrays
#     loader = DataLoader(dataset, batch_size=1024, sampler=sampler, num_workers=3)
#     ...
#
# if __name__ == "__main__":
#     mp.spawn(train, nprocs=2)
# ```
#
# Nothing in it chooses a **start method** for the workers. We run it first as one process without
# DDP, and then with `mp.spawn`.

# %%
guess = lab.predict(
    "With 3 workers, how much longer is the wait for the first batch under `mp.spawn`?",
    {"about the same": 2, "2 to 10 times as long": 10, "over 10 times as long": float("inf")},
)
guess

# %%
alone = lab.run(corpus, launcher="python", label="one process", step="alone")

# %%
ddp = lab.run(corpus, launcher="spawn", label="2 ranks from mp.spawn", step="ddp")
guess.compare(ddp.value("first_batch_s") / alone.value("first_batch_s"), "times as long")

# %% [markdown]
# ## Is DDP to blame?
#
# Two things changed at once: we added DDP, and we used `mp.spawn`. Let us test them one at a time.
# First keep DDP, but start the ranks with **torchrun**.

# %%
torchrun = lab.run(corpus, launcher="torchrun", label="2 ranks from torchrun", step="torchrun")

# %% [markdown]
# Now choose the workers' start method ourselves, with `multiprocessing_context`: **spawn** without
# DDP, and **fork** with it. The colour of each bar shows how that run's workers were really started.

# %%
chosen = lab.run(
    corpus,
    launcher="python",
    start_method="spawn",
    label="one process, spawn chosen",
    step="spawn-chosen",
)
chosen += lab.run(
    corpus, launcher="spawn", start_method="fork", label="mp.spawn, fork chosen", step="fork-chosen"
)
ax = labkit.plot.compare(alone + ddp + torchrun + chosen, "first_batch_s")

# %%
default = alone.summary["start_method_used"].iloc[0]
lab.say(
    f"The lone process started its workers by {default}, the default where it ran. "
    + (
        "The asker's single process had no long wait, so it probably forked its workers too."
        if default == "fork"
        else "So it waited even without `mp.spawn`. The asker's single process had no long wait, so it probably forked."
    )
)

# %% [markdown]
# The wait follows the start method, and DDP has nothing to do with it. A process that was made by
# spawn also uses spawn for its own children. `mp.spawn` spawns the ranks, so those ranks spawn their
# workers. `torchrun` runs each rank as a new command, so its ranks keep the default of the platform:
#
# | Platform | Default start method |
# | --- | --- |
# | Linux, up to Python 3.13 | fork |
# | Linux, from Python 3.14 | forkserver |
# | macOS and Windows | spawn |

# %% [markdown]
# ## Three ways to make a worker
#
# ![Under fork, the worker is a clone of the rank, and shares its torch and its dataset. Under spawn, the worker is a new Python that imports torch and unpickles the dataset. Under forkserver, a server imports once, each worker is a clone of that server, and the dataset is still pickled for it.](drawings/start-methods.svg)
#
# A forked worker has the dataset from its first moment. Under spawn and **forkserver**, the worker
# begins without it. So the rank must **pickle** the dataset, which turns it into bytes, and the
# worker must unpickle those bytes into new objects.
#
# The next picture shows where the time went in the run with `mp.spawn`. Each row is a worker.

# %%
ax = labkit.plot.timeline(ddp)

# %% [markdown]
# Why does each worker begin only when the one before it is ready? The pickle travels through a
# **pipe**, a channel between two processes that holds only about 64 KiB on Linux. If the pickle is
# much larger, the rank must wait until the worker reads it, and the worker reads only after its
# imports.
#
# ![With a large pickle, the rank is blocked while it writes to each worker in turn, so the workers import one after another. With a pickle that fits in the pipe, the rank goes on at once, and the workers import at the same time.](drawings/blocking-pipe.svg)
#
#     wait = workers × (imports + pickling + unpickling), in every epoch
#
# That fits the asker's numbers: about 35 s for one worker, and 210 s for six.
#
# More cores do not remove this wait. The next plot was recorded on a machine with 16 cores, with a
# larger dataset, so compare its shape and not its seconds. Its forkserver had imported nothing in
# advance, which is why it is as slow as spawn. Each point is a single run.

# %%
many = lab.from_gpu_machine(
    labkit.Experiment(launcher="warm", ranks=2, dataset="arrays", samples=100_000),
    num_workers=[0, 1, 2, 4, 8],
    start_method=["fork", "spawn", "forkserver"],
    step="many-workers",
)
ax = labkit.plot.startup_time(many)

# %% [markdown]
# ## Does each worker get a copy?
#
# Store the same corpus in three ways, and look at how much one spawned worker is sent. `"arrays"` is
# the list, `"flat"` is one long NumPy array, and `"tensor"` is that array as a torch tensor:

# %%
lab.script(one.replace(dataset="tensor"), since=one)

# %%
layouts = lab.sweep(one, dataset=["arrays", "flat", "tensor"], step="layouts")
ax = labkit.plot.compare(layouts, "pickle_bytes")
layouts.medians("iter_s", "first_batch_s").round(2)

# %% [markdown]
# So under spawn, each worker does get its own copy. `torch.multiprocessing` shares only tensors: it
# moves them to **shared memory**, and the pickle holds only their location. NumPy arrays, lists,
# dicts and strings are all copied.
#
# Compare the two times for `"tensor"` in the table. Its pickle fits in the pipe, so `iter(loader)`
# returns at once (`iter_s`). But the worker must still import torch, so the wait moves into the first
# batch (`first_batch_s`). Always time the first batch, and not `iter` alone.

# %% [markdown]
# ## Four fixes
#
# | Fix | The code | What it avoids |
# | --- | --- | --- |
# | Fork | `DataLoader(..., multiprocessing_context="fork")` | imports and pickling |
# | Persistent workers | `DataLoader(..., persistent_workers=True)` | every start but the first |
# | A small pickle | keep the data in a tensor | pickling, and starting one by one |
# | Preloading | forkserver, and the line that is marked below | the imports of each worker |
#
# To preload a module is to import it once, in the server, so that every worker is cloned with it.
#
# <details><summary>Does my Python preload by itself?</summary>
#
# From Python 3.13.8, except in 3.14.0, the server imports your script (`"__main__"`) without being
# asked, and your script imports torch. Older versions import nothing. `set_forkserver_preload`,
# shown below, replaces Python's list of modules to preload. So we name both `"__main__"` and
# `"torch"`, which works on every version.
#
# </details>

# %%
slow = one.replace(num_workers=2, epochs=2)
preloaded = slow.replace(start_method="forkserver", preload_torch=True)
lab.script(preloaded, since=slow)

# %% [markdown]
# We run two epochs, because some fixes help only from the second.

# %%
fixes = lab.run(slow, label="no fix", step="no-fix")
fixes += lab.run(slow, start_method="fork", label="fork", step="fork")
fixes += lab.run(slow, persistent_workers=True, label="persistent workers", step="persistent")

# %%
fixes += lab.run(slow, dataset="tensor", label="small pickle", step="small-pickle")
fixes += lab.run(preloaded, label="preloading", step="preloading")
fixes += lab.run(preloaded, dataset="tensor", label="preloading, small pickle", step="both")
ax = labkit.plot.compare(fixes, "first_batch_s")

# %% [markdown]
# That was the first epoch. This is the second, and every one after it:

# %%
ax = labkit.plot.compare(fixes, "later_first_batch_s")

# %% [markdown]
# With preloading, the first epoch waits for one import of torch, in the server, and later epochs wait
# for none. The pickling remains, and it grows with the dataset. So for the asker's large list,
# preloading would help little until the pickle was small too.

# %% [markdown]
# ## Exercise 1 (easy): start the workers once
#
# Suppose that you must use spawn. This script starts new workers in each of its 3 epochs. Fix it, so
# that it starts its 2 workers only once. It takes two changes.

# %% tags=["exercise"]
# %%writefile my_epochs.py
import torch
from torch.utils.data import DataLoader, TensorDataset


def make_loader(dataset):
    return DataLoader(dataset, 100, num_workers=2, multiprocessing_context="spawn")


if __name__ == "__main__":
    dataset = TensorDataset(torch.rand(1000, 8))
    for epoch in range(3):
        for batch in make_loader(dataset):
            pass

# %% tags=["wrong"]
# - "spawn")
# + "spawn", persistent_workers=True)

# %% tags=["solution"]
# %%writefile my_epochs.py
import torch
from torch.utils.data import DataLoader, TensorDataset


def make_loader(dataset):
    return DataLoader(
        dataset, 100, num_workers=2, multiprocessing_context="spawn", persistent_workers=True
    )


if __name__ == "__main__":
    dataset = TensorDataset(torch.rand(1000, 8))
    loader = make_loader(dataset)
    for epoch in range(3):
        for batch in loader:
            pass

# %% tags=["check"]
lab.check("start-once", "my_epochs.py")

# %% [markdown] tags=["hint"]
# Persistent workers belong to one `DataLoader` object. How many of those does the script make?

# %% [markdown]
# ## Exercise 2 (medium): a pickle that fits in the pipe
#
# Change how `self.rows` is stored, so that the dataset's pickle is under 64 KiB. Keep the same
# values. A sample may be an array or a tensor. `%%dataset` saves the cell as a file, because a
# spawned worker cannot import a class from a notebook.

# %% tags=["exercise"]
# %%dataset my_rows
import numpy as np
import torch


class Rows:
    def __init__(self, samples):
        table = np.random.default_rng(0).integers(0, 30_000, (samples, 32))
        self.rows = [row.copy() for row in table]

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index]


# %% tags=["wrong"]
# - self.rows = [row.copy() for row in table]
# + self.rows = table

# %% tags=["solution"]
# - self.rows = [row.copy() for row in table]
# + self.rows = torch.from_numpy(table)

# %% tags=["check"]
lab.check("small-pickle", Rows)

# %% [markdown] tags=["hint"]
# One NumPy array pickles faster than many, but it is still copied. Which type is shared? Make one of
# those, and not one for each row, since each shared tensor keeps a file open.

# %% [markdown]
# ## Without labkit
#
# ```python
# print(torch.multiprocessing.get_start_method())  # Ask inside the rank, not in the launcher.
# print(len(pickle.dumps(dataset)) / 2**20, "MiB")  # This includes tensors, which workers share.
#
# began = time.perf_counter()
# next(iter(loader))
# print(time.perf_counter() - began, "seconds to the first batch")
# ```

# %% [markdown]
# ## Explore
#
# Press Run. Raise `samples` to 100000 and to 300000, and run each. Then raise `num_workers`. Which
# part of the timeline grows with each?

# %% tags=["explorer"]
lab.explorer(
    one,
    show=["num_workers", "start_method", "samples", "dataset", "preload_torch"],
    plots=[labkit.plot.startup_time, labkit.plot.timeline],
)

# %% [markdown]
# ## Quick questions
#
# Run the cell, and choose. Each answer has its explanation.

# %%
lab.questions()

# %% [markdown]
# ## Key points
#
# - Ranks from `mp.spawn` spawn their workers. Ranks from `torchrun` use the platform's default.
# - A spawned worker imports torch and unpickles its own copy of the dataset. Only tensors are shared.
# - With a large pickle, workers start one by one, in every epoch.
# - `persistent_workers=True` works everywhere. On Linux, fork removes the wait where it is safe, and
#   a preloaded forkserver removes the imports.

# %% [markdown]
# ## When this does not hold
#
# Forked workers can hang if the rank does other work in the background, as a logger may, and
# PyTorch warns against them when ranks talk through NCCL, NVIDIA's library for GPUs. Persistent
# workers keep their copy of the dataset, so they miss changes that the rank makes to it between
# epochs. [Lesson 12](12_when_workers_go_wrong.ipynb) causes both faults, and ends with a table for
# choosing a start method.

# %% [markdown]
# ## Further reading
#
# - [Multiprocessing best practices](https://docs.pytorch.org/docs/stable/notes/multiprocessing.html),
#   on which objects torch shares between processes.
#
# Next: [6. Why does each worker take all that memory again?](06_reading_memory.ipynb)
