# %% [markdown]
# # 4. Does DDP split my data?
#
# Someone trains with DDP on the CPU, over a NumPy array in memory, and every rank prints the same
# loss. Must the array be split by hand? This comes from the forum post "Data splitting in
# DistributedDataParallel".
#
# After this lesson you can:
#
# - show which rank reads which sample,
# - write a sampler that gives the same indices as torch's `DistributedSampler`,
# - avoid five traps: a frozen order, padding, uneven batches, streams, and a validation set that leaks.
#
# It takes about 40 minutes.

# %%
import labkit

lab = labkit.lesson("splitting-data")
experiment = labkit.Experiment(launcher="warm", ranks=2, num_workers=0, samples=40, batch_size=5)

# %% [markdown]
# ## Reproduce it
#
# Both **ranks** wrap their model in **DDP**, and build this plain loader. We use 40 samples, so that
# you can see each one.
#
# ```python
# loader = DataLoader(dataset, batch_size=5)
# ```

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
# DDP wraps the model and never sees the loader, so it cannot split the data. Both ranks read the same
# batches with the same weights, and so they get the same loss. The second rank adds nothing.
#
# You may have heard that PyTorch splits batches for you. The older `DataParallel` does split each
# batch, across the GPUs of one process. DDP once had such a mode too, but no longer has.

# %% [markdown]
# ## Change one thing: the sampler

# %%
lab.script(experiment, since=experiment.replace(split="none"))

# %%
ways = lab.sweep(experiment, split=["sampler", "slice", "scatter"], step="ways")
ax = labkit.plot.samples(ways.where(split="sampler"))

# %% [markdown]
# ![Seven indices are shuffled, in the same way on every rank. The first two are repeated at the end, which makes nine. They are then dealt out in turn, so that each of three ranks gets three.](drawings/dealing-indices.svg)
#
# The ranks do not talk to each other about this. Each `DistributedSampler` shuffles all the indices
# with the same seed, so all get the same order. Each then keeps only its own positions in that order.
#
# So you need not split by hand, although you can. The cell above also ran two other ways:
#
# | Way | The code | Each rank holds |
# | --- | --- | --- |
# | sampler | `DataLoader(data, sampler=DistributedSampler(data))` | all the data |
# | slice | `Subset(data, range(rank, len(data), world_size))` | all the data, unless you load only that rank's part |
# | scatter | rank 0 sends the parts with `dist.scatter_object_list` | its part |
#
# In all three, the ranks' losses differ and their weights agree. Here `weights` is the sum of all the
# model's parameters after the epoch.

# %%
ways.epochs.merge(ways.summary[["run_id", "split"]])[
    ["split", "rank", "samples", "loss", "weights"]
]

# %% [markdown]
# Different losses do not prove that the data is split, though. With `shuffle=True` and no sampler,
# each rank can read all of the data in an order of its own. To be sure, count the samples that each
# rank reads.

# %% [markdown]
# ## Trap 1: the same order in every epoch
#
# The sampler's seed is a fixed number, by default 0, plus the epoch, and it knows the epoch only if
# you call `sampler.set_epoch(epoch)`. Here are the first samples that rank 0 reads, without and
# with that call:

# %%
orders = lab.sweep(experiment.replace(epochs=3), set_epoch=[False, True], step="orders")
first = orders.samples.query("rank == 0 and position < 6").merge(
    orders.summary[["run_id", "set_epoch"]]
)
first.pivot(index=["set_epoch", "epoch"], columns="position", values="sample_id")

# %% [markdown]
# ## Trap 2: padding
#
# 41 samples cannot be divided equally among 3 ranks. So the sampler repeats some, as in the drawing.
# The repeats are called **padding**.

# %%
padded = lab.run(experiment, samples=41, ranks=3, step="padded")
ax = labkit.plot.samples(padded)

# %% [markdown]
# That is harmless in training. In validation it counts some samples twice, so your score depends on
# the number of ranks. `DistributedSampler(..., drop_last=True)` leaves samples out instead, which is
# no better. Exercise 1 fixes it.

# %% [markdown]
# ## Trap 3: uneven batches
#
# Why pad at all? Without padding, 2 ranks get 21 and 20 of our 41 samples. In batches of 5, that
# makes 5 batches and 4. The first rank's last `backward()` starts an **all-reduce** in which the
# other rank never takes part. The job hangs or fails, so we allow it only 8 seconds.

