# %% [markdown]
# # 9. Why is my second GPU not twice as fast?
#
# A user reports that 250 steps take 96 s on one GPU, but 112 s on two. Each GPU also shows one
# extra process of 1,065 MiB, with the same PID on both. Their code feeds the ranks through queues.
# Is that any better than a `DataLoader`? This comes from the forum post "World_size 2 and gpu-ranks
# 0 1 lead to two GPU processes per GPU", about OpenNMT-py, a translation toolkit.
#
# After this lesson you can:
#
# - compare one rank with two fairly,
# - tell four causes of a small gain apart,
# - keep one rank from holding up the others,
# - accumulate gradients with one all-reduce,
# - explain a process that appears on every GPU.
#
# It takes about 55 minutes.

# %%
import labkit

lab = labkit.lesson("producer-and-throughput")
photos = labkit.Experiment(
    launcher="warm", dataset="photos", samples=320, batch_size=8, num_workers=1, sleep_s=0.1
)
fed = labkit.Experiment(
    launcher="warm", device="auto", feed="producer", ranks=2, num_workers=0, samples=5_000
)

# %% [markdown]
# ## First, compare fairly
#
# Under DDP, a **step** is one batch on every rank, followed by one update of the model. We use the
# photos of lesson 2, with one worker for each rank. Each step sleeps for 0.1 s, so each rank acts
# as if it had a GPU of its own. These ranks use no CUDA, so the script can fork them, which saves
# you a few seconds.

# %%
lab.script(photos, since=photos.replace(ranks=1))

# %%
guess = lab.predict(
    "Going from one rank to two, what happens to the time per step?",
    {"it halves": 0.7, "it stays about the same, or grows": float("inf")},
)
guess

# %%
healthy = lab.sweep(photos, ranks=[1, 2], step="scaling")
ax = labkit.plot.throughput(healthy)


def ratio(runs, figure="samples_per_s"):
    """A figure with two ranks, divided by that with one."""
    return runs.where(ranks=2).value(figure) / runs.where(ranks=1).value(figure)


guess.compare(ratio(healthy, "step_s"), "times the time per step")
lab.say(f"Two ranks read {ratio(healthy):.1f} times the samples per second.")

# %% [markdown]
# ![With one rank, four steps cover four batches. With two ranks, each step ends with an all-reduce, so four steps take a little longer, but they cover eight batches.](drawings/two-ranks.svg)
#
# Each rank still works through a whole batch, so a step does not get shorter. But a step on two ranks
# covers twice the data. So never compare the time for a fixed number of steps. Compare the
# **throughput**, in samples per second:
#
#     throughput = ranks × batch_size / time of one step
#
# We call the ratio of the two throughputs the gain, and at best it is 2.
#
# By the asker's times, the gain was 2 × 96 / 112 = 1.71. Their log also counts tokens, or pieces of
# words. It shows 15,592 per second on one GPU and 24,310 on two, which makes 1.56. The two gains
# would agree only if a step on two GPUs held exactly twice as many tokens. But sentences differ in
# length, and these numbers show that such a step held only about 1.8 times as many tokens. Either
# way, the second GPU did help. Why can a gain be less than 2? Here are four causes.

# %% [markdown]
# ## Case 1: the ranks share the cores
#
# A second GPU brings no second CPU, so the workers of all ranks share the same **cores**. Make the
# steps very quick, and give each rank a worker for every core, up to 8.

# %%
quick = photos.replace(sleep_s=0.002, num_workers=min(lab.cores, 8), samples=9_600, read_s=3)
crowded = lab.sweep(quick, ranks=[1, 2], step="crowded")
ax = labkit.plot.steps(crowded.where(ranks=2), count=12)
lab.say(
    f"On {lab.cores} cores the gain is {ratio(crowded):.1f}. With two ranks, training waits for data "
    f"{crowded.where(ranks=2).value('wait_share'):.0%} of its time."
    + (" This machine has cores to spare for the second rank." if lab.cores > 8 else "")
)

# %% [markdown]
# The top row is rank 0, and its orange blocks are waits for data. If one rank's workers already fill
# the cores, a second rank only splits the same batches between two GPUs. The cure is cheaper samples
# or more cores, as in lesson 2.

# %% [markdown]
# ## Case 2: one producer feeds them all
#
# This is the asker's design. The ranks load nothing. One **producer** process reads every batch, and
# puts it in the **queue** of one of the ranks:

# %%
lab.script(photos.replace(feed="producer", num_workers=0), at="for epoch")

# %% [markdown]
# The steps take 0.1 s again. Each file now takes 8 ms to arrive from storage, so reading a batch
# takes nearly as long as a step, and needs little of a core. We feed the ranks in two ways.

