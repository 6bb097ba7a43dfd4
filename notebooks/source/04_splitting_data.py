# %% [markdown]
# # 4. Does DDP split my data?
#
# > "I train with DDP on the CPU, over a NumPy array in memory. Every rank prints the same loss. Must
# > I split the array by hand?"
#
# In this lesson you will see which rank reads which sample, split the data in three ways, and avoid
# five traps. It takes about 30 minutes.

# %%
import labkit

lab = labkit.lesson("splitting-data")
experiment = labkit.Experiment(launcher="warm", ranks=2, num_workers=0, samples=40, batch_size=5)

# %% [markdown]
# ## Reproduce it
#
# We use 40 samples, so that you can see each one. `split="none"` gives both ranks a plain loader.

# %%
guess = lab.predict(
    "Two DDP ranks train for one epoch on 40 samples. How many samples do they read in all?",
    {"40: each rank reads half": 40, "80: each rank reads them all": float("inf")},
)
guess

# %%
unsplit = lab.run(experiment, split="none", step="unsplit")
ax = labkit.plot.samples(unsplit)

# %%
guess.compare(unsplit.epochs["samples"].sum(), "samples read")
unsplit.epochs[["rank", "samples", "loss"]]

# %% [markdown]
# **DDP never splits its input.** It wraps the model, as in `model = DistributedDataParallel(model)`,
# and never sees the loader. It only averages gradients. Both ranks read the same batches with the same
# model, so they get the same loss. The second rank adds nothing.
#
# You may remember otherwise. `DataParallel` does split each batch, across the GPUs of one process.
# DDP once did too, when one process drove several GPUs, but that mode no longer exists.

# %% [markdown]
# ## Three ways to split
#
# A **sampler** tells a loader which indices to read, and in what order.
#
# | `split` | In your own code | Each rank holds |
# | --- | --- | --- |
# | `"sampler"` | `DataLoader(data, sampler=DistributedSampler(data))` | all the data |
# | `"slice"` | `Subset(data, range(rank, len(data), world_size))` | all, unless it loads only its part |
# | `"scatter"` | rank 0 sends the parts with `dist.scatter_object_list` | its part |
#
# `rank` is this rank's number, from 0. `world_size` is the number of ranks, and `dist` is
# `torch.distributed`.
#
# **You need not split by hand: use `DistributedSampler`.** It shuffles for you, so remove `shuffle=True` from
# the loader: torch refuses both together. To keep one copy of the
# array for all ranks, map it from a file, as in lesson 3.

# %%
ways = lab.sweep(experiment, split=["sampler", "slice", "scatter"], step="ways")
ax = labkit.plot.samples(ways.where(split="sampler"))

# %% [markdown]
# ## Losses differ, and models agree
#
# `weights` is the sum of all the model's parameters after the epoch.

# %%
ways.epochs.merge(ways.summary[["run_id", "split"]])[
    ["split", "rank", "samples", "loss", "weights"]
]

# %% [markdown]
# Each rank computes the loss on its own batch, so the losses differ. Then `backward()` runs an
# **all-reduce**: every rank gives its gradients and gets back the average. All ranks take the same
# step, so their weights stay equal.
#
# Different losses are normal, but they do not prove that the data is split. With `shuffle=True` and no
# sampler, each rank can read all of it in an order of its own. Count the samples that each rank reads.
#
# ## Trap 1: the same order in every epoch
#
# `DistributedSampler` shuffles from a seed and the epoch's number. You must tell it that number with
# `sampler.set_epoch(epoch)`. Here are the first samples that rank 0 reads, with and without the call:

# %%
orders = lab.sweep(experiment.replace(epochs=3), set_epoch=[False, True], step="orders")
first = orders.samples.query("rank == 0 and position < 6").merge(
    orders.summary[["run_id", "set_epoch"]]
)
first.pivot(index=["set_epoch", "epoch"], columns="position", values="sample_id")