# %%
uneven = lab.run(experiment, samples=41, split="slice", join=False, timeout_s=8, step="uneven")
lab.say(f"Status: {uneven.summary['status'].iloc[0]}. " + " ".join(uneven.findings["message"]))

# %% [markdown]
# DDP has a remedy. Inside `with model.join():`, a rank that has finished goes on answering the
# all-reduces of the others.

# %%
sliced = experiment.replace(samples=41, split="slice")
lab.script(sliced, since=sliced.replace(join=False))

# %%
joined = lab.run(experiment, samples=41, split="slice", join=True, step="joined")
joined.epochs[["rank", "batches", "complete", "weights"]]

# %% [markdown]
# That ends the hang, but it has a catch. Optimizers such as Adam, or SGD with momentum, keep a state
# that depends on earlier steps. A rank that took fewer steps has a different optimizer state, and
# `join()` copies only the weights to it.
#
# This script gives rank 0 one batch more. Its model has a single weight, which each rank prints
# after the first step of the next epoch.

# %%
# %%writefile lesson_join.py
import torch
import torch.distributed as dist
import torch.distributed.nn  # For a clean exit: see the end of lesson 3.


def train(kind):
    torch.manual_seed(0)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1, bias=False))
    optimizer = kind(model.parameters(), lr=0.2)
    for epoch in range(2):
        with model.join():
            for step in range(4 if dist.get_rank() == 0 else 3):
                optimizer.zero_grad()
                (model(torch.ones(1)) - 1).square().sum().backward()
                optimizer.step()
                if (epoch, step) == (1, 0):
                    weight = model.module.weight.item()
                    print(f"{kind.__name__}, rank {dist.get_rank()}: {weight:.4f}\n", end="")


if __name__ == "__main__":
    dist.init_process_group("gloo")
    train(torch.optim.SGD)
    train(torch.optim.Adam)
    dist.destroy_process_group()

# %%
print(*sorted(lab.torchrun("lesson_join.py", ranks=2).splitlines()), sep="\n")

# %% [markdown]
# Under plain SGD the ranks agree. Under Adam they now train different models, and no error says so.
# It is safer to give every rank equally many batches, as `DistributedSampler` does.

# %% [markdown]
# ## Trap 4: streams
#
# A **stream** (`IterableDataset`) gives its samples one after another. It has no indices, so no
# sampler can split it, and every worker of every rank runs its `__iter__` from the start.

# %%
stream = experiment.replace(dataset="stream", num_workers=2)
ax = labkit.plot.samples(lab.run(stream, split="none", step="stream"))

# %% [markdown]
# So a stream must split itself. With 2 ranks of 2 workers there are 4 readers, and each should keep
# every fourth sample. `get_worker_info()` tells a worker which one it is.

# %%
lab.script(
    stream.replace(split="slice", join=False), since=stream.replace(split="none", join=False)
)

# %%
ax = labkit.plot.samples(lab.run(stream, split="slice", step="stream-split"))

# %% [markdown]
# ## Trap 5: a different validation set on each rank
#
# Every rank runs the whole script, and so every rank makes its own `random_split`. If the ranks' seeds
# differ, so do their splits. Samples that one rank keeps for validation are then in another's training
# set. Since the ranks train one model, its validation score looks better than it is.
#
# So give the split a seed of its own, which is the same on every rank:
#
# ```python
# training, validation = random_split(dataset, [0.8, 0.2], torch.Generator().manual_seed(0))
# ```

# %% [markdown]
# ## Exercise 1 (easy): validation without padding
#
# Return the indices that one rank should validate on. Together the ranks must read every sample
# exactly once, in shares that are as even as possible. In a plain DDP script, you can pass the result
# to a loader as its `sampler`.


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
# Deal the samples out like cards. `range(start, stop, distance)` counts in jumps.

# %% [markdown]
# Uneven shares are safe in validation, as long as the ranks do not wait for each other in each batch.
# So call `model.module(inputs)`, which bypasses DDP. At the end, add up the ranks' losses and counts
# with `dist.all_reduce`.
#
# <details><summary>With FSDP, Lightning or Accelerate</summary>
#
# Do not use this sampler with those tools for large trainings. FSDP's ranks do wait for each other
# in every batch, and Lightning and Accelerate would split your share again. Keep the padding
# instead: return each sample's index with it, gather the results of all ranks, and count each index
# once.
#
# </details>