# %%
remote = photos.replace(latency_s=0.008)
one_producer = lab.sweep(
    remote.replace(feed="producer", num_workers=0), ranks=[1, 2], step="one-producer"
)

# %%
own_loaders = lab.sweep(remote, ranks=[1, 2], step="one-worker")
ax = labkit.plot.compare(one_producer + own_loaders, "samples_per_s", by=["feed", "ranks"])
lab.say(
    f"The gain is {ratio(one_producer):.1f} with one producer, and {ratio(own_loaders):.1f} with a "
    "loader and one worker for each rank."
)

# %% [markdown]
# This producer reads by itself, so it must keep up with all the ranks alone. You could give it
# workers, but you would have to add more by hand for every new rank. A `DataLoader` on each rank
# already is a set of readers with queues, and it grows with the ranks. So the asker's queues add no
# speed.
#
# The producer also explains the asker's extra process. It moves each batch to a rank's GPU, so it
# needs a **context** on every GPU, all under one PID. Without a GPU, this cell runs on the stand-in
# of lesson 8.

# %%
ax = labkit.plot.gpu_processes(lab.run(fed, step="producer"))

# %% [markdown]
# How large is that context? This is the same job, recorded on a real GPU. That machine had only one,
# so all three processes share it.

# %%
real = lab.from_gpu_machine(
    labkit.Experiment(
        launcher="warm", device="auto", feed="producer", ranks=2, num_workers=0, samples=5_000
    ),
    step="producer",
)
ax = labkit.plot.gpu_processes(real)
producer = real.gpus.query("role == 'producer'").iloc[0]
lab.say(
    f"On the recorded GPU, the producer holds {producer['gpu_mib']:,.0f} MiB. Only "
    f"{producer['tensor_mib']:,.0f} MiB of that is for batches. The rest is its context, whose size "
    "depends on the GPU and on the version of CUDA."
)

# %% [markdown]
# ## Case 3: the ranks talk more than they work
#
# After each batch, the ranks average their gradients in an **all-reduce**. Our steps so far only
# slept, so they made no all-reduce. Now we train a real model, with one core for each rank. Its
# data is short sentences, which take almost no time to read.
#
# The time of an all-reduce grows with the model, but not with the batch. So try a large batch and a
# small one.

# %%
wide = labkit.Experiment(launcher="warm", num_workers=0, dataset="flat", model_width=768)
large = lab.sweep(wide.replace(batch_size=2048, samples=81_920), ranks=[1, 2], step="large-batch")
small = lab.sweep(wide.replace(batch_size=8, samples=6_400), ranks=[1, 2], step="small-batch")
lab.say(f"The gain is {ratio(large):.1f} with batches of 2,048, and {ratio(small):.1f} with 8.")

# %% [markdown]
# With a small batch, there is little work between two all-reduces. On GPUs the sizes differ, but the
# cure is the same: more samples for each all-reduce.
#
# If a larger batch does not fit in memory, use **gradient accumulation**: run the backward pass on
# several batches, and then make one update. Their gradients add up, so:
#
#     effective batch size = ranks × batch_size × batches for each update
#
# That alone saves no all-reduce, because DDP makes one in every backward pass. Inside
# `with model.no_sync():` it makes none, and each rank keeps its own gradients until the next
# backward pass outside that block. You will use this in exercise 5.

# %% [markdown]
# ## Case 4: one rank is slow
#
# An all-reduce needs every rank, so each step takes as long as it does on the slowest one. That rank
# is called a **straggler**. In this script, rank 0 uploads the weights to a dashboard after each
# step. Sleeps stand for the GPU and for the network.

# %%
# %%writefile lesson_upload.py
import time

import torch
import torch.distributed as dist
import torch.distributed.nn  # For a clean exit: see the end of lesson 3.
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler


def upload(step, weights):
    time.sleep(0.04)


