# %% [markdown]
# # 3. Your first DDP script
#
# Your script trains on one GPU, and you have been given a second. Two processes will now train on
# different batches. How can they end up with one model, and what must you change?
#
# After this lesson you can:
#
# - say what an all-reduce does, and where DDP makes one,
# - turn a script for one process into a script for `torchrun`,
# - do DDP's work by hand, and get the same weights.
#
# It takes about 35 minutes. Your ranks will run on the CPU, and the lesson ends with the lines that
# GPUs need.

# %%
import labkit

lab = labkit.lesson("first-ddp-script")

# %% [markdown]
# ## Two processes that talk
#
# **torchrun** is PyTorch's launcher. The command `torchrun --nproc-per-node 2 hello.py` runs the
# whole file twice, at the same time. It tells each process its number, the **rank**, and how many
# there are, the **world size**.
#
# The processes begin as strangers. `init_process_group` waits until all have arrived, and connects
# them into a **process group**. Its argument names the **backend**, the library that carries their
# messages: **gloo** for tensors on the CPU, or NVIDIA's **NCCL** for tensors on GPUs.
#
# In this script, each rank makes a tensor of its own, and then calls `all_reduce` on it.

# %%
# %%writefile hello.py
import torch
import torch.distributed as dist

if __name__ == "__main__":
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    gradient = torch.tensor([2.0, 6.0] if rank == 0 else [4.0, -2.0])
    before = gradient.tolist()
    dist.all_reduce(gradient)
    print(f"rank {rank} of {dist.get_world_size()}: {before} became {gradient.tolist()}\n", end="")
    dist.destroy_process_group()

# %%
guess = lab.predict(
    "The tensor's first element is 2 on rank 0, and 4 on rank 1. What is it after `all_reduce`?",
    {"still 2 on rank 0": 2, "3 on both: the mean": 3, "6 on both: the sum": float("inf")},
)
guess

# %% [markdown]
# `lab.torchrun` runs that `torchrun` command for you, and returns what the ranks printed.
#
# <details><summary>How do the ranks find each other?</summary>
#
# Each rank leaves its address in a **store**, a small table that all of them can reach. torchrun
# keeps one on a network port, a numbered address on this machine. It passes that address on in
# environment variables, the named values that a process inherits from its parent. torchrun's port
# is open to the whole network, so `lab.torchrun` opens one that only this machine can reach. The
# scripts of labkit's experiments use a **FileStore** instead, which keeps the table in a file. On
# Windows, torch's `torchrun` does not start, so `lab.torchrun` starts the ranks itself, with the
# same variables.
#
# </details>

# %%
printed = lab.torchrun("hello.py", ranks=2)
print(printed)
guess.compare(float(printed.partition("became [")[2].split(",")[0]), "on each rank")

# %% [markdown]
# An **all-reduce** adds up one tensor from every rank, and writes the sum into all of them. It is a
# **collective**: a call that every rank must make. A rank that gets there first waits for the
# others, and if one of them never makes the call, the job hangs. The simplest collective is
# `dist.barrier()`: a **barrier** sends no tensor, and only waits for all ranks.

# %% [markdown]
# ## From an all-reduce to one model
#
# ![Both ranks begin with the weights 1 and 1. Their gradients differ: 2 and 6 on rank 0, and 4 and minus 2 on rank 1. An all-reduce gives both the sum, 6 and 4. Both divide it by 2, take a step, and end with the same weights, 0.7 and 0.8.](drawings/all-reduce.svg)
#
# If the ranks begin with the same weights, and always apply the same gradient, their weights stay
# the same for ever. They never need to send the weights again. **DDP**, or
# `DistributedDataParallel`, is a wrapper around your model that makes sure of both:
#
# 1. When you wrap the model, DDP copies rank 0's weights to all other ranks. That collective is a
#    **broadcast**.
# 2. During each `loss.backward()`, DDP all-reduces the gradients, and divides them by the world size.
#
# The mean of the gradients of two batches is the gradient of one batch of twice the size. So 2
# ranks with `batch_size=8` take the same step as one process with `batch_size=16`. The number of
# ranks × `batch_size` is called the effective batch size.
#
# Here is a real job on 2 ranks. Each has its own batches, so their losses differ. Yet the sums of
# their weights are equal after every epoch.

