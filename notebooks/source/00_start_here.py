# %% [markdown]
# # 0. Start here
#
# > "I started one training script. Why do I see so many Python processes, and what does each cost?"
#
# In this lesson you will:
#
# - tell a rank from a worker,
# - run a real training job and read its process tree,
# - plot memory and start-up time against the number of workers.
#
# It takes about 15 minutes. Run a cell with **Shift+Enter**. You need no GPU.

# %% [markdown]
# ## What can this machine show?
#
# `doctor` checks the machine. A "no" does not stop you: the line says what the course does instead.
# You will meet its other terms as you go.
#
# The first cell of each lesson also sets up `lab` and the lesson's settings. After a restart, it is all
# that an exercise or the explorer needs.

# %%
import labkit

lab = labkit.lesson("start-here")
experiment = labkit.Experiment(ranks=2, num_workers=2, samples=20_000, launcher="warm")
labkit.doctor()

# %% [markdown]
# ## Ranks and workers
#
# A **process** is one running program with its own memory. A training job has several kinds.
#
# - A **rank** is a process that trains the model. With **DDP** (`DistributedDataParallel`), each
#   rank has a copy of the model. After each batch the ranks average their gradients.
# - A **worker** is a process that reads samples for one rank and joins them into batches. The
#   rank's `DataLoader` starts `num_workers` of them.
# - The **launcher** is the process that starts the ranks.
#
# An **epoch** is one pass over the dataset. By default, each epoch gets new workers.

# %%
guess = lab.predict(
    "A job has 2 ranks and `num_workers=2`. How many workers run in all?",
    {"2": 2, "4": 4, "more than 4": float("inf")},
)
guess

# %% [markdown]
# Pick an answer above. Then run the job. The first cell put its settings in an `Experiment`, and
# `lab.run` trains a small real model with them.
#
# `launcher="warm"` saves you time. It makes the ranks from a process that has already imported
# torch. That changes some memory figures, and labkit marks those. A start without it is **cold**.
#
# The result's column `start_method_used` is explained further down.

# %%
first = lab.run(experiment, step="first")
first

# %%
counts = first.processes["role"].value_counts()
guess.compare(counts["worker"], "workers")
lab.say(f"Each of the {counts['rank']} ranks has a loader of its own, with its own workers.")

# %% [markdown]
# The tree shows who started whom. You may also meet a **helper** process, which Python or torch starts to
# tidy up after the others.
#
# **PID** is a process's number. In the table, `samples_per_s` is the job's speed. `wait_share` is the part of
# its time that a rank waits for data.

# %% [markdown]
# ## Three measures of memory
#
# Memory is in **MiB**, about a million bytes. Three columns measure it, because processes can share
# memory:
#
# | Name | What it counts |
# | --- | --- |
# | **RSS** | All that the process has in RAM, shared or not. Process monitors such as `top` show this. |
# | **USS** | Its **private** memory, shared with no other process. One more such process costs this much. |
# | **PSS** | Its USS, plus its fair part of what it shares. PSS adds up to the job's real cost. |
#
# macOS and Windows have no PSS. There, the sum of USS stands in: it is the least that the job costs.
#
# The warm launcher leaves the workers' USS true, but changes the other figures. Lesson 2 starts cold,
# and measures a rank and a whole job.

# %% [markdown]
# ## Two measures of time
#
# The table above the tree has two times. `iter_s` is how long the call `iter(loader)` takes; a
# `for` loop makes that call to start each epoch. `first_batch_s` counts from the same moment until
# the first batch arrives.

# %% [markdown]
# ## How a worker is made
#
# The **start method** is the way one process makes another. Two matter for now.
#
# - **fork** clones the rank. The clone shares the rank's memory until one of them writes to it.
# - **spawn** starts a new Python. It imports torch again, and the rank sends it the dataset.
#
# A **sweep** runs every combination of the settings that you list. This one has six runs.

# %%
results = lab.sweep(experiment, num_workers=[0, 1, 2], start_method=["fork", "spawn"], step="sweep")

# %%
ax = labkit.plot.memory_per_worker(results)

# %% [markdown]
# There is no point at 0 workers. The rank then reads the samples itself, so there is no worker to
# measure.

# %%
ax = labkit.plot.startup_time(results)

# %%
fork = results.where(num_workers=2, start_method="fork")
spawn = results.where(num_workers=2, start_method="spawn")
lab.say(
    f"One more worker costs {fork.value('worker_uss_mib'):.0f} MiB under fork and "
    f"{spawn.value('worker_uss_mib'):.0f} MiB under spawn, where each holds a torch of its own. "
    f"With 2 workers per rank, the first batch took {fork.value('first_batch_s'):.2f} s under fork "
    f"and {spawn.value('first_batch_s'):.2f} s under spawn. Lesson 1 finds out where that time goes."
)

# %% [markdown]
# ## The results are pandas tables
#
# `summary` has one row per run. `processes` has one row per process, and `memory` one per process
# and moment. A figure that could not be measured is missing (`NaN`), never 0.

# %%
results.summary[["num_workers", "start_method", "first_batch_s", "worker_uss_mib"]].round(2)

# %%
results.why_missing("worker_uss_mib")

# %% [markdown]
# ## Exercise: six workers
#
# Describe a job with 3 ranks and 6 workers in all. Edit the next cell and run it. Then run the
# check below it, which starts your job and counts its processes.

# %% tags=["exercise"]
mine = experiment.replace(ranks=2, num_workers=2)

# %% tags=["wrong"]
mine = experiment.replace(ranks=3, num_workers=6)

# %% tags=["solution"]
mine = experiment.replace(ranks=3, num_workers=2)

# %% tags=["check"]
lab.check("six-workers", mine)

# %% [markdown] tags=["hint"]
# Every rank has its own `DataLoader`, with its own `num_workers`.

# %% [markdown]
# ## Explore
#
# Pick settings and press **Run**. Each run adds a point to the plots. **Sweep** tries all the
# values in the two sweep boxes. Hover over a setting to see what it does.
#
# Try the third start method, **forkserver**. It starts one new Python without your data, and forks
# each worker from that. Is it closer to fork or to spawn?

# %% tags=["explorer"]
explorer = lab.explorer(experiment)
explorer

# %% [markdown]
# The explorer's runs are in `explorer.results`.
#
# ## Key points
#
# - `num_workers` counts per rank. Beside the workers, a job has its ranks and a launcher.
# - USS is what one more process costs. The sum of PSS is what the job costs.
# - The start method sets both a worker's memory and the wait for the first batch.
# - `lab.run` and `lab.sweep` are `labkit.run` and `labkit.sweep`, with one addition. If this
#   machine cannot run an experiment, they show a recorded one and say so. `step=` is that
#   recording's name. It changes nothing in the experiment.
#
# ## When this does not hold
#
# Windows has no fork, so its sweep is a recorded one. Your seconds will differ from your
# neighbour's, so compare ratios.
#
# Next: [9. How many workers should I use?](09_how_many_workers.ipynb), which needs only this lesson,
# or [1. Why does `iter(loader)` take minutes?](01_start_methods.ipynb)
