# %% [markdown]
# # 0. Start here
#
# You start one training script, and a dozen Python processes appear. What are they, and what does
# each one cost?
#
# After this lesson you can:
#
# - name each process of a training job, and find the line that starts it,
# - say how much memory one more worker takes, and how long workers take to start,
# - change a `DataLoader`, and read the change in two plots.
#
# It takes about 25 minutes, and you need no GPU. Run a cell with Shift+Enter. Words in bold are
# defined where they first appear, and link to the [glossary](glossary.md).

# %% [markdown]
# ## Set up
#
# The course uses labkit, a tool that runs real training jobs on your machine and measures them. The
# first cell of each lesson imports it, and makes the helper `lab`. Here it also checks your machine.
# If a line says "NO", it also says what the course does instead, so you can go on.

# %%
import labkit

lab = labkit.lesson("start-here")
experiment = labkit.Experiment(ranks=2, num_workers=2, samples=20_000, launcher="warm")
labkit.doctor()

# %% [markdown]
# ## The script
#
# You know this loop. It takes one **batch** of samples at a time, and trains on it. Training on one
# batch is a **step**, and one pass over the whole dataset is an **epoch**.
#
# ```python
# loader = DataLoader(dataset, batch_size=1024, num_workers=2)
# for epoch in range(epochs):
#     for batch in loader:
#         ...  # one step: forward, backward, update the weights
# ```
#
# The `Experiment` in the first cell stands for a complete PyTorch script around such a loop. The next
# cell shows that script. Click a grey bar to unfold more of it. You need not understand every line
# yet: by lesson 4 you will have written most of them yourself.

# %%
lab.script(experiment)

# %% [markdown]
# Two lines of the script start other processes. A **process** is one running program, with memory of
# its own.
#
# - The script's last line, under the bottom bar, starts two **ranks**. A rank is a process that
#   trains its own copy of the model, usually on its own GPU. The process that starts them is the
#   **launcher**.
# - `num_workers=2` makes the loader start **workers**. A worker is a process that reads samples and
#   joins them into batches, so that its rank does not have to.

# %%
guess = lab.predict(
    "A job has 2 ranks and `num_workers=2`. How many workers run in all?",
    {"2": 2, "4": 4, "more than 4": float("inf")},
)
guess

# %% [markdown]
# Pick an answer above, and then run the script. `lab.run` starts it, and measures every process in
# it.
#
# <details><summary>What do <code>step="first"</code> and <code>launcher="warm"</code> mean?</summary>
#
# `step=` has nothing to do with a training step. It names a saved copy of this run. If your machine
# cannot run the experiment, you see that copy instead, marked as recorded. `launcher="warm"` saves
# you a few seconds: the script starts in a process that has already imported torch. That changes
# the memory of the ranks, and labkit marks the numbers that it affects. A start without it is
# called cold.
#
# </details>

# %%
first = lab.run(experiment, step="first")
first

# %%
counts = first.processes["role"].value_counts()
guess.compare(counts["worker"], "workers")
lab.say(f"Each of the {counts['rank']} ranks has a loader of its own, with its own workers.")

# %% [markdown]
# ## Who starts whom
#
# ![The launcher starts rank 0 and rank 1. Each rank has two workers, which send batches up to it. The two ranks exchange gradients with each other.](drawings/process-tree.svg)
#
# Every rank runs the same function, so every rank builds a loader of its own. That is why
# `num_workers` is the number of workers per rank, and not of the whole job. A process that starts
# another is called its parent, and the new one is its child. The ranks talk to each other, but a
# worker talks only to its own rank.
#
# Compare the drawing with the tree that your run printed. There, PID is the number that the
# operating system, or "the system" for short, gave each process. The other three columns measure
# memory in **MiB**, about a million bytes each. A GiB is 1,024 MiB, and a KiB is 1,024 bytes.
# Processes can share memory, and the columns count that in different ways, which lesson 6 explains.
# For now you need only **USS**: the memory that a process shares with no other. One more such
# process would cost that much.
#
# The table above the tree has more numbers, which later lessons explain. Look at `first_batch_s`: the
# seconds from the start of the `for` loop until its first batch arrives. Most of that time goes into
# starting the workers.

# %% [markdown]
# ## Change one thing: how a worker is made
#
# The **start method** is the way in which one Python process makes another. Two of them matter for
# now.
#
# - **fork** clones the rank. The clone shares the rank's memory, until one of the two writes to it.
# - **spawn** starts a new Python. That Python must import torch again, and the rank must send it the
#   dataset.
#
# The choice is one argument of the `DataLoader`:

# %%
lab.script(experiment.replace(start_method="spawn"), since=experiment)

# %% [markdown]
# A sweep runs the script once for every combination of the settings that you list. This one has six
# runs. Both plots have a line for each start method.

