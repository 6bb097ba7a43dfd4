# %% [markdown]
# # 6. Why does each worker take all that memory again?
#
# On the CPU, someone's training takes under 500 MB of RAM. On the GPU it takes about 2.3 GB, and
# each of its 4 workers seems to take 2.3 GB too. Which part of the job takes that memory, and does
# the job really need 11 GB? These numbers, from a forum post, are about **host memory**: the
# machine's RAM, and not the GPU's own.
#
# After this lesson you can:
#
# - add up a job's memory without counting anything twice,
# - read RSS, PSS and USS from the system yourself,
# - say how much CUDA and queued batches add.
#
# It takes about 40 minutes.

# %%
import labkit

lab = labkit.lesson("reading-memory")
experiment = labkit.Experiment(
    launcher="python", num_workers=4, start_method="fork", samples=50_000
)

# %% [markdown]
# ## Reproduce it
#
# We run one process with 4 forked **workers**, and look at it as `top` would.
#
# ```python
# loader = DataLoader(dataset, batch_size=1024, num_workers=4, multiprocessing_context="fork")
# ```
#
# <details><summary>On macOS and Windows</summary>
#
# These systems cannot say what forked workers share. So you will see recorded runs for fork, under a
# label, and measure spawn on your own machine.
#
# </details>

# %%
job = lab.run(experiment, step="forked")
job.processes[["role", "worker", "rss_mib"]].round()

# %% [markdown]
# That is the asker's view. **RSS** is all the memory that a process has in RAM, and by that measure
# each worker is nearly as large as the rank.

# %%
guess = lab.predict(
    "Add up the RSS of a rank and its forked workers. How much of that sum do they really take?",
    {"under half": 50, "most of it": 90, "all of it": float("inf")},
)
guess

# %% [markdown]
# The next picture sets that sum beside the sum of a better measure, PSS, which is explained below
# it. Its colours separate libraries, which are files of compiled code, from the **heap**, where a
# process keeps its objects.

# %%
ax = labkit.plot.job_memory(job)

# %%
guess.compare(100 * job.value("total_pss_mib") / job.value("total_rss_mib"), "% of the sum")

# %% [markdown]
# ## One page, counted several times
#
# The system hands out memory in **pages**, mostly of 4 KiB. After a **fork**, the rank and its
# workers use the very same pages. A process gets its own copy of a page only when it writes to it,
# which is called **copy on write**.
#
# ![Three processes share six pages. The rank also has two private pages, and each worker has one. The rank's RSS is 8, its PSS 4 and its USS 2. Each worker's RSS is 7, its PSS 3 and its USS 1. There are 10 pages in all. RSS adds up to 22, and PSS to 10.](drawings/shared-pages.svg)
#
# All three measures count private pages in full. They differ in how they count a page that n
# processes share:
#
# | Measure | A shared page counts as | Use it for |
# | --- | --- | --- |
# | RSS (resident set size) | 1 | nothing that you add up |
# | **PSS** (proportional set size) | 1 / n | the whole job: add it up |
# | **USS** (unique set size) | 0 | the cost of one more process |
#
# So a worker only seems to take all the memory again. Here are the three measures for our job. The
# table and the picture are separate readings, so their sums can differ by a few MiB.

# %%
job.processes[["role", "worker", "rss_mib", "pss_mib", "uss_mib"]].round()

# %% [markdown]
# ## Change one thing: spawn
#
# A spawned worker inherits no pages from the rank. It still shares the libraries, because both load
# the same files, but it builds its own heap.

# %%
lab.script(experiment.replace(start_method="spawn"), since=experiment)

# %%
spawned = lab.run(experiment, start_method="spawn", step="spawned")
spawned.processes[["role", "worker", "rss_mib", "pss_mib", "uss_mib"]].round()

# %%
for name, run in (("forked", job), ("spawned", spawned)):
    lab.say(
        f"A {name} worker shows {run.value('worker_rss_mib'):,.0f} MiB of RSS, and "
        f"{run.value('worker_uss_mib'):,.0f} MiB of that is its own. The job's USS adds up to "
        f"{run.value('total_uss_mib'):,.0f} MiB."
    )

