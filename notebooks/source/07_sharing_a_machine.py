# %% [markdown]
# # 7. Sharing a machine
#
# > "One training runs fine. When I start a second on the same machine, both slow down, and
# > memory runs short. What helps?"
#
# In this lesson you will run two jobs side by side, share the cores fairly, get by with fewer
# workers, and predict whether a large job will fit. It takes about 25 minutes.

# %%
import labkit

lab = labkit.lesson("sharing-a-machine")
light = labkit.Experiment(launcher="warm", ranks=1, dataset="flat", samples=30_000)

# %% [markdown]
# ## Reproduce it
#
# A core runs one thread at a time. torch splits each large operation among several **compute
# threads**, by default about one per core. It does not know about your other job.
#
# We give a job one thread for each of the machine's cores, `lab.cores`. We run it alone, and then
# twice at the same time.

# %%
guess = lab.predict(
    "Two jobs run at once, each with one thread per core. How fast is each, against one alone?",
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
# Give each job half the cores.

# %%
half = max(1, lab.cores // 2)
fair = lab.run_together(
    [job.replace(threads=half, label="two jobs, each half the cores")] * 2, step="fair"
)
ax = labkit.plot.compare(alone + crowded + fair, "steps_per_s")

# %% [markdown]
# The bars show the speed of each job. More threads than cores is called **oversubscription**. An
# operation ends only when all its threads are done. If one of them has no core, the others wait for
# it, and they keep their cores busy while they wait. That can cost far more than half the speed.
#
# **Call `torch.set_num_threads`, so that all threads together fit the cores.** From outside,
# `OMP_NUM_THREADS=1 python train.py` does the same.
# `torchrun` sets one thread per rank when it starts several. `mp.spawn` does not.
#
# ## Getting by with fewer workers
#
# Workers need cores and memory too. You need them only when preparing samples is slow.
# **Augmentation** is work that alters each sample, such as cropping an image. It can be done in three
# places:
#
# | `augment` | Where | Suits |
# | --- | --- | --- |
# | `"worker"` | sample by sample, in the loader | anything |
# | `"precomputed"` | once, before training | work that is the same in every epoch |
# | `"device"` | on a whole batch, where the model is | work that tensor operations can do |
#
# With `num_workers=0`, the rank does the loader's work itself.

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
# One operation on a whole batch costs far less than one on each sample, even on a CPU. The time
# spent on precomputing is not in these bars.
#
# Would workers win if they had cores to spare? These runs were recorded on a machine with many cores
# and a real GPU. There, `"device"` does the work on the GPU.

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
    "samples per second of augmenting in 4 workers. Adding 4 workers to the GPU's way gained "
    f"{real.where(augment='device', num_workers=4).value('samples_per_s') / on_gpu - 1:.0%} more."
)

# %% [markdown]
# Spare cores do help, but moving the work helps more. So **precompute what you can, and augment whole
# batches on the training device. You then need fewer workers.**
#
# ## Will it fit?
#
# Two jobs share torch's libraries, but each has its own heap and its own data. So they need about the
# sum of their memory. To lower it, use fewer workers, and let both jobs map the same data file, as in
# lesson 3.
#
# A **forecast** runs a few small **pilots**, with at most a tenth of the samples and 2 workers. It
# then scales up what they cost. Ask about a job that is too large to try: 8 ranks with 16 workers
# each, on 400,000 dicts. A forecast needs PSS, so on macOS and Windows its pilots are recorded ones.

# %%
large = labkit.Experiment(
    ranks=8, num_workers=16, samples=400_000, dataset="dicts", start_method="fork"
)
as_list = lab.forecast(large, step="list")
as_list

# %% [markdown]
# Read the first formula from the inside: what one worker costs, what one rank costs, and what is paid
# once. Each rank holds the whole list, and there are 8 of them. In the second formula, "starts in a
# row" counts the worker starts that must wait for one another, because they share a rank or a core.
#
# A worker costs far less here than in lesson 3. Each of the 128 reads only a small part of the list, and
# ends with the epoch. Persistent workers would read new samples in every epoch, and grow far larger.
#
# Now the same data in a `SharedList`:

# %%
as_shared = lab.forecast(large.replace(dataset="shared"), step="shared")
lab.say(
    f"Forecast: {as_list['total_pss_mib'] / 1024:.0f} GiB as a list, and "
    f"{as_shared['total_pss_mib'] / 1024:.0f} GiB as a `SharedList`. Neither was run at this size."
)

# %% [markdown]
# ## Exercise 1: fair threads
#
# Return the threads for each rank, when `jobs` jobs of `ranks` ranks each share `cores` cores. Use as
# many as fit. A rank always needs at least one. Assume that there are no workers.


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
# ## Exercise 2: no workers at all
#
# The machine has no core to spare for workers. Without any, make this job read its samples with
# less than half the CPU time. Keep its samples and its batch size.

# %% tags=["exercise"]
mine = light.replace(num_workers=0, augment="worker")

# %% tags=["wrong"]
mine = light.replace(num_workers=0, augment=None)

# %% tags=["solution"]
mine = light.replace(num_workers=0, augment="device")

# %% tags=["check"]
lab.check("no-workers", mine)

# %% [markdown] tags=["hint"]
# Two of the three places will do. If the work were random, only one would be right.

# %% [markdown]
# ## Explore
#
# Press **Sweep**, and find the fastest number of workers. A worker can add speed only while a core is
# idle, and sending its batches costs time too. So on a small machine the curve may be flat, or fall. Then
# set `augment` to `device` and sweep again. Which did more, the workers or moving the work?

# %% tags=["explorer"]
lab.explorer(
    light.replace(augment="worker"),
    show=["num_workers", "augment", "threads", "model_width"],
    plots=[labkit.plot.speed],
)

# %% [markdown]
# ## Key points
#
# - Count the threads of all ranks of all jobs. Keep them, and the busy workers, within the cores.
# - Work on whole batches, or once in advance. Then lower `num_workers`.
# - Forecast a large job before you start it.
#
# ## When this does not hold
#
# Workers that wait for a disk or a network use little CPU, so more of them than cores can help. Two
# jobs on one GPU also compete for that GPU. A forecast assumes that memory grows in step with the
# samples, and cannot see a leak.
#
# Next: [8. Your own script](08_your_own_script.ipynb)