# %% [markdown]
# ## Exercise 2 (medium): your own distributed sampler
#
# Follow the three steps of the drawing, and return the list of indices for one rank. The check
# compares it with torch's `DistributedSampler`, index for index.
#
# The shuffle is written for you. It uses a **random generator**, an object that makes random numbers
# from a seed. But its seed is wrong. You may assume that there are at least as many samples as ranks.

# %% tags=["exercise"]
import math

import torch


def my_sampler(length, rank, world_size, epoch):
    generator = torch.Generator().manual_seed(rank)
    order = torch.randperm(length, generator=generator).tolist()
    return order


# %% tags=["wrong"]
# - manual_seed(rank)
# + manual_seed(epoch)
# - return order
# + return order[rank::world_size]

# %% tags=["solution"]
import math

import torch


def my_sampler(length, rank, world_size, epoch):
    generator = torch.Generator().manual_seed(epoch)
    order = torch.randperm(length, generator=generator).tolist()
    padded_length = math.ceil(length / world_size) * world_size
    order += order[: padded_length - length]
    return order[rank::world_size]


# %% tags=["check"]
lab.check("own-sampler", my_sampler)

# %% [markdown] tags=["hint"]
# All ranks need the same order, and each epoch needs a different one. So which argument belongs in
# the seed? To pad, add the first few indices of `order` to its end.

# %% [markdown]
# ## Exercise 3 (harder): split a stream
#
# Set `first` and `readers`, so that every event is read once. `worker.id` is this worker's number
# within its rank, and `worker.num_workers` is how many workers the rank has. The check tries several
# numbers of ranks and workers.
#
# `%%dataset` saves the cell as a file, so that workers can import it. labkit calls your class with
# the number of samples.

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
# With 2 ranks of 3 workers, give each reader its own number from 0 to 5. Both `self.rank` and
# `worker.id` must take part in it.

# %% [markdown]
# In your own code, also handle `num_workers=0`, where `get_worker_info()` returns `None`. And split
# before you shuffle, because readers that shuffle in different ways and then take their shares will
# overlap.

# %% [markdown]
# ## Without labkit
#
# Count what the ranks read in one epoch, and compare it with the size of the dataset:
#
# ```python
# seen = torch.tensor(0)
# for inputs, targets in loader:
#     seen += len(inputs)
# dist.all_reduce(seen)  # With NCCL, move it to the GPU first.
# print(seen.item(), "read, of", len(dataset))
# ```
#
# If the count equals the dataset's size × the number of ranks, every rank is reading everything. For a full
# proof, let the dataset return each sample's index too, and collect those in a list `mine`.
# This gives every rank the lists of all ranks:
#
# ```python
# lists = [None] * dist.get_world_size()
# dist.all_gather_object(lists, mine)
# print(len(set(sum(lists, []))), "different samples")
# ```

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
# ## Quick questions
#
# Run the cell, and choose. Each answer has its explanation.

# %%
lab.questions()

# %% [markdown]
# ## Key points
#
# - DDP averages gradients. It never splits data. Equal losses on all ranks are a warning.
# - Use `DistributedSampler`, and call `set_epoch` before each epoch.
# - Padding repeats samples, so count each one once when you validate.
# - Every rank must take equally many steps, unless you use `join()`. With Adam or momentum,
#   `join()` lets the weights drift apart.
# - Split off the validation set with the same seed on every rank.
# - In a plain DDP script, a stream must split itself by worker and by rank.

# %% [markdown]
# ## When this does not hold
#
# The training frameworks Lightning and Accelerate split a dataset with indices for you. If you split
# it as well, part of it may never be read. They differ on streams: Accelerate reads one on rank 0 and
# deals it out, and Lightning does not split it at all. Ranks that hold parts of one large model are
# given the same batch on purpose.
#
# With a sampler, each rank still holds the whole array in memory. [Lesson 7](07_one_copy.ipynb) shows
# how they can share one copy.

# %% [markdown]
# ## Further reading
#
# - `DistributedSampler.__iter__`, in your own copy of `torch/utils/data/distributed.py`, is about 25
#   lines long. Compare it with yours.
#
# This ends part 1. Next: [5. Why does `iter(loader)` take minutes under DDP?](05_start_methods.ipynb)
