# %% [markdown]
# # 13. A mystery job, and your own script
#
# A script runs without an error, and its loss goes down. How would you know if it had any of the
# faults of this course?
#
# After this lesson you can:
#
# - tell the faults of this course apart by their symptoms,
# - fix a script that you did not write, and show that the fix worked,
# - measure a script of your own.
#
# It takes about 40 minutes.
#
# The first cell writes a script with two or three faults. They are chosen by your login name, so your
# neighbour's job is different. For another job, give any name, as in `lab.mystery("second try")`.

# %%
import labkit

lab = labkit.lesson("your-own-script")
job = lab.mystery()
job

# %% [markdown]
# ## The suspects
#
# Do not open the script yet. On a real job, too, it is quicker to measure first, and to read the code
# when you know what to look for. Follow a batch from the sampler to the rank, and ask what can go wrong
# at each place.
#
# ![A batch passes through the sampler, the workers, the queue and the rank. The sampler can repeat samples on two ranks, repeat its order, or give uneven batches. Workers can start slowly, copy the dataset, or draw the same noise. The queue can be empty or too full. The rank can have too many threads, keep its losses, or have a stray context.](drawings/where-faults-are.svg)
#
# That is the list for any job. This one's faults are among the following eight.
#
# | Name | Fault | Lesson |
# | --- | --- | --- |
# | `copies` | Each worker has its own copy of the data. | 5, 7 |
# | `no-split` | Both ranks read all the data. | 4 |
# | `restarts` | Workers that are slow to start are started again for every epoch. | 5 |
# | `same-noise` | The workers draw the same random numbers. | below |
# | `same-order` | Every epoch has the same order. | 4 |
# | `slow-line` | One line makes every sample slow to read. | 2 |
# | `stale` | The workers do not see a change to the dataset. | 12 |
# | `straggler` | One rank holds up the other. | 9 |
#
# One of them is new. In each worker, the loader gives new seeds to the global random functions of
# `random`, NumPy and torch. But a **random generator** that the dataset owns is simply copied with the
# dataset, so every worker draws the same numbers from its copy. The fix is to seed it in the loader's
# `worker_init_fn`, which runs in each new worker:
#
# ```python
# def start_worker(worker_id):
#     worker = get_worker_info()  # It has this worker's dataset, and a seed of its own.
#     worker.dataset.generator = np.random.default_rng(worker.seed)
# ```
#
# ## The symptoms
#
# The job trains on 768 samples, which take 48 MiB, for three epochs. It has two ranks of two workers
# each. It adds random noise to each sample, and more of it in each epoch. The next cells run it, and
# then a healthy version of the same job.

# %%
guess = lab.predict(
    "None of the faults raises an error. How many times as long as the healthy job will yours train?",
    {"about as long": 1.3, "up to 3 times": 3, "even longer": float("inf")},
)
guess

# %%
lab.symptoms(job)

# %%
before = job.original.run
ax = labkit.plot.ranks(before, count=12)
guess.compare(job.slowdown(), "times as long")

# %%
ax = labkit.plot.compare(job.runs(), "worker_uss_mib")

# %% [markdown]
# Each fault shows most clearly in one of the table's first eight rows, but it can raise others a little.
# For example, ranks that wait for their data also wait for each other by turns, so a high sync share
# proves a straggler only if one rank does all the waiting. Some faults cost no time at all. Those are the
# dangerous ones, because nothing makes you look.

# %% [markdown]
# ## Exercise 1 (medium): diagnose it
#
# From the table and the pictures alone, list your job's faults by their names.

# %% tags=["exercise"]
suspects = []  # For example: ["stale", "copies"]

# %% tags=["wrong"]
suspects = ["no-split", "same-order", "stale", "restarts"]

# %% tags=["solution"]
suspects = job.faults()
suspects

# %% tags=["check"]
lab.check("diagnose-a-mystery", suspects)

# %% [markdown] tags=["hint"]
# Ask what each fault would cost. A copy of the data adds 48 MiB to each worker, and spawning a worker
# takes about a second or more. Differences that are much smaller than that are noise.

