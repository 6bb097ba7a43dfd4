# %% [markdown]
# # 2. How many workers?
#
# The GPU is hardly busy, and nothing is wrong with the model. Is the `DataLoader` to blame? One
# guide advises 4 workers per GPU. Another advises one worker per core. Which is right?
#
# After this lesson you can:
#
# - measure how much of its time a training waits for data,
# - work out how many workers end that wait,
# - find the slow line in a dataset, and make it cheaper.
#
# It takes about 40 minutes.

# %%
import matplotlib.pyplot as plt

import labkit

lab = labkit.lesson("how-many-workers")
job = labkit.Experiment(
    launcher="warm",
    ranks=1,
    dataset="photos",
    samples=9_600,
    batch_size=8,
    sleep_s=0.01,
    read_s=5,
)

# %% [markdown]
# ## See the wait
#
# A training loop does two things in turn. It waits for a batch, and then it takes a **step**.
#
# ```python
# for images, labels in loader:  # The wait is hidden in this line.
#     time.sleep(0.01)           # the step
# ```
#
# In our job, reading a batch means opening 8 JPEG files, decoding them, and cropping each at random.
# The step is a sleep of 10 ms, because a step on a GPU also leaves the CPU almost free. We leave the
# loop after 5 seconds.

# %%
lab.script(job.replace(num_workers=0), at="def __getitem__")

# %%
guess = lab.predict(
    "With no workers, how much of its time will training spend waiting for data?",
    {"under a quarter": 25, "between a quarter and a half": 50, "over half": 100},
)
guess

# %%
alone = lab.run(job, num_workers=0, step="alone")
guess.compare(100 * alone.value("wait_share"), "% of the time")
ax = labkit.plot.steps(alone, count=12)

# %% [markdown]
# The top row is the training loop. Each orange block is a wait, and a GPU would be idle all through
# it. The row below shows what the loop waits for: with no workers, the rank reads the next batch
# itself.
#
# The orange part of the top row is the **wait share**. When it is large, the loader is the
# **bottleneck**, the part that sets the pace. A faster GPU would then hardly help.

# %% [markdown]
# ## Reading and stepping at the same time
#
# ![Three time axes, for a read that takes as long as three steps. With no workers, reads and steps take turns. With one worker, the rank still waits between steps. With three workers reading side by side, it steps without a pause.](drawings/reading-and-stepping.svg)
#
# A worker does not read a batch any faster than the rank would. Workers help because they read
# during the steps, and side by side. To have a batch ready for every step, you need this many of
# them:
#
#     workers = time to read one batch / time of one step, rounded up
#
# That assumes that each worker can compute whenever it wants to. A **core** is a part of the CPU that
# runs one thing at a time, and decoding a photo needs one. So let us add workers to the real job.

# %%
more = alone + lab.sweep(job, num_workers=[1, 2, 4, 8], step="more-workers")
ax = labkit.plot.steps(more.where(num_workers=2), count=12)

# %% [markdown]
# Below, your curve is on the left. The right one was recorded on a machine with 16 cores, where a
# real GPU trained a ResNet-18, a small image model, on larger crops.

# %%
resnet = labkit.recorded("how-many-workers", "gpu", "resnet")
figure, (left, right) = plt.subplots(1, 2, figsize=(12, 4.4), layout="constrained")
labkit.plot.speed(more, left).set_title("The photos", loc="left", size=15, weight="bold")
ax = labkit.plot.speed(resnet, right)
title = ax.set_title("A ResNet on a GPU", loc="left", size=15, weight="bold")

# %% [markdown]
# Why does your curve flatten? The time from one batch to the next cannot be shorter than any of three
# limits. The next table works them out from your runs, in milliseconds, beside the time that was
# measured.
#
# | The limit | Its time for each batch | What helps if it is the largest |
# | --- | --- | --- |
# | The step | time of one step | Nothing in the loader |
# | The workers | time to read a batch / workers | More workers |
# | The cores | computing time for a batch / cores | Cheaper samples, or more cores |

