# %% [markdown]
# # 6. Why two processes on each GPU, and why are two GPUs slower than one?
#
# > "Each GPU shows my trainer and one more process of 1,065 MiB, with the same PID on both. And 250
# > steps take 96 s on one GPU but 112 s on two. The code feeds the trainers through queues. Does
# > that add anything over a `DataLoader`?"
#
# A user of OpenNMT-py, a translation toolkit, reported those figures on a public forum.
#
# In this lesson you will name the extra process, compare one rank with two fairly, and measure
# whether the queue earns its place. It takes about 20 minutes.

# %%
import labkit

lab = labkit.lesson("producer-and-throughput")

# %% [markdown]
# ## The extra process
#
# With `feed="producer"`, the ranks load nothing. One **producer** process loads every batch and
# moves it to a rank's GPU. It then puts it in that rank's **queue**, a line of items that one process
# fills and another empties. A **trainer** is just a rank.
#
# Without a GPU this runs on the stand-in from lesson 5.

# %%
fed = labkit.Experiment(
    launcher="warm", device="auto", feed="producer", ranks=2, num_workers=0, samples=5_000
)
produced = lab.run(fed, step="producer")
ax = labkit.plot.gpu_processes(produced)

# %% [markdown]
# **The extra process is the producer.** To put a batch on a GPU it needs a context there. So it
# appears on every GPU that the ranks use, with one PID.
#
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
    f"{producer['tensor_mib']:,.0f} MiB of that is for batches. The rest is its context."
)

# %% [markdown]
# The asker's was larger. The size of a context depends on the GPU and on the version of CUDA.
#
# ## Are two ranks slower?
#
# A **step** is one batch on every rank, followed by one update of the model. We make the model wide,
# so that computing takes most of a step. These runs use the CPU. Each rank gets one of its
# **cores**, the parts that can compute at the same time.

# %%
guess = lab.predict(
    "Going from one rank to two, what happens to the time per step?",
    {"it halves": 0.7, "it stays about the same, or grows": float("inf")},
)
guess

# %%
heavy = labkit.Experiment(
    launcher="warm", num_workers=0, dataset="flat", samples=40_960, model_width=768, batch_size=1024
)
scaling = lab.sweep(heavy, ranks=[1, 2], repeats=3, step="scaling")
ax = labkit.plot.throughput(scaling)

# %%
one, two = scaling.where(ranks=1), scaling.where(ranks=2)
guess.compare(two.value("step_s") / one.value("step_s"), "times the time per step")
gain = two.value("samples_per_s") / one.value("samples_per_s")
lab.say(f"Two ranks read {gain:.2f} times the samples per second.")

# %% [markdown]
# Each rank still works through a whole batch per step, and then waits for the all-reduce. So a step
# does not get shorter. **But a step on two ranks covers twice the data.** Compare **throughput**, the
# samples per second, and never the time for a fixed number of steps.
#
# The asker's two GPUs did about twice the work in those 112 s. Their own log showed it: 15,592 words
# per second on one GPU and 24,310 on two, which is 1.56 times as many.
#
# ## Does the queue earn its place?
#
# Give the job some extra work on each sample, like cropping an image (`augment="worker"`), and feed
# it in three ways. These runs start cold, so that their memory is that of a real job.

# %%
job = labkit.Experiment(
    ranks=2, dataset="dicts", samples=40_000, augment="worker", start_method="fork", model_width=256
)
feeds = lab.run(job, num_workers=0, feed="producer", label="one producer", step="one-producer")
feeds += lab.run(job, num_workers=0, label="a loader per rank, no workers", step="no-workers")

# %%
feeds += lab.run(job, num_workers=1, label="a loader per rank, 1 worker each", step="one-worker")
ax = labkit.plot.compare(feeds, "samples_per_s")

# %% [markdown]
# A producer or a worker adds speed only if it has a core to run on. With 2 cores, the two ranks
# already use both, so neither can add much there.
#
# In the table, `data_wait_s` is how long a rank waited for batches after its first.

# %%
table = feeds.summary.set_index("label")[["samples_per_s", "data_wait_s", "total_pss_mib"]]
table.round(1)

# %%
producer, loaders = table.iloc[0], table.iloc[2]
lab.say(
    f"Against a loader with one worker per rank, the producer gave "
    f"{producer['samples_per_s'] / loaders['samples_per_s']:.2f} times the throughput. "
    + (
        "So here the queue adds no speed."
        if producer["samples_per_s"] < 1.1 * loaders["samples_per_s"]
        else "So here the queue does add speed."
    )
)

# %% [markdown]
# **A `DataLoader` with workers already is a set of producers with queues**, and it adds more of them
# with every rank. A single producer must keep up with all the ranks alone.
#
# What a producer can save is memory, because only it holds the dataset. Against that, it is one more
# process with torch in it. Set its row beside the one without workers: a small dataset does not repay
# that. A `SharedList` (lesson 3) saves the copies without the extra process.
#
# ## Exercise 1: take the producer off the GPUs
#
# `moves_batches` says who moves a batch to the GPU: the `"producer"` or the `"trainer"`. Set it so that
# the producer needs no context. That would free the asker's 1,065 MiB on each GPU.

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
# ## Exercise 2: from step time to throughput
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
# ## Explore
#
# Run with 1 rank and with 2. Then press **Clear**, lower `batch_size` to 32 and compare again. The
# all-reduce stays the same size, while the work per step shrinks.

# %% tags=["explorer"]
lab.explorer(
    heavy.replace(samples=10_240),
    show=["ranks", "model_width", "batch_size", "feed", "moves_batches", "device"],
    plots=[labkit.plot.throughput, labkit.plot.compare],
)

# %% [markdown]
# ## Key points
#
# - One PID on every GPU is a process that touches them all. Here it is the batch producer.
# - Let each trainer move its own batches. Then the producer needs no context.
# - More ranks make a step larger, not shorter. Compare samples per second.
# - Start with a `DataLoader` per rank.
#
# ## When this does not hold
#
# A producer is useful when the data can be read only once, as from a live feed, or when batches must
# be balanced across ranks. Two ranks can really be slower than one: when steps are tiny, the link
# between them is slow, or they share one core or one GPU.
#
# Next: [7. Sharing a machine](07_sharing_a_machine.ipynb)