# %% [markdown]
# ## Exercise 2 (capstone): fix it
#
# Now open `train.py`, in the folder whose name begins with `mystery`. Fix its faults, save it, and run the
# two cells below. The check runs your version, and sets it beside the original and the healthy job.
# A row gets its tick once its fault is gone, although its times and shares vary from run to run.
#
# Your job must still do all of its work: the same samples and noise, the same model and batch size, and
# every call of the three functions that stand for the disk, the GPU and the network. Otherwise it
# scores nothing. To start again, delete the file, and run the first cell.

# %% tags=["exercise"]
script = job.file

# %% tags=["wrong"]
script = job.file.with_name("quick.py")
script.write_text(job.solution().read_text().replace("time.sleep(0.04)", "pass"))

# %% tags=["solution"]
script = job.solution()  # This writes the healthy job beside yours, for you to compare.

# %% tags=["check"]
lab.check("fix-a-mystery", script)

# %% [markdown] tags=["hint"]
# The [summary](summary.md) has a fix for each symptom. The ranks come from `mp.spawn`, so they spawn their
# workers, and only tensors are shared with those.

# %% [markdown]
# ## Let labkit diagnose it
#
# You can now find these faults by yourself. For a quick second opinion, `labkit watch` looks for them
# in any script. Each **finding** in its report gives the evidence, the place and the fix. It is called a
# problem if it is very likely a fault, and a note if it may be fine. This is its report on your original job.

# %%
before

# %% [markdown]
# ## Now your own
#
# Put your own command in the next cell, as a list of words. `seconds` stops a long job, and you still
# get the report. Some findings need two whole epochs, so use a small part of your data if you can.
# The script runs for real, so it writes its logs and checkpoints as usual.

# %%
command = []  # For example: ["torchrun", "--nproc-per-node", "2", "/path/to/train.py"]
labkit.watch(command, seconds=120) if command else "Set `command` to watch a script of your own."

# %% [markdown]
# In a terminal, the first of these commands does the same. The second writes a page with the
# pictures, and the third draws the two plots of lesson 0 for your script.
#
# ```
# labkit watch --out runs/before --seconds 120 -- torchrun --nproc-per-node 2 train.py
# labkit report runs/before
# labkit sweep --out runs/sweep -- torchrun --nproc-per-node 2 train.py
# ```
#
# <details><summary>If those commands are not found</summary>
#
# If you started with `python3 start.py`, type that in place of `labkit`. If your script lives in
# another Python environment, give the full path of its `python` or `torchrun`. On Windows, torch's
# `torchrun` does not start, so use `python train.py` there, with `mp.spawn` for several ranks.
#
# </details>

# %% [markdown]
# ## Without labkit
#
# Before a long training, make a short one, and check five things:
#
# 1. The ranks together read each sample once in an epoch (lesson 4).
# 2. The second epoch has a different order, and different random noise (lesson 4, and this one).
# 3. The first batch of the second epoch comes quickly (lesson 5).
# 4. The wait share is small (lesson 2).
# 5. The workers' USS levels off, and `nvidia-smi` lists only the ranks (lessons 7 and 8).

# %% [markdown]
# ## Explore
#
# Build the script that you would like to start from, and press Save script. To try settings on a
# `DataLoader` of your own, call `labkit.explorer(loader)`.

# %% tags=["explorer"]
lab.explorer(labkit.Experiment(launcher="warm", samples=20_000))

# %% [markdown]
# ## Quick questions
#
# Run the cell, and choose. Each answer has its explanation.

# %%
lab.questions()

# %% [markdown]
# ## Key points
#
# - Most faults raise no error, so check a short run before a long one.
# - A random generator that the dataset owns is copied to every worker. Seed it in `worker_init_fn`.
# - Measure first, and then read the code. After a fix, measure again, and compare.

# %% [markdown]
# ## When this does not hold
#
# labkit sees only `torch.utils.data.DataLoader`. It stays quiet when it is unsure, so a clean
# report is no proof. Also read the report's lines that begin with "Not checked".

# %% [markdown]
# ## Further reading
#
# - The whole course on one page: [symptom, cause and fix](summary.md).
# - The [glossary](glossary.md).