# %%
read_ms = (
    1000 * alone.spans.query("kind == 'reading'")["seconds"].median()
)  # All of it is computing.
limits = more.summary.query("num_workers > 0").set_index("num_workers")[[]]
limits["the step"] = 1000 * job.sleep_s
limits["the workers"] = read_ms / limits.index.astype(float)
limits["the cores"] = read_ms / lab.cores
limits["measured"] = 1000 * more.summary.set_index("num_workers")["step_s"]
limits.round(1)

# %% [markdown]
# Once "the workers" is no longer the largest limit in its row, another worker adds only memory and
# start-up time. The measured time stays somewhat above the largest limit, because sending each batch
# to the rank takes time and cores too.

# %% [markdown]
# ## Slow storage wants more workers than cores
#
# Now change one thing: the files are far away, and each takes 50 ms to arrive. A worker that waits
# for a file uses no core, so this makes the time under "the workers" longer, but not the time under
# "the cores".

# %%
lab.script(job.replace(latency_s=0.05), since=job)

# %% [markdown]
# <details><summary>On macOS and Windows</summary>
#
# Each worker is a new Python that imports torch there, so starting 16 can take minutes and a few GiB.
# [Lesson 5](05_start_methods.ipynb) shows why.
#
# </details>

# %%
remote = lab.sweep(job.replace(latency_s=0.05), num_workers=[2, 4, 8, 16], step="remote")
ax = labkit.plot.speed(remote)
fewest, most = (remote.where(num_workers=n).value("samples_per_s") for n in (2, 16))
lab.say(f"On {lab.cores} cores, 16 workers gave {most / fewest:.1f} times the speed of 2.")

# %% [markdown]
# So no rule that counts only cores or GPUs can be right. Compare the time of a read with the time of
# a step instead.

# %% [markdown]
# ## What `prefetch_factor` costs
#
# It is tempting to let the workers read further ahead. Try that on a job with slow steps, whose
# workers keep up easily.

# %%
slow_steps = job.replace(num_workers=2, batch_size=16, sleep_s=0.5)
deep = lab.sweep(slow_steps, prefetch_factor=[2, 12], step="prefetch")
ax = labkit.plot.compare(deep, "queued_mib")
ax.set_title("What the queues hold", loc="left", size=15, weight="bold")
usual, deeper = (deep.where(prefetch_factor=n).value("samples_per_s") for n in (2, 12))
lab.say(f"Samples per second: {usual:.0f} with `prefetch_factor=2`, and {deeper:.0f} with 12.")

# %% [markdown]
# `prefetch_factor` is in none of the three limits. If the workers keep up, a longer queue fills and
# costs memory. If they do not, it stays empty. It helps only when a rare batch is very slow, because
# the stored batches then bridge the gap.

# %% [markdown]
# ## When the wait is gone, and the GPU still idles
#
# A batch must also be copied to the GPU, and that counts as part of the step. Two changes shorten the
# copy:
#
# - `pin_memory=True` puts each batch in **pinned memory**, which the GPU can read by itself.
# - A pixel that is stored as `uint8` takes a quarter of the bytes of a `float32`. So send `uint8`
#   images, and convert them on the GPU.
#
# The recorded ResNet tried both. In this table, `total_pss_mib` is the memory of the whole job.

# %%
ways = {
    "2 workers": resnet.where(num_workers=2),
    "14 workers": resnet.where(num_workers=14),
    "14 workers, pinned": labkit.recorded("how-many-workers", "gpu", "resnet-pinned"),
    "14 workers, pinned, bytes": labkit.recorded("how-many-workers", "gpu", "resnet-bytes"),
    "48 workers, pinned": labkit.recorded("how-many-workers", "gpu", "resnet-crowded"),
}
lab.say(f"These runs were recorded on: {resnet.summary['machine'][0]}.")
table = sum(ways.values(), labkit.Results()).summary.set_axis(list(ways))
table[["samples_per_s", "wait_share", "total_pss_mib"]].round({"wait_share": 2}).astype(
    {"samples_per_s": int, "total_pss_mib": int}
)