# %% [markdown]
# RSS hardly tells the two kinds of worker apart, but USS does. The sum of USS leaves out the shared
# pages, so it is the least that a job can cost. Use it on macOS and Windows, which have no PSS.

# %% [markdown]
# ## Which part of the job takes the memory?
#
# labkit reads the rank's RSS at several points of the script. Each bar shows what was added since
# the point before. Our optimizer is tiny, but torch imports more modules when you first create an
# optimizer.

# %%
ax = labkit.plot.stages(job)

# %% [markdown]
# Even this toy job is mostly torch itself. The asker's job also had **CUDA**, NVIDIA's software for
# computing on its GPUs, which takes host memory in two stages.
#
# The first stage is its libraries. A CUDA build of torch, the version that you install for GPUs,
# loads them at `import torch`, even with no GPU. The next picture shows our job as it was recorded
# with such a build.

# %%
cuda_build = labkit.recorded("cuda-build")
ax = labkit.plot.job_memory(cuda_build)
title = ax.set_title("A CUDA build, with no GPU used", loc="left", size=15, weight="bold")


# %%
def imported_mib(run):
    return run.stages.query("stage == 'import torch'")["added_mib"].iloc[0]


lab.say(
    f"`import torch` added {imported_mib(cuda_build):,.0f} MiB of RSS on the recorded CUDA build, "
    f"and {imported_mib(job):,.0f} MiB in this lesson's first run."
)

# %% [markdown]
# The second stage is initialisation, when a process first uses a GPU. If you have a GPU and Linux,
# this cell measures yours.

# %%
alone = experiment.replace(device="auto", num_workers=0, samples=5_000)
on_gpu = lab.run(alone, needs="Linux", step="starting-cuda")
added = on_gpu.stages.query("stage == 'CUDA'")["added_mib"]
lab.say(
    f"Initialising CUDA added {added.iloc[0]:,.0f} MiB of RSS. More comes with the first steps."
    if len(added)
    else "Initialisation was not measured: this run had no GPU. A recorded one follows."
)

# %% [markdown]
# ## The asker's job on a real GPU
#
# CUDA must load the code that the GPU will run, and it can do that in two ways:
#
# - Eager loading loads all the code of a library at once, whether it is needed or not. Old versions
#   always did so.
# - Lazy loading loads each piece when it is first used. It is the default today, and the
#   environment variable `CUDA_MODULE_LOADING=EAGER` turns it off.
#
# These runs were recorded on a machine with a GPU: one rank with 4 forked workers, once each way.
# Look at the bar for CUDA in both pictures, and at that for training, whose first steps load more
# code.

# %%
recorded = lab.from_gpu_machine(
    labkit.Experiment(
        launcher="python", num_workers=4, start_method="fork", samples=20_000, device="cuda"
    ),
    module_loading=["lazy", "eager"],
    step="module-loading",
)
lazy, eager = recorded.where(module_loading="lazy"), recorded.where(module_loading="eager")
for name, run in (("Eager", eager), ("Lazy", lazy)):
    ax = labkit.plot.stages(run)
    ax.set_title(f"{name} loading: what each stage adds", loc="left", size=15, weight="bold")
    ax.set_xlim(0, 1.15 * eager.stages["rss_mib"].max())


# %%
def cuda_mib(run):
    return run.stages.query("stage == 'CUDA'")["added_mib"].iloc[0]


lab.say(
    f"On the recorded GPU, initialising CUDA added {cuda_mib(eager):,.0f} MiB of RSS with eager "
    f"loading, and {cuda_mib(lazy):,.0f} MiB with lazy loading."
)

# %% [markdown]
# So the likely cause of the asker's 2.3 GB is CUDA with eager loading. It fits their report: their
# 500 MB on the CPU already included the libraries, and the gigabytes came with the GPU.
#
# Their workers were forked after CUDA had started, so they shared its pages with the rank, and RSS
# counted those pages in each of them. In the next picture, most of what CUDA added is in the heap.