# %%
job = labkit.Experiment(launcher="warm", num_workers=0, samples=64, batch_size=8, epochs=4)
trained = lab.run(job, step="trained")

import matplotlib.pyplot as plt

figure, axes = plt.subplots(1, 2, figsize=(11, 3.6), layout="constrained")
for ax, column, title in zip(
    axes, ("loss", "weights"), ("Mean loss", "Sum of the weights"), strict=True
):
    for (rank, rows), look in zip(trained.epochs.groupby("rank"), ("o-", "x--"), strict=True):
        ax.plot(rows["epoch"], rows[column], look, ms=12, label=f"rank {rank}")
    ax.set(xlabel="Epoch", ylabel=title, xticks=range(4))
    ax.legend()

# %% [markdown]
# ## The four changes
#
# This is all that separates a script for one process from a DDP script. Remove the line that is
# marked `-`, and add those that are marked `+`.
#
# ```diff
#  def main():
#      model = nn.Linear(4, 1)
# +    model = DistributedDataParallel(model)                      # 2. average the gradients
#      optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
# -    loader = DataLoader(dataset, batch_size=8, shuffle=True)
# +    sampler = DistributedSampler(dataset)                       # 3. give each rank its share
# +    loader = DataLoader(dataset, batch_size=8, sampler=sampler)
#      for epoch in range(3):
# +        sampler.set_epoch(epoch)                                # 4. shuffle anew
#          for inputs, targets in loader:
#              ...
#
#  if __name__ == "__main__":
# +    dist.init_process_group("gloo")                             # 1. connect the ranks
#      main()
# +    dist.destroy_process_group()
# ```
#
# The training step itself does not change. DDP never sees the loader, so changes 3 and 4 are up to
# you. The next lesson is about them.

# %% [markdown]
# ## Exercise 1 (medium): from one process to two ranks
#
# Make the four changes to this script. Try it from memory first. The check starts it under `torchrun`
# with 2 ranks. Run the check after each change, and see what that change has fixed.

# %% tags=["exercise"]
# %%writefile my_ddp.py
import torch
import torch.distributed as dist
import torch.distributed.nn  # For a clean exit: see the end of this lesson.
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset


def main():
    points = torch.rand(64, 4, generator=torch.Generator().manual_seed(0))
    dataset = TensorDataset(points, points.sum(1, keepdim=True))
    model = nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    loader = DataLoader(dataset, batch_size=8, shuffle=True)
    for epoch in range(3):
        for inputs, targets in loader:
            loss = nn.functional.mse_loss(model(inputs), targets)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()


if __name__ == "__main__":
    main()

# %% tags=["wrong"]
# - model = nn.Linear(4, 1)
# + dist.init_process_group("gloo"); model = nn.Linear(4, 1)
# - shuffle=True)
# + sampler=DistributedSampler(dataset))

# %% tags=["solution"]
# %%writefile my_ddp.py
import torch
import torch.distributed as dist
import torch.distributed.nn  # For a clean exit: see the end of this lesson.
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset


def main():
    points = torch.rand(64, 4, generator=torch.Generator().manual_seed(0))
    dataset = TensorDataset(points, points.sum(1, keepdim=True))
    model = nn.Linear(4, 1)
    model = DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    sampler = DistributedSampler(dataset)
    loader = DataLoader(dataset, batch_size=8, sampler=sampler)
    for epoch in range(3):
        sampler.set_epoch(epoch)
        for inputs, targets in loader:
            loss = nn.functional.mse_loss(model(inputs), targets)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()


if __name__ == "__main__":
    dist.init_process_group("gloo")
    main()
    dist.destroy_process_group()

# %% tags=["check"]
lab.check("two-ranks", "my_ddp.py")

# %% [markdown] tags=["hint"]
# Begin with `init_process_group`, since both the wrapper and the sampler need the group. Remove
# `shuffle=True` when you add the sampler, because torch refuses the two together.

# %% [markdown]
# ## Exercise 2 (harder): be DDP yourself
#
# Write DDP's two jobs as two functions. The check gives each of 3 ranks different weights and
# different data. It calls your first function once, and your second between `backward()` and
# `optimizer.step()`. After 5 steps, your weights must be those that the real DDP gives.
#
# You need `dist.broadcast(tensor, src=0)` and `dist.all_reduce(tensor)`. Both change the tensor in
# place. A parameter's numbers are `parameter.data`, and its gradient is `parameter.grad`.