# %% [markdown]
# ## Trap 2: padding
#
# 41 samples do not divide among 3 ranks. The sampler **pads** the list of samples: it repeats some
# until they do.

# %%
padded = lab.run(experiment, samples=41, ranks=3, step="padded")
ax = labkit.plot.samples(padded)

# %% [markdown]
# That is harmless in training. In validation it counts some samples twice, so your score depends on
# the number of ranks. `DistributedSampler(..., drop_last=True)` leaves samples out instead, which is
# no better. Exercise 1 fixes it.
#
# ## Trap 3: uneven batches
#
# Why pad at all? Slice 41 samples between 2 ranks, and one rank gets a batch more. Its last
# all-reduce has no partner. The job hangs or fails; we allow it 8 seconds.
#
# A call that every rank must make, such as an all-reduce, is a **collective**. A **barrier** is one that
# only waits for all ranks.

# %%
uneven = lab.run(experiment, samples=41, split="slice", join=False, timeout_s=8, step="uneven")
lab.say(f"Status: {uneven.summary['status'].iloc[0]}. " + " ".join(uneven.findings["message"]))

# %% [markdown]
# Inside `with model.join():`, a rank that has finished keeps answering the others' all-reduces.

# %%
joined = lab.run(experiment, samples=41, split="slice", join=True, step="joined")
joined.epochs[["rank", "batches", "complete", "weights"]]

# %% [markdown]
# That ends the hang, but it has a catch. Our job uses plain SGD, which remembers nothing. Adam, and SGD
# with momentum, remember earlier steps. A rank that took fewer steps remembers something else, and `join()`
# copies only the weights to it.
#
# This script gives rank 0 one batch more. It prints each rank's weight after the first step of the next
# epoch. `%%writefile` saves the cell as a file, and the cell after it runs that file.

# %%
# %%writefile lesson_join.py
import os
import sys
import tempfile

import torch
import torch.distributed as dist


def train(rank, store):
    dist.init_process_group("gloo", store=dist.FileStore(store, 2), rank=rank, world_size=2)
    for kind in (torch.optim.SGD, torch.optim.Adam):
        torch.manual_seed(0)
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1, bias=False))
        optimizer, seen = kind(model.parameters(), lr=0.2), {}
        for epoch in range(2):
            with model.join():
                for step in range(4 if rank == 0 else 3):
                    optimizer.zero_grad()
                    (model(torch.ones(1)) - 1).square().sum().backward()
                    optimizer.step()
                    seen[epoch, step] = model.module.weight.item()
        print(f"{kind.__name__}, rank {rank}: {seen[1, 0]:.4f}\n", end="")
    dist.destroy_process_group()


