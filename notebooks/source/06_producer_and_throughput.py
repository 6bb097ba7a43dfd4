# %% [markdown]
# # 6. Why is my second GPU not twice as fast?
#
# > "250 steps take 96 s on one GPU but 112 s on two. And each GPU shows my trainer and one more
# > process of 1,065 MiB, with the same PID on both. The code feeds the trainers through queues. Does
# > that add anything over a `DataLoader`?"
#
# A user of OpenNMT-py, a translation toolkit, reported those figures on a public forum.
#
# In this lesson you will compare one rank with two fairly. Then you will spoil the gain in three ways,
# and learn the sign of each. It takes about 25 minutes, and uses the photos of
# [lesson 9](09_how_many_workers.ipynb).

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
# A **step** is one batch on every rank, followed by one update of the model. In `photos`, each step
# sleeps for 0.1 s, which leaves the CPU as free as a GPU would. So each rank acts as if it had a GPU
# of its own. One worker per rank reads the JPEG files.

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
# Each rank still works through a whole batch, so a step does not get shorter. **But a step on two
# ranks covers twice the data.** Compare **throughput**, the samples per second, and never the time for
# a fixed number of steps. We call the ratio of the two throughputs the **gain**. At best it is 2.
#
# So the asker's second GPU did help. Their log counts words per second: 15,592 on one GPU and 24,310 on two.
# That is a gain of 1.56. Where can the rest go?
#
# ## Case 1: the ranks share the cores
#
# A second GPU brings no second CPU. A **core** is a part of the CPU that can compute on its own, and
# the workers of all ranks share the same ones. Make the steps very quick, and give each rank a worker
# for every core, up to 8.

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
# The top row is rank 0. Its orange blocks are waits for data, and their share of the time is the **wait
# share**. If one rank's workers already fill the cores, a second rank only splits the same batches
# between two GPUs. The cure is cheaper samples or more cores, as in lesson 9.
#
# ## Case 2: one producer feeds them all
#
# This is the asker's design. With `feed="producer"`, the ranks load nothing. One **producer** process
# reads every batch and puts it in a rank's **queue**, a line of items that one process fills and another
# empties.
#
# The steps take 0.1 s again. Each file now takes 8 ms to arrive from storage, so reading a batch takes
# nearly as long as a step, and needs little of a core. We feed the ranks in two ways.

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
# A single producer must keep up with all the ranks alone. **A `DataLoader` with workers already is a
# set of producers with queues,** and it adds more of them with every rank. So the asker's queues add no
# speed.
#
# The producer also explains the asker's extra process. It moves each batch to a rank's GPU, so it
# needs a **context** there: CUDA's code and bookkeeping for one process. It appears on every GPU, with
# one PID. Without a GPU, this runs on the stand-in from lesson 5.

# %%
ax = labkit.plot.gpu_processes(lab.run(fed, step="producer"))

# %% [markdown]
# How large is it? This is the same job, recorded on a real GPU. That machine had only one, so all
# three processes share it.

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
# After each batch, the ranks average their gradients in an **all-reduce**. A sleeping step has none,
# so now we train a real model, with one core for each rank. Its data is short sentences, which take
# almost no time to read.
#
# An all-reduce grows with the model, but not with the batch. Try a large batch and a small one.

# %%
wide = labkit.Experiment(launcher="warm", num_workers=0, dataset="flat", model_width=768)
large = lab.sweep(wide.replace(batch_size=2048, samples=81_920), ranks=[1, 2], step="large-batch")
small = lab.sweep(wide.replace(batch_size=8, samples=6_400), ranks=[1, 2], step="small-batch")
lab.say(f"The gain is {ratio(large):.1f} with batches of 2,048, and {ratio(small):.1f} with 8.")

# %% [markdown]
# With a small batch, there is little work between two all-reduces. On GPUs the sizes differ, but the
# cure is the same: more samples per step.
#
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
ax.set_title("What the second rank gave", loc="left", weight="bold")
ax.invert_yaxis()

# %% [markdown]
# These runs are short, so other work on the machine can bend a gain, even past 2. If one looks odd, run its
# cell again.
#
# Run your job on one GPU and on two with `labkit watch`, and compare samples per second. If the gain
# is low, the wait share says where to look.
#
# | With two ranks | The cause | What helps |
# | --- | --- | --- |
# | Long waits, and all cores busy | Shared cores | Cheaper samples, or more cores |
# | Long waits, and idle cores | Too few readers | A loader per rank, with more workers |
# | Hardly any waits | The all-reduce, or one slow rank | Larger batches, and equal work for each rank |
#
# ## Exercise 1: from step time to throughput
#
# Your log gives only seconds per step. Return the samples per second. `batch_size` is per rank. The
# check compares your formula with two real runs.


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
# ## Exercise 2: take the producer off the GPUs
#
# Suppose that you must keep the producer. `moves_batches` says who moves a batch to the GPU: the
# `"producer"`, or the `"trainer"`, which is the rank. Set it so that the producer needs no context. That
# would free the asker's 1,065 MiB on each GPU.

# %% tags=["exercise"]
mine = fed.replace(moves_batches="producer")

# %% tags=["wrong"]
mine = fed.replace(pin_memory=True)

# %% tags=["solution"]
mine = fed.replace(moves_batches="trainer")

# %% tags=["check"]
lab.check("producer-off-the-gpus", mine)

# %% [markdown] tags=["hint"]
# Each trainer has a context on its GPU anyway.

# %% [markdown]
# ## Explore
#
# Press **Run** with 2 ranks, and then with 1. Then press **Clear**, lower `sleep_s` to 0.005 as for a
# faster GPU, and run both again. Try 4 ranks too. When does the gain fall?

# %% tags=["explorer"]
lab.explorer(
    photos,
    show=["ranks", "num_workers", "sleep_s", "latency_s", "feed"],
    plots=[labkit.plot.throughput, labkit.plot.steps],
)

# %% [markdown]
# ## Key points
#
# - More ranks make a step larger, not shorter. Compare samples per second.
# - A second GPU needs twice the batches. If they do not come, the wait share shows it.
# - Start with a `DataLoader` for each rank. One producer cannot grow with the ranks.
# - One PID on every GPU is a process that touches them all. Let each rank move its own batches.
# - If nobody waits for data, give each step more work for its all-reduce.
#
# ## When this does not hold
#
# These gains were measured with sleeps and CPU ranks, not on two GPUs. A producer is useful when the data
# can be read only once, as from a live feed, or when batches must be balanced across ranks. It can also
# have workers of its own.
#
# Next: [7. Sharing a machine](07_sharing_a_machine.ipynb)