dist.init_process_group("gloo")
model = DistributedDataParallel(torch.nn.Linear(8, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
data = torch.rand(1280, 8)
for step, inputs in enumerate(DataLoader(data, 8, sampler=DistributedSampler(data))):
    optimizer.zero_grad()
    time.sleep(0.05)
    model(inputs).square().mean().backward()
    optimizer.step()
    if dist.get_rank() == 0:
        upload(step, model.module.weight.detach())
del model  # Also for a clean exit.
dist.barrier()
dist.destroy_process_group()

# %%
uploading = lab.watch("lesson_upload.py", ranks=2, step="slow-rank")
ax = labkit.plot.ranks(uploading, count=8)
lab.say(
    f"Rank 1 uploads nothing, and yet it waits for rank 0 for {uploading.value('sync_share'):.0%} "
    "of its time."
)

# %% [markdown]
# ![Rank 0 uploads and then takes its step. Rank 1 takes its step at once, and then waits for as long as the upload took. Each step ends with an all-reduce, which begins only when both ranks have arrived.](drawings/slow-rank.svg)
#
# The share of its time that a rank waits for the others is its **sync share**. Note which rank shows
# it: the straggler hardly waits at all. So look for the rank with the smallest sync share, and then for
# what it does that the others do not. That is often logging or saving on rank 0, a slower disk, or
# longer sentences.
#
# Ranks can also be slow by turns. If each of 8 ranks stalls in a different 5% of the steps, the job
# stalls in 40% of them.

# %% [markdown]
# ## Which case is yours?

# %%
import matplotlib.pyplot as plt

cases = {
    "Healthy": healthy,
    "1. Shared cores": crowded,
    "2. One producer": one_producer,
    "3. Small batches": small,
}
figure, ax = plt.subplots(figsize=(8, 3), layout="constrained")
bars = ax.barh(list(cases), [ratio(runs) for runs in cases.values()], color="#56B4E9")
waits = [runs.where(ranks=2).value("wait_share") for runs in cases.values()]
labels = [
    f"{gain:.1f}, waits {wait:.0%}" for gain, wait in zip(bars.datavalues, waits, strict=True)
]
ax.bar_label(bars, labels, padding=4)
ax.set(xlabel="Gain from the second rank, and the wait share with two", xlim=(0, 2.8))
ax.set_title("What the second rank gave in cases 1 to 3", loc="left", weight="bold")
ax.invert_yaxis()

# %% [markdown]
# These runs are short, so other work on the machine can distort a gain, even past 2. If one looks
# odd, run its cell again.
#
# For your own job, compare the samples per second on one GPU and on two. If the gain is low, the
# **wait share** and the sync share say where to look.
#
# | With two ranks | The cause | What helps |
# | --- | --- | --- |
# | Long waits for data, and all cores busy | Shared cores | Cheaper samples, or more cores |
# | Long waits for data, and idle cores | Too few readers | A loader for each rank, with more workers |
# | Hardly any waits | The all-reduce | Larger batches, or accumulation with `no_sync` |
# | Long waits for other ranks | A straggler | Equal work for each rank, and extra work in a thread |

# %% [markdown]
# ## Exercise 1 (warm-up): from step time to throughput
#
# Your log gives only the seconds for each step. Return the samples per second. `batch_size` is the
# size of one rank's batch. The check compares your formula with two real runs.


# %% tags=["exercise"]
def samples_per_second(step_s, batch_size, ranks):
    return ...


# %% tags=["wrong"]
def samples_per_second(step_s, batch_size, ranks):
    return batch_size / step_s


# %% tags=["solution"]
def samples_per_second(step_s, batch_size, ranks):
    return ranks * batch_size / step_s


# %% tags=["check"]
lab.check("throughput", samples_per_second)

# %% [markdown] tags=["hint"]
# How many samples do all the ranks together get through in one step?

# %% [markdown]
# ## Exercise 2 (warm-up): take the producer off the GPUs
#
# Suppose that you must keep the producer. `moves_batches` says who moves a batch to the GPU: the
# `"producer"`, or the `"trainer"`, which is the rank. Set it so that the producer needs no context,
# which would free the asker's 1,065 MiB on each GPU. `lab.script(mine, since=fed)` shows the line
# that this removes.

# %% tags=["exercise"]
mine = fed.replace(moves_batches="producer")

# %% tags=["wrong"]
mine = fed.replace(pin_memory=True)

# %% tags=["solution"]
mine = fed.replace(moves_batches="trainer")

# %% tags=["check"]
lab.check("producer-off-the-gpus", mine)

# %% [markdown] tags=["hint"]
# Each rank has a context on its GPU anyway.

# %% [markdown]
# ## Exercise 3 (medium): measure the throughput of a job
#
# Write the measurement for a real DDP script. Each rank calls your function with the samples that it
# has trained on, and the seconds that this took. Return the throughput of the whole job, on every
# rank. The ranks' numbers differ, and a job is only done when its slowest rank is.
#
# `dist.all_reduce(tensor)` gives the sum, and `dist.all_reduce(tensor, op=dist.ReduceOp.MAX)` the
# largest value.

# %% tags=["exercise"]
# %%writefile my_throughput.py
import torch
import torch.distributed as dist


def job_throughput(samples, seconds):
    return samples / seconds


# %% tags=["wrong"]
# - return samples / seconds
# + return dist.get_world_size() * samples / seconds

# %% tags=["solution"]
# %%writefile my_throughput.py
import torch
import torch.distributed as dist


def job_throughput(samples, seconds):
    all_samples = torch.tensor(samples)
    longest = torch.tensor(seconds)
    dist.all_reduce(all_samples)
    dist.all_reduce(longest, op=dist.ReduceOp.MAX)
    return all_samples.item() / longest.item()


# %% tags=["check"]
lab.check("job-throughput", "my_throughput.py")

# %% [markdown] tags=["hint"]
# Put each number in a tensor of its own. Add up the samples, and take the longest time.

# %% [markdown]
# ## Exercise 4 (medium): fix the straggler
#
# This is the loop of case 4. Keep every upload, but let no step wait for one.
# `pool.submit(function, *arguments)` runs a function in a background thread, and returns at once. The
# `with` block ends only when all those calls are done.

# %% tags=["exercise"]
# %%writefile my_upload.py
from concurrent.futures import ThreadPoolExecutor

import torch
import torch.distributed as dist


def train(model, loader, upload):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with ThreadPoolExecutor(max_workers=1) as pool:
        for step, inputs in enumerate(loader):
            optimizer.zero_grad()
            model(inputs).square().mean().backward()
            optimizer.step()
            if dist.get_rank() == 0:
                upload(step, model.module.weight.detach())


# %% tags=["wrong"]
# - upload(step, model.module.weight.detach())
# + pool.submit(upload, step, model.module.weight.detach())

# %% tags=["solution"]
# - upload(step, model.module.weight.detach())
# + pool.submit(upload, step, model.module.weight.detach().clone())

# %% tags=["check"]
lab.check("upload-aside", "my_upload.py")

# %% [markdown] tags=["hint"]
# `detach()` makes no copy. What does the next `optimizer.step()` do to that tensor, while the thread
# is still uploading it?

# %% [markdown]
# ## Exercise 5 (harder): accumulate with one all-reduce
#
# `update` gets a DDP model and a list of equally large batches. It must change the weights just as one
# large batch would, with a single all-reduce. As it stands, it has two faults.
#
# DDP decides in the forward pass whether the backward pass will make an all-reduce. `nullcontext()` is
# a `with` block that does nothing.

# %% tags=["exercise"]
# %%writefile my_update.py
from contextlib import nullcontext

from torch.nn.functional import mse_loss


def update(model, optimizer, batches):
    optimizer.zero_grad()
    for number, (inputs, targets) in enumerate(batches, start=1):
        with nullcontext():
            loss = mse_loss(model(inputs), targets)
            loss.backward()
    optimizer.step()


# %% tags=["wrong"]
# - with nullcontext():
# + with nullcontext() if number == len(batches) else model.no_sync():

# %% tags=["solution"]
# - with nullcontext():
# + with nullcontext() if number == len(batches) else model.no_sync():
# - loss = mse_loss(model(inputs), targets)
# + loss = mse_loss(model(inputs), targets) / len(batches)

# %% tags=["check"]
lab.check("accumulate", "my_update.py")

# %% [markdown] tags=["hint"]
# Use `model.no_sync()` for every batch but the last. Each loss is a mean over its own batch, and the
# gradients of all the batches are added up.

# %% [markdown]
# ## Without labkit
#
# Log your `job_throughput` on one GPU and on two. `nvidia-smi` shows whether one PID is on every GPU,
# and `top` shows whether the cores are full. In a trace from `torch.profiler`, the all-reduces have
# `all_reduce` in their names. They are long on every rank but the straggler. Do not trust the GPU
# utilisation in `nvidia-smi` here: a GPU that waits for another in NCCL counts as busy.

# %% [markdown]
# ## Explore
#
# Press Run with 2 ranks, and then with 1. Then press Clear, lower `sleep_s` to 0.005, as for a faster
# GPU, and run both again. Try 4 ranks too. When does the gain fall?

# %% tags=["explorer"]
lab.explorer(
    photos,
    show=["ranks", "num_workers", "sleep_s", "latency_s", "feed"],
    plots=[labkit.plot.throughput, labkit.plot.steps],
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
# - More ranks make a step larger, and not shorter. Compare samples per second.
# - A second GPU needs twice the batches. If they do not come, the wait share shows it.
# - Start with a `DataLoader` for each rank, since its readers grow with the ranks and a single
#   producer's do not.
# - One PID on every GPU is a process that touches them all. Let each rank move its own batches.
# - Every step waits for the slowest rank. It is the one that does not wait for the others.
# - If no rank waits at all, give each all-reduce more samples: larger batches, or accumulation with
#   `no_sync`.

# %% [markdown]
# ## When this does not hold
#
# These gains were measured with sleeps and CPU ranks, and not on two GPUs. A producer is useful when
# the data can be read only once, as from a live feed, or when batches must be balanced across the
# ranks.

# %% [markdown]
# ## Further reading
#
# - [Distributed Data Parallel](https://docs.pytorch.org/docs/stable/notes/ddp.html) explains how DDP
#   hides part of the all-reduce behind the backward pass.
#
# Next: [10. Sharing a machine](10_sharing_a_machine.ipynb)
