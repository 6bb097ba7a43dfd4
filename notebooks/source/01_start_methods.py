# %% [markdown]
# # 1. Why does `iter(loader)` take minutes under DDP?
#
# > "My dataset is a list of NumPy arrays, one per sentence. In one process, an epoch starts at
# > once. With DDP on 2 ranks it takes minutes. Does each worker get a copy of my dataset? I thought
# > `torch.multiprocessing` shared it."
#
# These are the seconds per `iter(loader)` that the asker reported on a public forum:
#
# | Workers | 0 | 1 | 6 |
# | --- | --- | --- | --- |
# | One process | 0.7 | 0.8 | 1.1 |
# | DDP, 2 ranks | 0.8 | 37 | 210 |
#
# In this lesson you will reproduce the wait, find its cause, and measure four fixes. It takes about
# 30 minutes.

# %%
import labkit

lab = labkit.lesson("start-methods")
corpus = labkit.Experiment(dataset="arrays", samples=30_000, num_workers=3)
one = corpus.replace(launcher="warm", ranks=1, num_workers=1, start_method="spawn")

# %% [markdown]
# ## Reproduce it
#
# The dataset `"arrays"` is like the asker's, but small.
#
# `launcher="python"` runs one process without DDP. `launcher="spawn"` starts the *ranks* with the
# function `mp.spawn`, as the asker did; `mp` is `torch.multiprocessing`. We choose no start method
# for the *workers*.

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
# Two things changed at once: we added DDP, and we used `mp.spawn`. Take them apart. First keep DDP,
# but start the ranks with **torchrun**, PyTorch's launcher command.

# %%
torchrun = lab.run(corpus, launcher="torchrun", label="2 ranks from torchrun", step="torchrun")

# %% [markdown]
# Now choose the workers' start method ourselves: spawn without DDP, and fork with it. The colour of
# each bar shows how that run's workers were really started.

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
    f"One process started its workers by {default}, the default where it ran. "
    + (
        "So did the asker's."
        if default == "fork"
        else "The asker's default was fork. So this run waited even without `mp.spawn`."
    )
)

# %% [markdown]
# **The wait follows the start method. DDP has nothing to do with it.**
#
# A process made by spawn also uses spawn for its own children. `mp.spawn` spawns the ranks,
# so the ranks spawn their workers. `torchrun` runs each rank as a new command, so they keep the
# platform's default:
#
# | Platform | Default start method |
# | --- | --- |
# | Linux, up to Python 3.13 | fork |
# | Linux, from Python 3.14 | forkserver |
# | macOS and Windows | spawn |
#
# A **forkserver** is a new Python, with no dataset in it, that workers are forked from.

# %% [markdown]
# ## Where does the time go?
#
# A spawned worker starts empty. The rank must **pickle** the dataset, which means turning it into
# bytes. The worker imports your script and torch again, then **unpickles** the bytes into objects.
# It sets its random seeds ("set-up"), and sits idle until the rank has started all its workers.

# %%
ax = labkit.plot.timeline(ddp)

# %% [markdown]
# Each rank's workers start one after another. The pickle travels through a **pipe**, a channel
# between two processes that holds 64 KiB on Linux. If the pickle is larger, the rank must wait
# until the worker reads it. The worker reads only after its imports. So every worker adds its whole
# start-up to the wait, in every epoch.
#
# Imports take the same time for any dataset. Pickling and unpickling grow with it. The asker's large
# corpus took about 35 s per worker, and six in a row make 210 s.

# %% [markdown]
# ## Do more cores help?
#
# `lab.from_gpu_machine` runs nothing here. It shows runs that were recorded on a large machine with a
# GPU. The line above the result names that machine. These runs used only its CPU: 2 ranks with up to 8
# workers each. Their dataset and torch differ from yours, so compare the shape and not the seconds.

# %%
many = lab.from_gpu_machine(
    labkit.Experiment(launcher="warm", ranks=2, dataset="arrays", samples=100_000),
    num_workers=[0, 1, 2, 4, 8],
    start_method=["fork", "spawn", "forkserver"],
    step="many-workers",
)
ax = labkit.plot.startup_time(many)

# %%
waits = many.where(num_workers=8).medians("first_batch_s")["first_batch_s"]
lab.say(
    f"On the recorded machine, with 8 workers, the first batch took {waits['fork']:.2f} s under fork, "
    f"{waits['spawn']:.0f} s under spawn and {waits['forkserver']:.0f} s under forkserver."
)

# %% [markdown]
# More cores do not remove the wait, because a rank still starts its workers one by one. Forkserver
# alone is no fix either: each of its workers also imports torch and unpickles the dataset. Each point
# is a single run, so do not rank spawn and forkserver by the last one.