# %%
results = lab.sweep(experiment, num_workers=[0, 1, 2], start_method=["fork", "spawn"], step="sweep")

# %%
ax = labkit.plot.memory_per_worker(results)

# %% [markdown]
# There is no point at 0 workers, because the rank then reads the samples itself.

# %%
ax = labkit.plot.startup_time(results)

# %%
fork = results.where(num_workers=2, start_method="fork")
spawn = results.where(num_workers=2, start_method="spawn")
lab.say(
    f"One more worker costs {fork.value('worker_uss_mib'):.0f} MiB under fork, and "
    f"{spawn.value('worker_uss_mib'):.0f} MiB under spawn, where each holds a torch of its own. "
    f"With 2 workers for each rank, the first batch took {fork.value('first_batch_s'):.2f} s under "
    f"fork and {spawn.value('first_batch_s'):.2f} s under spawn. Lesson 5 finds out why."
)

# %% [markdown]
# The numbers behind the plots are pandas tables. `summary` has one row for each run. A number that
# could not be measured is `NaN`, never 0.

# %%
results.summary[["num_workers", "start_method", "first_batch_s", "worker_uss_mib"]].round(2)

# %% [markdown]
# ## Exercise 1 (warm-up): six workers
#
# Describe a job with 3 ranks and 6 workers in all. Edit the next cell and run it. Then run the check
# below it, which starts your job and counts its processes.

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
# ## Exercise 2 (easy): change a real script
#
# This short script has one rank and no model. `%%writefile` saves the cell as a file. Change its
# `DataLoader` so that it has 2 workers, which are started by spawn.
#
# The line `if __name__ == "__main__":` is the **main guard**. A spawned worker imports this file, and
# the guard keeps that worker from running the loop too.

# %% tags=["exercise"]
# %%writefile my_first.py
import torch
from torch.utils.data import DataLoader, TensorDataset

if __name__ == "__main__":
    dataset = TensorDataset(torch.rand(2000, 16))
    loader = DataLoader(dataset, batch_size=100, num_workers=0)
    for (batch,) in loader:
        batch.mean()

# %% tags=["wrong"]
# - num_workers=0)
# + num_workers=1, multiprocessing_context="spawn")

# %% tags=["solution"]
# - num_workers=0)
# + num_workers=2, multiprocessing_context="spawn")

# %% tags=["check"]
lab.check("first-change", "my_first.py")

# %% [markdown] tags=["hint"]
# The marked line under "Change one thing" shows the argument for the start method.

# %% [markdown]
# `lab.watch` runs a file as it is, and measures it. Find your script on both plots. Its workers
# should be about as large as the other spawned ones, since most of that memory is torch. They may
# well start sooner, because your job has only one rank and a tiny dataset.

# %%
import matplotlib.pyplot as plt

both = results + lab.watch("my_first.py", step="mine")
figure, (left, right) = plt.subplots(1, 2, figsize=(14, 4.4), layout="constrained")
left = labkit.plot.memory_per_worker(both, left)
right = labkit.plot.startup_time(both, right)

# %% [markdown]
# ## Without labkit
#
# While any training runs, these commands show its processes in a terminal:
#
# ```
# ps -ef --forest | grep python    # Linux: who started whom
# top                              # each process's CPU and memory
# ```
#
# `top` is a live table with one row for each process. Press `q` to leave it. On macOS, use the
# Activity Monitor. On Windows, use the Details tab of the Task Manager.

# %% [markdown]
# ## Explore
#
# Change a control, and see which lines of the script it changes. The button *Run* starts that
# script, and adds a point to the plots. *Sweep* runs it once for each value in the box labelled
# "over". *Save script* gives you the file, which you can edit and then start with *Run file*.
#
# There is a third start method, **forkserver**. It starts one new Python, and forks each worker from
# that. On your machine, is it closer to fork or to spawn? The answer changed in Python 3.13.8, as
# lesson 5 explains.

# %% tags=["explorer"]
explorer = lab.explorer(experiment)
explorer

# %% [markdown]
# ## Quick questions
#
# Run the cell, and choose. Each answer has its explanation.

# %%
lab.questions()

# %% [markdown]
# ## Key points
#
# - A job has a launcher, its ranks, and `num_workers` workers for each rank.
# - A worker's USS is what one more worker costs.
# - The start method decides both a worker's memory and the wait for the first batch.

# %% [markdown]
# ## When this does not hold
#
# Windows has no fork, so the sweep there is a recorded one. Times differ between machines, so
# compare ratios. Some jobs also have a small helper process, which Python starts to tidy up after
# the others.

# %% [markdown]
# ## Further reading
#
# - [Multiprocessing best practices](https://docs.pytorch.org/docs/stable/notes/multiprocessing.html),
#   in PyTorch's documentation.
#
# Next: [1. Inside a DataLoader](01_inside_a_dataloader.ipynb)