# %% [markdown]
# With 14 workers the wait had almost gone, yet pinning still made the job faster. So a small wait
# share does not prove that the loader's settings are the best. With pinning, the wait share even
# grew, because each step became shorter.
#
# Sending `uint8` images was the fastest. It also used less memory than pinned floats, because each
# batch is a quarter of the size. And 48 workers on those 16 cores were slower than 14, and took far
# more memory.

# %% [markdown]
# ## Exercise 1 (warm-up): how many workers?
#
# One worker takes `batch_s` seconds to read a batch, and a step takes `step_s`. Return the fewest
# workers that keep up. Assume that storage is the slow part, so that the cores set no limit.


# %% tags=["exercise"]
def workers_needed(batch_s, step_s):
    return 4


# %% tags=["wrong"]
def workers_needed(batch_s, step_s):
    return batch_s // step_s


# %% tags=["solution"]
import math


def workers_needed(batch_s, step_s):
    return math.ceil(batch_s / step_s)


# %% tags=["check"]
lab.check("workers-needed", workers_needed)

# %% [markdown] tags=["hint"]
# Use the formula under the drawing. `math.ceil` rounds up.

# %% [markdown]
# ## Exercise 2 (medium): a wait timer
#
# Write the measurement that this lesson is built on, so that you can put it in any script. Call
# `step(batch)` for each batch of `loader`, and return the wait share as a number from 0 to 1.
# `time.perf_counter()` gives the time in seconds.

# %% tags=["exercise"]
import time


def wait_share(loader, step):
    for batch in loader:
        step(batch)
    return 0.0


# %% tags=["wrong"]
import time


def wait_share(loader, step):
    began = time.perf_counter()
    waited = 0.0
    for batch in loader:
        arrived = time.perf_counter()
        step(batch)
        waited += time.perf_counter() - arrived
    return waited / (time.perf_counter() - began)


# %% tags=["solution"]
import time


def wait_share(loader, step):
    began = asked = time.perf_counter()
    waited = 0.0
    for batch in loader:
        waited += time.perf_counter() - asked
        step(batch)
        asked = time.perf_counter()
    return waited / (time.perf_counter() - began)


# %% tags=["check"]
lab.check("wait-timer", wait_share)

# %% [markdown] tags=["hint"]
# A wait begins at the end of the loop's body, and ends at the first line of its next turn. Read the
# clock at both places.

# %% [markdown]
# ## Exercise 3 (medium): make the slow line cheap
#
# This dataset turns the words of a review into numbers. `labkit.run` also takes a `DataLoader` of
# your own. While that reads, labkit looks many times a second at which line is running, and its
# table gives each line's share of the time. In that table, `Cell In[20]:3` would mean line 3 of the
# cell numbered 20. To see line numbers, choose *View > Show Line Numbers*.
#
# Run the cell, make the slowest line cheap, and run it again. The samples must stay the same. The
# check uses no workers, so adding workers will not help you to pass.

# %% tags=["exercise"]
import time

import torch
from torch.utils.data import DataLoader, Dataset

WORDS = [f"word{number}" for number in range(20_000)]


class Reviews(Dataset):
    def __len__(self):
        return 100_000

    def __getitem__(self, index):
        time.sleep(0.002)  # The file comes from storage. You cannot change that.
        review = [f"word{(index + 977 * k) % 20_000}" for k in range(80)]
        numbers = [WORDS.index(word) for word in review]
        return torch.tensor(numbers)


loader = DataLoader(Reviews(), batch_size=16, shuffle=True)
labkit.run(loader, read_s=3).lines[["where", "function", "share"]]

# %% tags=["wrong"]
# - loader = DataLoader(Reviews(), batch_size=16, shuffle=True)
# + loader = DataLoader(Reviews(), batch_size=16, shuffle=True, num_workers=8)