# %% [markdown]
# ## Does each worker get a copy?
#
# Store the same corpus in three ways, and look at what one spawned worker is sent. The first cell
# named that job `one`. `"flat"` is one long NumPy array.
# `"tensor"` is the same as a torch tensor.

# %%
layouts = lab.sweep(one, dataset=["arrays", "flat", "tensor"], step="layouts")
ax = labkit.plot.compare(layouts, "pickle_bytes")
layouts.medians("iter_s", "first_batch_s").round(2)

# %% [markdown]
# **Yes: under spawn, each worker gets its own copy of the dataset.** `torch.multiprocessing` shares
# tensors only. It moves them to **shared memory**, which several processes can use at once, and
# pickles only where to find them. NumPy arrays, lists, dicts and strings are copied.
#
# Compare the two times for `"tensor"`. Its pickle fits in the pipe, so `iter()` returns without
# waiting. But the worker must still import torch, so the wait moves into the first batch. Always
# time the first batch, not `iter()` alone.

# %% [markdown]
# ## The fixes
#
# | Fix | In your own code | What it avoids |
# | --- | --- | --- |
# | Fork | `DataLoader(..., multiprocessing_context="fork")` | imports and pickling |
# | Persistent workers | `DataLoader(..., persistent_workers=True)` | every start but the first |
# | A small pickle | keep the data in a tensor | pickling, and starting one by one |
# | Preloading | `mp.set_forkserver_preload(["__main__", "torch"])`, with forkserver | imports per worker |
#
# To **preload** torch is to import it in the forkserver, once. The call replaces the default list,
# which holds only `"__main__"`, your script. Some versions of Python skip that entry, so name torch too.
#
# We run two epochs, because some fixes help only from the second.

# %%
slow = one.replace(num_workers=2, epochs=2)
preloaded = slow.replace(start_method="forkserver", preload_torch=True)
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
# With preloading, the first epoch still waits for one import of torch, in the forkserver. Later epochs wait
# for none. The pickling remains, and it grows with the dataset. Our list is small, so preloading helps here.
# With the asker's large list, it would help little until the pickle was small too.

# %% [markdown]
# ## Exercise 1: a quick second epoch
#
# Suppose you must use spawn. Add one setting, so that the second epoch waits less than a fifth as
# long as the first.

# %% tags=["exercise"]
mine = one.replace(epochs=2)

# %% tags=["wrong"]
mine = one.replace(epochs=2, start_method="fork")

# %% tags=["solution"]
mine = one.replace(epochs=2, persistent_workers=True)

# %% tags=["check"]
lab.check("quick-second-epoch", mine)

# %% [markdown] tags=["hint"]
# The second epoch need not start a worker at all.

# %% [markdown]
# ## Exercise 2: a pickle that fits in the pipe
#
# A spawned worker cannot import a class from a notebook cell. So `%%dataset` saves the cell as a
# real file. labkit calls your class with the number of samples.
#
# Change how `self.rows` is stored, so that the pickle is under 64 KiB. Keep the same values; a
# sample may be an array or a tensor.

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
# One NumPy array pickles faster than many, but it is still copied. Which type is shared? Make one
# of those, not one per row: each holds a file open.

# %% [markdown]
# ## Explore
#
# Press **Run**. Raise `samples` to 100000 and to 300000, and run each. Then raise `num_workers`. Which
# part of the timeline grows with each? The **x axis** box chooses what the left picture is drawn against.

# %% tags=["explorer"]
lab.explorer(
    one,
    show=["num_workers", "start_method", "samples", "dataset", "preload_torch"],
    plots=[labkit.plot.startup_time, labkit.plot.timeline],
)

# %% [markdown]
# ## Key points
#
# - Ranks from `mp.spawn` spawn their workers. Ranks from `torchrun` use the platform's default.
# - A spawned worker imports torch and unpickles its own copy of the dataset. Only tensors are
#   shared.
# - With a large pickle, workers start one by one, in every epoch.
# - `persistent_workers=True` works everywhere. On Linux, fork removes the wait where it is safe, and
#   a preloaded forkserver removes the imports.
#
# ## When this does not hold
#
# Forked workers can hang beside other threads, and PyTorch warns against them when ranks talk through
# NCCL, its library for GPUs. Persistent workers keep their copy of the dataset, so they miss changes that
# the rank makes to it between epochs. [Lesson 10](10_when_workers_go_wrong.ipynb) causes a hang and a
# missed change, and ends with the table for choosing a start method.
#
# Next: [2. Why does each worker take all that memory again?](02_reading_memory.ipynb)
