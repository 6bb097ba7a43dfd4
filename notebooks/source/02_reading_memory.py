# %% [markdown]
# # 2. Why does each worker take all that memory again?
#
# > "On the CPU my training takes under 500 MB of RAM. On the GPU it takes about 2.3 GB, and each of
# > my 4 workers takes 2.3 GB too. Which component is it?"
#
# Those figures were reported on a public forum. They are about **host memory**: the machine's RAM,
# not the GPU's.
#
# In this lesson you will add up a job's memory correctly, and find what holds it. It takes about 25
# minutes.

# %%
import labkit

lab = labkit.lesson("reading-memory")
experiment = labkit.Experiment(
    launcher="python", num_workers=4, start_method="fork", samples=50_000
)

# %% [markdown]
# ## Reproduce it
#
# We run one rank with 4 forked workers. It starts cold, without the warm launcher, so that all its
# memory figures are those of a real job.
#
# macOS and Windows cannot say what forked workers share. There, you will see recorded runs for fork, under
# a label, and measure spawn on your own machine.

# %%
job = lab.run(experiment, step="forked")
job.processes[["role", "worker", "rss_mib"]].round()

# %% [markdown]
# That is the asker's view. **RSS** is the memory that a process has in RAM, as `top` shows it. Each
# worker looks about as large as the rank. **PSS** is another count, which we will come to in a moment.
#
# The next picture sorts the memory into two kinds. **Libraries** are files of compiled code, such as
# torch's. The **heap** is where a process keeps its objects.

# %%
guess = lab.predict(
    "Add up that column. How much of the sum does the job really take from the machine?",
    {"under half": 50, "most of it": 90, "all of it": float("inf")},
)
guess

# %%
ax = labkit.plot.job_memory(job)

# %%
guess.compare(100 * job.value("total_pss_mib") / job.value("total_rss_mib"), "% of the sum")

# %% [markdown]
# ## One page, counted five times
#
# The system hands out memory in **pages**, mostly of 4 KiB. After a fork, the rank and its workers
# use the very same pages. A process gets its own copy of a page only when it writes to it. This is
# called **copy on write**.
#
# Take one page that 5 processes share. Each of them counts it like this:
#
# | Measure | Counts | Sum over all 5 |
# | --- | --- | --- |
# | RSS (resident set size) | the whole page | 5 pages |
# | PSS (proportional set size) | a fifth of it | 1 page |
# | USS (unique set size) | none of it | 0 pages |
#
# **So a worker only seems to take it all again: RSS counts shared pages once per process.**
#
# The picture and the next table are separate readings, so their sums can differ by a few MiB.

# %%
job.processes[["role", "worker", "rss_mib", "pss_mib", "uss_mib"]].round()

# %% [markdown]
# ## Change one thing: spawn
#
# A spawned worker inherits nothing. It still shares the libraries with the rank, but it builds its
# own heap.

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
# RSS hardly tells the two kinds of worker apart, and USS does. The sum of USS leaves out the shared pages,
# so it is the least that a job costs. Use it where there is no PSS, as on macOS and Windows.

# %% [markdown]
# ## Which component is it?
#
# labkit reads the rank's RSS as it passes each stage of its life. Each bar is what was added since
# the stage before. The optimizer is tiny here, but making the first one imports more of torch.

# %%
ax = labkit.plot.stages(job)

# %% [markdown]
# The same memory can be sorted by what holds it. A **mapped** file is one that the system shows to
# a process as memory, reading pages only when they are used. Libraries are loaded that way.

# %%
in_rank = job.components.query("role == 'rank'")
in_rank.nlargest(5, "rss_mib")[["kind", "name", "rss_mib"]].round()