if __name__ == "__main__":
    if sys.platform != "win32":  # The ranks talk on this machine only.
        os.environ["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(train, args=(f"{folder}/store",), nprocs=2)

# %%
import subprocess
import sys

printed = subprocess.check_output([sys.executable, "lesson_join.py"], text=True)
print(*sorted(printed.splitlines()), sep="\n")

# %% [markdown]
# Under SGD the ranks agree. **Under Adam they now train different models, and no error says so.** It is
# safer to give every rank equally many batches, as `DistributedSampler` does.

# %% [markdown]
# ## Trap 4: streams
#
# A **stream** (`IterableDataset`) has no indices, so no sampler can split it. Every worker of every
# rank runs its `__iter__` from the start.

# %%
stream = experiment.replace(dataset="stream", num_workers=2)
ax = labkit.plot.samples(lab.run(stream, split="none", step="stream"))

# %% [markdown]
# The stream must split itself. With 2 ranks of 2 workers there are 4 **readers**, and each should
# keep every fourth sample:

# %%
ax = labkit.plot.samples(lab.run(stream, split="slice", step="stream-split"))

# %% [markdown]
# ## Trap 5: the same random numbers
#
# Workers can repeat random numbers too. The loader gives each worker new seeds for the
# global generators of `random`, NumPy and torch. A generator object that your dataset owns is just
# copied, so all workers draw the same numbers from it. Lesson 8 has an example.

# %% [markdown]
# ## Exercise 1: validation without padding
#
# Return the indices that one rank should validate on. Together the ranks must read every sample
# exactly once, in shares as even as possible. In a plain DDP script, you can pass the result to a
# loader as its `sampler`.


# %% tags=["exercise"]
def validation_share(rank, world_size, samples):
    return range(samples)


# %% tags=["wrong"]
def validation_share(rank, world_size, samples):
    size = samples // world_size
    return range(rank * size, (rank + 1) * size)


# %% tags=["solution"]
def validation_share(rank, world_size, samples):
    return range(rank, samples, world_size)


# %% tags=["check"]
lab.check("validation-share", validation_share)

# %% [markdown] tags=["hint"]
# Deal the samples out like cards. `range` takes a start, a stop and a step.

# %% [markdown]
# Uneven shares are safe in validation if the ranks do not wait for each other in each step. So call
# `model.module(x)`, which bypasses DDP, and not `model(x)`. At the end, add up the ranks' losses and
# counts with `dist.all_reduce`. Called by hand, it gives the sum.
#
# Do not use this sampler under FSDP, whose ranks do wait for each other in every step, or under Lightning
# and Accelerate, which would split your share again. There, keep the padding: return each sample's index
# with it, gather the results of all ranks, and count each index once.

# %% [markdown]
# ## Exercise 2: split a stream
#
# Set `first` and `readers`, so that every event is read once. The check tries 2 ranks with 3 workers
# each, and then other numbers.
# `worker.id` is this worker's number within its rank, and `worker.num_workers` is how many the rank
# has. (Without workers, `get_worker_info()` gives `None`. In your own code, count the rank as one
# reader then. And split before you shuffle: readers that shuffle differently and then take shares overlap.)

# %% tags=["exercise"]
# %%dataset my_events
import torch.distributed as dist
from torch.utils.data import IterableDataset, get_worker_info


class Events(IterableDataset):
    def __init__(self, samples):
        self.samples = samples
        # Ask here, in the rank. A spawned worker does not know its rank.
        self.rank, self.world_size = dist.get_rank(), dist.get_world_size()

    def __iter__(self):
        worker = get_worker_info()
        first = 0
        readers = 1
        for number in range(first, self.samples, readers):
            yield f"event {number}"


# %% tags=["wrong"]
# - first = 0
# + first = worker.id
# - readers = 1
# + readers = worker.num_workers

# %% tags=["solution"]
# - first = 0
# + first = self.rank + self.world_size * worker.id
# - readers = 1
# + readers = self.world_size * worker.num_workers

# %% tags=["check"]
lab.check("split-a-stream", Events)

# %% [markdown] tags=["hint"]
# Give each reader a number from 0 to 5. As in the last picture, begin with every rank's worker 0.

# %% [markdown]
# ## Explore
#
# Find settings with padding, and settings in which a worker gets nothing to do.

# %% tags=["explorer"]
lab.explorer(
    experiment,
    show=["split", "ranks", "num_workers", "samples", "batch_size", "dataset"],
    plots=[labkit.plot.samples],
)

# %% [markdown]
# ## Key points
#
# - DDP averages gradients. It never splits data. Equal losses on all ranks are a warning.
# - Use `DistributedSampler`, and call `set_epoch` before each epoch.
# - Padding repeats samples, so count each one once when you validate.
# - Every rank must take equally many steps, unless you use `join()`. With Adam or momentum, `join()` lets
#   the weights drift apart.
# - A stream must split itself by worker, and also by rank unless Accelerate reads it.
#
# ## When this does not hold
#
# Lightning and Accelerate split a dataset with indices for you. If you split it as well, part of it may
# never be read. They differ on streams: Accelerate reads one on rank 0 and deals it out, and Lightning
# does not split it at all.
#
# Ranks that hold parts of one large model are given the same batch on purpose.
#
# Next: [5. Why does GPU memory grow with `num_workers`?](05_workers_on_the_gpu.ipynb)
