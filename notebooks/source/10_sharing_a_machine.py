# %% [markdown]
# # 10. Sharing a machine
#
# One training runs well. When a second starts on the same machine, both become very slow, and memory
# runs short. What helps?
#
# After this lesson you can:
#
# - share the cores fairly among jobs and ranks,
# - move augmentation from the workers to the batch, so that you need fewer workers,
# - predict whether a large job will fit in memory.
#
# It takes about 30 minutes.

# %%
import labkit

lab = labkit.lesson("sharing-a-machine")
light = labkit.Experiment(launcher="warm", ranks=1, dataset="flat", samples=30_000)

# %% [markdown]
# ## Reproduce it
#
# A **thread** is one line of work inside a process, and a **core** runs one thread at a time. torch
# splits each large operation among several threads, by default about one for each core. It does not
# know about your other job.
#
# ```python
# torch.set_num_threads(cores)  # about what torch chooses by itself
# ```
#
# We give a job one thread for each of this machine's cores. We run it alone, and then twice at the
# same time.

# %%
guess = lab.predict(
    "Two jobs run at once, each with one thread per core. How fast is each, compared with one job alone?",
    {"under a third of the speed": 0.33, "about half": 0.75, "nearly as fast": float("inf")},
)
guess

# %%
job = labkit.Experiment(
    launcher="warm",
    ranks=1,
    num_workers=0,
    dataset="flat",
    samples=30_000,
    batch_size=256,
    model_width=512,
)
alone = lab.run(job, threads=lab.cores, label="one job, all cores", step="alone")
crowded = lab.run_together(
    [job.replace(threads=lab.cores, label="two jobs, each all cores")] * 2, step="crowded"
)
guess.compare(crowded.value("steps_per_s") / alone.value("steps_per_s"), "times the speed")

# %% [markdown]
# ## Change one thing: the threads
#
# Give each job half of the cores.