# %%
ax = labkit.plot.job_memory(eager)
ax.set_title("Eager loading: the whole job", loc="left", size=15, weight="bold")
lab.say(
    f"On the recorded GPU with eager loading, each worker shows {eager.value('worker_rss_mib'):,.0f} "
    f"MiB of RSS, but owns {eager.value('worker_uss_mib'):,.0f} MiB (USS). With lazy loading, the "
    f"whole job takes {lazy.value('total_pss_mib') / eager.value('total_pss_mib'):.0%} of the PSS "
    f"in this picture. RSS adds up to {eager.value('total_rss_mib') / 1024:.1f} GiB here, for a job "
    f"that takes {eager.value('total_pss_mib') / 1024:.1f} GiB."
)

# %% [markdown]
# In the same way, the asker's job probably needed not much more than 2.3 GB, and not 11. Fewer
# workers would have saved them little. Lazy loading is what saves the gigabytes.

# %% [markdown]
# ## What PSS leaves out
#
# Our batches so far were tiny. A batch of images is not, and it can hide from all three measures.
#
# A worker puts each finished batch into **shared memory**, which on Linux is a file that lives only
# in RAM, in the folder `/dev/shm`. A process counts such a file only while it has it mapped, that
# is, while it uses the file as part of its own memory. The worker lets go of the file once the
# batch is in the queue, and the rank maps it only when it takes the batch out. In between, the
# batch takes RAM, but no process counts it.
#
# This script's steps are slower than its workers, so its queue is always full.

# %%
# %%writefile images.py
import time

import torch
from torch.utils.data import DataLoader


class Images:
    def __len__(self):
        return 100_000

    def __getitem__(self, index):
        return torch.rand(3, 224, 224)  # 0.57 MiB


if __name__ == "__main__":
    loader = DataLoader(
        Images(), batch_size=64, num_workers=2, prefetch_factor=4, multiprocessing_context="fork"
    )
    for step, batch in enumerate(loader, start=1):
        batch.sum()
        time.sleep(0.4)  # In place of a training step.
        if step == 10:
            break

# %%
images = lab.watch("images.py", step="queued", needs="Linux", shared_mib=400)
ax = labkit.plot.job_memory(images)

# %%
lab.say(
    "2 workers × 4 batches × 37 MiB makes about 296 MiB in the queues. The batch that the rank is "
    f"using is in its PSS already. The sum of PSS is {images.value('total_pss_mib'):,.0f} MiB, and at "
    f"its peak the job took {images.value('peak_mib') - images.value('total_pss_mib'):,.0f} MiB more. "
    "The rest of that is PSS itself, which rises and falls as batches come and go."
)

# %% [markdown]
#     a job's memory = the sum of its PSS + the batches in its queues
#
# labkit calls the highest such total `peak_mib`. That is the number to compare with a memory limit,
# and a lower `prefetch_factor` shrinks it. If the sum of RSS looks about right here, that is
# because two errors cancel out: RSS counts shared pages three times, but it leaves out the queued
# batches.
#
# With `pin_memory=True`, the rank takes each batch out of the queue at once, and keeps a pinned copy.
# The waiting batches are then in the rank's PSS already, so do not add them again.

# %% [markdown]
# ## Exercise 1 (warm-up): what does the job cost?
#
# `processes` is a table like `job.processes` above. Return the MiB that these processes take
# together. If you are on macOS or Windows, the column for PSS is empty, so return the least that
# they can take.


# %% tags=["exercise"]
def job_cost(processes):
    return ...


# %% tags=["wrong"]
def job_cost(processes):
    return processes["rss_mib"].sum()


# %% tags=["solution"]
def job_cost(processes):
    return processes["pss_mib"].fillna(processes["uss_mib"]).sum()  # USS where PSS is missing.


# %% tags=["check"]
lab.check("job-cost", job_cost)

# %% [markdown] tags=["hint"]
# RSS counts a shared page once in every process. Which measure divides it among them? Where that one
# is missing, use the measure that leaves shared pages out.

# %% [markdown]
# ## Exercise 2 (easy): what would one more worker cost?
#
# Estimate it from the same kind of table. The check then really adds workers to a job, and measures.