# %% tags=["solution"]
import time

import torch
from torch.utils.data import DataLoader, Dataset

WORDS = [f"word{number}" for number in range(20_000)]
NUMBERS = {word: number for number, word in enumerate(WORDS)}


class Reviews(Dataset):
    def __len__(self):
        return 100_000

    def __getitem__(self, index):
        time.sleep(0.002)  # The file comes from storage. You cannot change that.
        review = [f"word{(index + 977 * k) % 20_000}" for k in range(80)]
        numbers = [NUMBERS[word] for word in review]
        return torch.tensor(numbers)


loader = DataLoader(Reviews(), batch_size=16, shuffle=True)
labkit.run(loader, read_s=3).lines[["where", "function", "share"]]

# %% tags=["check"]
lab.check("slow-line", loader)

# %% [markdown] tags=["hint"]
# `WORDS.index` goes through the list from its start, for every word of every review. A dict finds a
# word at once. Build one outside `__getitem__`, so that it is built only once.

# %% [markdown]
# ## Let labkit do the measuring
#
# Once the slow line is gone, the `sleep` remains. It stands for slow storage, and workers can wait
# for that while the model trains. `labkit.tune` tries some settings on your loader. Of those, it
# picks the one with the fewest workers that comes within 3% of the fastest. Give it the seconds
# that one training step takes. In its answer, "today" means the settings that you have now.

# %%
tuning = labkit.tune(loader, step=0.01, seconds=25)
tuning

# %% [markdown]
# The dashed line is the speed that the job would have if it never waited. Use the answer as
# `DataLoader(dataset, batch_size=16, **tuning.best)`.
#
# The answer can be one worker fewer than the formula gives. The formula always rounds up, while
# `tune` accepts a loss of 3%. A real step also includes taking the batch from the queue, so it is a
# little longer than the 10 ms that we gave. More workers cannot shorten that, which is why the
# answer still names a loss.
#
# For a whole script, type `labkit tune -- python train.py` in a terminal. If you started this course
# with `python3 start.py`, type that in place of `labkit`.

# %% [markdown]
# ## Without labkit
#
# - Put your `wait_share` function around the first few hundred steps. On a GPU, end each step with
#   `torch.cuda.synchronize()` while you measure, since a GPU works on after the Python code has
#   returned.
# - In `top`, workers near 100% CPU are computing, and workers near 0% are waiting for storage or have
#   nothing to do.
# - `py-spy top --pid PID` shows a worker's slow functions while it runs.
# - In a trace from `torch.profiler`, the waits are the blocks named `enumerate(DataLoader)`.

# %% [markdown]
# ## Explore
#
# Set `sleep_s` to 0.2, as for a large model, and press Sweep. How many workers does the job need now?
# With `sleep_s` at 0, the script trains a real model on the CPU, which competes with the workers for
# cores.

# %% tags=["explorer"]
lab.explorer(
    job,
    show=["num_workers", "sleep_s", "latency_s", "prefetch_factor"],
    plots=[labkit.plot.speed, labkit.plot.steps],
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
# - Measure the wait share first. If it is small, more workers will not help.
# - Workers needed = time to read one batch / time of one step, rounded up.
# - Workers that compute need a core each. Workers that wait for storage do not.
# - When the cores are full, make the slowest line cheaper.
# - `prefetch_factor` costs memory, and adds no speed unless some batches are very slow.

# %% [markdown]
# ## When this does not hold
#
# A GPU goes on working after the Python code has returned. So part of a measured wait may overlap
# the step before it, and cost nothing. Files that have been read once come from memory afterwards,
# so a small dataset can hide slow storage. And all the ranks on a machine share its cores, so
# divide those among them.

# %% [markdown]
# ## Further reading
#
# - [Multiprocessing best practices](https://docs.pytorch.org/docs/stable/notes/multiprocessing.html),
#   on what happens when processes compete for cores.
#
# Next: [3. Your first DDP script](03_first_ddp_script.ipynb)