# %%
half = max(1, lab.cores // 2)
lab.script(job.replace(threads=half), since=job.replace(threads=lab.cores))

# %%
fair = lab.run_together(
    [job.replace(threads=half, label="two jobs, each half the cores")] * 2, step="fair"
)
ax = labkit.plot.compare(alone + crowded + fair, "steps_per_s")

# %% [markdown]
# The bars show the speed of each job. Having more threads than cores is called **oversubscription**,
# and it can cost far more than half of the speed.
#
# ![Two jobs with two threads each share two cores. A thread finishes its part quickly, and then keeps its core while it waits for its partner, which has none. With one thread each, every job has a core to itself and nobody waits.](drawings/threads-on-cores.svg)
#
# An operation ends only when all its threads are done. If one of them has no core, the others wait
# for it. A waiting thread does not give up its core, because it expects a short wait. So the other
# job's threads cannot use that core either.
#
# So call `torch.set_num_threads`, with a number that lets all threads together fit the cores. From
# outside, `OMP_NUM_THREADS=1 python train.py` does the same. `torchrun` sets one thread for each rank
# when it starts several, but `mp.spawn` does not.

# %% [markdown]
# ## Getting by with fewer workers
#
# Workers need cores and memory too, and you need many only when preparing a sample is slow. Often the
# slow part is **augmentation**: a change to each sample, such as a crop or a flip. There are three
# places for such work:
#
# | Place | When it runs | What it suits |
# | --- | --- | --- |
# | `"worker"` | in the loader, one sample at a time | anything |
# | `"precomputed"` | once, before training | work that is the same in every epoch |
# | `"device"` | in the training loop, on a whole batch | work that tensor operations can do |
#
# This is the change from the first place to the last:

# %%
lab.script(light.replace(augment="device"), since=light.replace(augment="worker"))

# %%
places = lab.sweep(light.replace(augment="worker"), num_workers=[0, 2], step="in-workers")
places += lab.sweep(
    light.replace(num_workers=0), augment=["precomputed", "device"], step="elsewhere"
)
ax = labkit.plot.compare(places, "samples_per_s")

# %%
best = places.summary.loc[places.summary["samples_per_s"].idxmax()]
lab.say(f"The fastest was `augment={best['augment']!r}` with {best['num_workers']} workers.")

# %% [markdown]
# Each call of an operation has a fixed cost, so one call on a whole batch is far cheaper than one
# call for each sample, even on a CPU. The time of precomputing is not in these bars.
#
# Do workers win if they have cores to spare? These runs were recorded on a machine with 16 cores,
# where `"device"` did the work on a real GPU.

# %%
real = lab.from_gpu_machine(
    labkit.Experiment(launcher="warm", ranks=1, dataset="flat", start_method="fork", device="cuda"),
    augment=["worker", "device"],
    num_workers=[0, 4],
    step="augmenting",
)
ax = labkit.plot.compare(real, "samples_per_s")
on_gpu = real.where(augment="device", num_workers=0).value("samples_per_s")
in_workers = real.where(augment="worker", num_workers=4).value("samples_per_s")
lab.say(
    f"On the recorded GPU, augmenting there with no workers gave {on_gpu / in_workers:.1f} times the "
    "samples per second of augmenting in 4 workers. With augmentation on the GPU, adding 4 workers gained "
    f"{real.where(augment='device', num_workers=4).value('samples_per_s') / on_gpu - 1:.0%} more."
)

# %% [markdown]
# So workers with spare cores do help. But for this work, augmenting whole batches on the GPU was
# faster than using 4 workers. More workers were not tried, and enough of them might catch up, but
# each would cost a core and memory. So precompute what you can, and augment whole batches where you
# can.

# %% [markdown]
# ## Will it fit?
#
# Two jobs share torch's libraries, but each has its own heap and its own data. So together they need
# about the sum of their memory. To lower that, let both map the same data file, as in lesson 7.
#
# You can predict a job's memory before you start it:
#
#     memory = what is paid once + ranks × (one rank + num_workers × one worker)
#
# labkit's forecast measures those three amounts in a few small trial runs, which it calls pilots, and
# scales them up. Let us ask about a job that is too large to try: 8 ranks with 16 workers each, on a
# list of 400,000 dicts.
#
# <details><summary>On macOS and Windows</summary>
#
# A forecast needs PSS, so its pilots are recorded ones there.
#
# </details>

# %%
large = labkit.Experiment(
    ranks=8, num_workers=16, samples=400_000, dataset="dicts", start_method="fork"
)
as_list = lab.forecast(large, step="list")
as_list

# %% [markdown]
# Each of the 8 ranks holds the whole list. A worker costs far less here than in lesson 7, because
# each of the 128 workers reads under 1% of the list, too little to touch most of its pages, and
# then ends with the epoch. Persistent workers would read new samples in every epoch, and grow far
# larger.
#
# In the formula for the first batch, "starts in a row" counts the workers that must start one after
# another, because they share a rank or a core.
#
# Now the same data in a **SharedList**, of which the machine holds one copy:

# %%
as_shared = lab.forecast(large.replace(dataset="shared"), step="shared")
lab.say(
    f"Forecast: {as_list['total_pss_mib'] / 1024:.0f} GiB as a list, and "
    f"{as_shared['total_pss_mib'] / 1024:.0f} GiB as a `SharedList`. Neither was run at this size."
)

# %% [markdown]
# ## Exercise 1 (warm-up): fair threads
#
# A machine has `cores` cores, and runs `jobs` jobs. Each job has `ranks` ranks. Return the threads
# for each rank. Use as many as fit, but a rank always needs at least one. Assume that there are no
# workers.


# %% tags=["exercise"]
def threads_per_rank(cores, jobs, ranks):
    return cores


# %% tags=["wrong"]
def threads_per_rank(cores, jobs, ranks):
    return cores // jobs


# %% tags=["solution"]
def threads_per_rank(cores, jobs, ranks):
    return max(1, cores // (jobs * ranks))


# %% tags=["check"]
lab.check("fair-threads", threads_per_rank)

# %% [markdown] tags=["hint"]
# Count all the ranks on the machine first. `//` divides and rounds down.

# %% [markdown]
# ## Exercise 2 (medium): augment a whole batch
#
# This function mirrors each image with a chance of one half. `images` has the shape (batch, channels,
# height, width). Its loop makes several calls for every image, which is as slow as doing it in the
# dataset.
#
# Rewrite it without a loop, so that it could run on the GPU in the training loop. Each image must
# still get a random choice of its own.

# %% tags=["exercise"]
import torch


def random_flip(images):
    flipped = []
    for image in images:
        flipped.append(image.flip(-1) if torch.rand(1) < 0.5 else image)
    return torch.stack(flipped)


# %% tags=["wrong"]
import torch


def random_flip(images):
    return images.flip(-1) if torch.rand(1) < 0.5 else images


# %% tags=["solution"]
import torch


def random_flip(images):
    chosen = torch.rand(len(images), 1, 1, 1, device=images.device) < 0.5
    return torch.where(chosen, images.flip(-1), images)


# %% tags=["check"]
lab.check("flip-a-batch", random_flip)

# %% [markdown] tags=["hint"]
# Mirror the whole batch, and draw one random number for each image, in the shape (batch, 1, 1, 1).
# `torch.where(condition, a, b)` takes `a` where the condition holds, and `b` elsewhere.

# %% [markdown]
# ## Without labkit
#
# `nproc` prints how many cores you may use, and `torch.get_num_threads()` how many threads a rank
# takes. `top -H` lists single threads. The load average in its first line is how many threads want
# to run. If it stays well above the number of cores, the machine is oversubscribed. `free -h` shows
# the memory that is still available.

# %% [markdown]
# ## Explore
#
# Press Sweep, and find the fastest number of workers. A worker can add speed only while a core is
# idle, so on a small machine the curve may be flat, or fall. Then set `augment` to `device`, and
# sweep again. Which gains more on your machine, the workers or moving the work?

# %% tags=["explorer"]
lab.explorer(
    light.replace(augment="worker"),
    show=["num_workers", "augment", "threads", "model_width"],
    plots=[labkit.plot.speed],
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
# - Count the threads of all ranks of all jobs. Keep them, and the busy workers, within the cores.
# - Work on whole batches, or once in advance. Then lower `num_workers`.
# - Measure a small job, and scale it up, before you start a large one.

# %% [markdown]
# ## When this does not hold
#
# Workers that wait for a disk or a network use little CPU, so more of them than cores can help.
# Work that you move to the GPU competes with the model there, and so does a second job on the same
# GPU. A forecast assumes that memory grows in proportion to the samples, so it cannot see memory
# that keeps growing with time.

# %% [markdown]
# ## Further reading
#
# - [Multiprocessing best practices](https://docs.pytorch.org/docs/stable/notes/multiprocessing.html),
#   on CPU oversubscription.
#
# Next: [11. Streams and threads](11_streams_and_threads.ipynb)