# %% tags=["exercise"]
def one_more_worker(processes):
    workers = processes[processes["role"] == "worker"]
    return workers["rss_mib"].median()


# %% tags=["wrong"]
# - return workers["rss_mib"].median()
# + return workers["pss_mib"].median()

# %% tags=["solution"]
# - return workers["rss_mib"].median()
# + return workers["uss_mib"].median()

# %% tags=["check"]
lab.check("one-more-worker", one_more_worker)

# %% [markdown] tags=["hint"]
# The shared pages are there already, whether or not the new worker starts.

# %% [markdown]
# ## Exercise 3 (medium): read it from the system
#
# On Linux, the file `/proc/PID/smaps_rollup` describes the memory of the process with that number.
# Its sizes are in KiB, although it writes "kB". A page is called dirty if it has been written to, and
# clean if not. Here is a shortened example:
#
# ```
# 55d0c0000000-7ffd00000000 ---p 00000000 00:00 0    [rollup]
# Rss:              224424 kB
# Pss:               98300 kB
# Pss_Anon:          61752 kB
# Shared_Clean:      71700 kB
# Shared_Dirty:     130000 kB
# Private_Clean:      3972 kB
# Private_Dirty:     18752 kB
# ```
#
# Turn such a text into the three measures, in MiB.


# %% tags=["exercise"]
def memory_of(text):
    kib = {}
    for line in text.splitlines()[1:]:  # The first line is a heading.
        pass  # Put this line's name and size into `kib`.
    return {"rss": 0, "pss": 0, "uss": 0}


# %% tags=["wrong"]
def memory_of(text):
    kib = {line.split(":")[0]: int(line.split()[1]) for line in text.splitlines()[1:]}
    return {"rss": kib["Rss"] / 1024, "pss": kib["Pss"] / 1024, "uss": kib["Private_Dirty"] / 1024}


# %% tags=["solution"]
def memory_of(text):
    kib = {}
    for line in text.splitlines()[1:]:  # The first line is a heading.
        name, size, unit = line.split()
        kib[name.rstrip(":")] = int(size)
    private = kib["Private_Clean"] + kib["Private_Dirty"]
    return {"rss": kib["Rss"] / 1024, "pss": kib["Pss"] / 1024, "uss": private / 1024}


# %% tags=["check"]
lab.check("read-smaps", memory_of)

# %% [markdown] tags=["hint"]
# `line.split()` gives three words. USS has no line of its own: it is all the private pages, clean and
# dirty.

# %% [markdown]
# ## Without labkit
#
# Your `memory_of` works on any running job. The package psutil does the same:
#
# ```python
# rank = psutil.Process()
# for process in [rank, *rank.children(recursive=True)]:
#     print(process.pid, process.memory_full_info())  # rss, uss, and on Linux pss, in bytes
# ```
#
# In `top`, the column RES is RSS. `df -h /dev/shm` shows how much shared memory is in use, queued
# batches included.

# %% [markdown]
# ## Explore
#
# Add workers under spawn. How much do the two bars grow? On Linux, do the same under fork.

# %% tags=["explorer"]
lab.explorer(
    experiment,
    show=["num_workers", "start_method", "launcher", "ranks"],
    plots=[labkit.plot.job_memory, labkit.plot.memory_per_worker],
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
# - Never add up RSS. Add up PSS for a job, and read USS for one more process.
# - Without `pin_memory`, queued batches are in nobody's PSS. Add `num_workers × prefetch_factor`
#   batches for each rank.
# - A small job's memory is mostly torch and CUDA, and not its model. Keep lazy loading on.
# - Fewer workers save much memory under spawn, and little under fork.

# %% [markdown]
# ## When this does not hold
#
# PSS changes when an unrelated program loads the same libraries, because that program then takes a
# share of them. And a forked worker does not always stay small, as the next lesson shows.

# %% [markdown]
# ## Further reading
#
# -
#   [Demystify RAM Usage in Multi-Process Data Loaders](https://ppwwyyxx.com/blog/2022/Demystify-RAM-Usage-in-Multiprocess-DataLoader/)
#   measures real datasets in the same way.
#
# Next: [7. One copy of the data](07_one_copy.ipynb)