# %% [markdown]
# ## What does CUDA add?
#
# **CUDA** is NVIDIA's software for computing on its GPUs. It takes host memory in two steps.
#
# The first is its libraries. A CUDA build of torch loads them on `import torch`, even with no GPU.
# Loading them also adds to the heap. `labkit.recorded` runs nothing: it gives the same job as it was
# recorded on another machine, with a CUDA build. None of its five processes used a GPU.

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
# The second step is **initialisation**, when a process first uses a GPU. `device="auto"` uses your
# GPU if you have one, so on Linux this cell measures yours.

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
# CUDA must load the code that the GPU will run. It has two ways to do that:
#
# - **Eager loading** loads all of it at initialisation. Old versions always did so.
# - **Lazy loading** loads each piece on first use. It is the default today. The environment variable
#   `CUDA_MODULE_LOADING=EAGER` turns it off.
#
# `lab.from_gpu_machine` runs nothing here. It shows runs that were recorded on a machine with a GPU:
# one rank with 4 forked workers, once each way. Look at the bar for CUDA in both pictures.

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
# **The likely component is CUDA with eager loading,** which old versions always used. It fits the
# asker's report: their CPU run had already paid for the libraries, and the gigabytes came with the GPU.
#
# Why did each worker take as much again? The workers are forked after CUDA has started, so they share
# its pages with the rank. RSS counts those pages in every one of them. Most of what CUDA adds is
# heap, so look for it under that name.
#
# Eager loading makes the bar for training larger too. Training comes after the fork, so that memory is
# in the rank alone.

# %%
ax = labkit.plot.job_memory(eager)
ax.set_title("Eager loading: the whole job", loc="left", size=15, weight="bold")
lab.say(
    f"On the recorded GPU with eager loading, each worker shows {eager.value('worker_rss_mib'):,.0f} "
    f"MiB of RSS, but owns {eager.value('worker_uss_mib'):,.0f} MiB (USS). With lazy loading, the "
    f"whole job takes {lazy.value('total_pss_mib') / eager.value('total_pss_mib'):.0%} of the PSS "
    "in this picture."
)

# %% [markdown]
# So fewer workers would have saved the asker little. Lazy loading is what saves the gigabytes.

# %% [markdown]
# ## Exercise 1: what does the job cost?
#
# `processes` is a table like `job.processes`. Return the MiB that these processes together take
# from the machine. The check tries your function on a new job. If your machine has no PSS, that column is
# empty: return the least that they take.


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
# Only one of the three measures counts each shared page exactly once. One more counts no page twice.

# %% [markdown]
# ## Exercise 2: what would one more worker cost?
#
# Estimate it from the same table. The check uses another job, whose workers differ from
# those above. It then really adds workers, and measures.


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
# ## What PSS leaves out
#
# Our batches so far were tiny. A batch of images is not, and it can hide from all three measures.
#
# A worker puts each finished batch into **shared memory**: a file that lives only in RAM. A process
# counts its pages only while it has that file mapped, as with a library. The worker lets go of the file
# once the batch is ready. The rank maps it only when the loop asks for the batch. In between, the batch
# is **queued**: it takes RAM, but is in no process's memory.
#
# Each worker prepares `prefetch_factor` batches ahead. This script's steps are slower than its
# workers, so all those batches wait. The next cell saves the script, and `lab.watch` runs and
# measures it. `shared_mib=400` first checks that 400 MiB of shared memory is free.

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
    f"its peak the job took {images.value('peak_mib') - images.value('total_pss_mib'):,.0f} MiB more."
)

# %% [markdown]
# **A job costs its PSS plus the batches that wait.** labkit calls the highest such sum `peak_mib`. That
# is the figure to compare with a memory limit, such as a container's. A lower `prefetch_factor` shrinks it.
#
# If the sum of RSS looks about right here, that is luck. It counts shared pages three times, and it
# misses the queued batches too.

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
# ## Key points
#
# - Never add up RSS. Add up PSS for a job, and read USS for one more process.
# - On Linux, `psutil.Process(pid).memory_full_info()` gives RSS, PSS and USS.
# - Queued batches are in nobody's PSS. Add `num_workers` × `prefetch_factor` batches for each rank.
# - A small job's memory is mostly torch and CUDA, not its model. Keep lazy loading on.
# - To use less, keep one copy of the data (lesson 3). Fewer workers (lesson 7) save much under
#   spawn, and little under fork.
#
# ## When this does not hold
#
# PSS changes when an unrelated program loads the same libraries, because it then takes a share. And
# a forked worker does not always stay small, as the next lesson shows.
#
# Next: [3. One copy of the data](03_one_copy.ipynb)