# %% tags=["exercise"]
# %%writefile my_averaging.py
import torch.distributed as dist


def copy_weights_from_rank_0(model):
    for parameter in model.parameters():
        pass  # Give every rank the numbers of rank 0.


def average_gradients(model):
    for parameter in model.parameters():
        pass  # Give every rank the mean of all ranks' gradients.


# %% tags=["wrong"]
# - pass  # Give every rank the numbers of rank 0.
# + dist.broadcast(parameter.data, src=0)
# - pass  # Give every rank the mean of all ranks' gradients.
# + dist.all_reduce(parameter.grad)

# %% tags=["solution"]
# %%writefile my_averaging.py
import torch.distributed as dist


def copy_weights_from_rank_0(model):
    for parameter in model.parameters():
        dist.broadcast(parameter.data, src=0)


def average_gradients(model):
    for parameter in model.parameters():
        dist.all_reduce(parameter.grad)
        parameter.grad /= dist.get_world_size()


# %% tags=["check"]
lab.check("average-by-hand", "my_averaging.py")

# %% [markdown] tags=["hint"]
# An all-reduce gives the sum. `dist.get_world_size()` is the number of ranks.

# %% [markdown]
# The real DDP computes the same, but sooner. It sends many small gradients together in one bucket,
# and it sends the last layers' gradients while `backward()` is still working on the first layers.

# %% [markdown]
# ## Without labkit
#
# Start your script in a terminal with `torchrun --nproc-per-node 2 my_ddp.py`. To give it workers,
# add `num_workers=2` to its loader, and keep the main guard. On GPUs, each rank must also choose its
# own device before anything else. torchrun gives it `LOCAL_RANK`, its number on this machine:
#
# ```python
# device = int(os.environ["LOCAL_RANK"])
# torch.cuda.set_device(device)
# dist.init_process_group("nccl")
# model = DistributedDataParallel(model.to(device))
# ...
# for inputs, targets in loader:
#     inputs, targets = inputs.to(device), targets.to(device)
# ```
#
# Every rank runs every line, so let only one of them save the model. Your own model is inside the
# wrapper, as `model.module`:
#
# ```python
# if dist.get_rank() == 0:
#     torch.save(model.module.state_dict(), "model.pt")
# ```
#
# A script can also start its own ranks, with `torch.multiprocessing.spawn(train, nprocs=2)`.
# labkit's experiments start their own ranks too. With `launcher="warm"` they fork them, which is
# quicker.

# %% [markdown]
# ## Explore
#
# Change `launcher` from `python`, which is one process, to `torchrun`, and find the process group
# and the wrapper among the marked lines. Then press Run, and see which rank reads which sample.

# %% tags=["explorer"]
lab.explorer(
    labkit.Experiment(launcher="python", num_workers=0, samples=64, batch_size=8),
    show=["launcher", "ranks", "num_workers", "batch_size"],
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
# - Every rank runs the same script, with its own copy of the model and its own batches.
# - DDP copies rank 0's weights once, and averages the gradients in every `backward()`.
# - A DDP script needs a process group, the wrapper, a `DistributedSampler` and `set_epoch`.
# - Every rank must make every collective call, or the job hangs.

# %% [markdown]
# ## When this does not hold
#
# Several ranks match one large batch only if the samples do not affect each other. Batch
# normalisation does use the other samples, and on each rank it sees only that rank's batch. A model
# that is too large for one GPU needs other tools, such as FSDP, which gives each rank only a part of
# the weights.
#
# On a busy machine, a gloo script can finish its training and then crash as it exits, with "terminate
# called without an active exception". The cause is in torch. DDP imports `torch.distributed.nn`, and
# that module holds on to any process group that exists by then. So gloo's threads are still running
# while Python shuts down. Exercise 1 avoids this in two ways, and you need both. It imports
# `torch.distributed.nn` at the top, before there is a group. And its model is a local variable of
# `main()`, so the model is gone before `destroy_process_group` is called.

# %% [markdown]
# ## Further reading
#
# - [Distributed Data Parallel](https://docs.pytorch.org/docs/stable/notes/ddp.html), PyTorch's design
#   note on buckets and on what happens in each pass.
#
# Next: [4. Does DDP split my data?](04_splitting_data.ipynb)
