# %% [markdown]
# # 9. Is my loader the bottleneck, and how many workers should I use?
#
# > "My GPU is 4% busy, and nothing is wrong with my model. Is it the DataLoader? One guide says
# > 4 workers for each GPU, and another says one for each core."
#
# In this lesson you will see training wait for data, work out how many workers end the wait, find
# the slow line in a dataset, and let labkit tune a loader. It takes about 30 minutes, and needs only
# [lesson 0](00_start_here.ipynb).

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
# Training repeats two things. First it **reads** a batch. Here that means opening 8 JPEG files,
# decoding them, and cropping each at random. Then it takes a **step**: it trains the model on that
# batch.
#
# On a GPU, a step leaves the CPU's cores almost free. `sleep_s=0.01` imitates that: each step sleeps
# for 10 ms. `read_s=5` ends the run after 5 seconds of batches.
#
# With `num_workers=0`, the training process, or **rank**, does the reading itself.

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
# it. The row below shows what the wait is for: reading the next batch. Reading and stepping take
# turns, and never overlap.
#
# The orange share of the top row is the **wait share**, `wait_share`. When it is large, the loader
# is the **bottleneck**: the part that sets the pace. A faster GPU would hardly help.
#
# ## Add workers until the curve flattens
#
# A **worker** is another process that reads whole batches while the rank takes its steps.

# %%
more = alone + lab.sweep(job, num_workers=[1, 2, 4, 8], step="more-workers")
ax = labkit.plot.steps(more.where(num_workers=2), count=12)

# %% [markdown]
# The two workers read side by side, and go on reading during the steps. If each has a free core,
# a batch takes as long as before, but batches come twice as often.
#
# Below, your curve stands on the left. The right one was recorded on a machine with 16 cores, where a
# real GPU trained a ResNet-18, a small image model, on larger crops. With that many cores, its curve
# only begins to flatten at the end.

# %%
resnet = labkit.recorded("how-many-workers", "gpu", "resnet")
figure, (left, right) = plt.subplots(1, 2, figsize=(12, 4.4), layout="constrained")
labkit.plot.speed(more, left).set_title("The photos", loc="left", size=15, weight="bold")
labkit.plot.speed(resnet, right).set_title("A ResNet on a GPU", loc="left", size=15, weight="bold")

speeds = more.summary.set_index("num_workers")["samples_per_s"]
enough = speeds[speeds >= 0.85 * speeds.max()].index.min()
waits = more.where(num_workers=enough).value("wait_share")
limit = "the cores" if waits > 0.25 else "the step itself"
lab.say(
    f"On the left, with {lab.cores} cores, `num_workers={enough}` comes within 15% of the best speed. "
    f"Training then waits {waits:.0%} of its time, so the limit is {limit}."
    if enough
    else "On the left, workers did not help, since they had no free cores. Close other programs, and "
    "run the last two cells again. The right picture shows what free cores give."
)

# %% [markdown]
# A curve flattens for one of two reasons.
#
# | The wait share there is | The limit | What helps now |
# | --- | --- | --- |
# | small | The step. The workers keep up. | Nothing in the loader |
# | still large | The cores. Each worker needs one to decode. | Cheaper samples, or more cores |
#
# Beyond that point, a worker adds only memory and start-up time.
#
# ## Slow storage wants more workers than cores
#
# Now the files are far away. `latency_s=0.05` makes each one take 50 ms to arrive. A worker that
# waits for a file uses no core.
#
# On macOS and Windows, each worker is a new Python that imports torch. Starting 16 can take minutes
# and a few GiB there. [Lesson 1](01_start_methods.ipynb) shows why.

# %%
remote = lab.sweep(job.replace(latency_s=0.05), num_workers=[2, 4, 8, 16], step="remote")
ax = labkit.plot.speed(remote)
fewest, most = (remote.where(num_workers=n).value("samples_per_s") for n in (2, 16))
lab.say(f"On {lab.cores} cores, 16 workers gave {most / fewest:.1f} times the speed of 2.")

# %% [markdown]
# So no rule that counts only cores or GPUs can be right. **Compare two times instead: how long one
# worker takes to read a batch, and how long a step takes.** If reading takes as long as five steps,
# five workers keep up. The cores limit only the part of reading that is computing.
#
# ## What `prefetch_factor` costs
#
# Workers read ahead. `prefetch_factor` is how many batches each may have ready, and its default is 2.
# The batches that are ready form a **queue**. They wait in **shared memory**, which several processes
# can use. On Linux that is `/dev/shm`.
#
# It is tempting to raise it. Try that on a job with slow steps, whose workers keep up easily.

# %%
slow_steps = job.replace(num_workers=2, batch_size=16, sleep_s=0.5)
deep = lab.sweep(slow_steps, prefetch_factor=[2, 12], step="prefetch")
ax = labkit.plot.compare(deep, "queued_mib")
ax.set_title("What the queues hold", loc="left", size=15, weight="bold")
usual, deeper = (deep.where(prefetch_factor=n).value("samples_per_s") for n in (2, 12))
lab.say(f"Samples per second: {usual:.0f} with `prefetch_factor=2`, and {deeper:.0f} with 12.")

# %% [markdown]
# The queues hold up to `ranks × num_workers × prefetch_factor` batches. A longer queue does not make
# reading faster. If the workers keep up, it fills and costs memory. If they do not, it stays empty.
# It helps only when a rare batch is very slow: the stored ones then bridge the gap.
#
# ## When the wait is gone, and the GPU still idles
#
# A batch must also be copied to the GPU, and that counts as part of the step. Two changes shorten it:
#
# - `pin_memory=True` puts each batch in **pinned** memory, which the GPU can read by itself.
# - A pixel stored as a byte is a quarter of the size of a float. Send bytes, and convert on the GPU.
#
# The recorded ResNet tried both.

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
# With 14 workers the wait had almost gone, and pinning still made the job faster. So a small wait
# share does not prove that the loader's settings are the best. The share even grew, because the step
# got shorter. The pinned batches also added to `total_pss_mib`, the whole job's memory.
#
# Bytes gained most, and gave that memory back. And 48 workers on those 16 cores were slower than 14,
# for far more memory.
#
# ## Exercise 1: how many workers?
#
# One worker takes `batch_s` seconds to read a batch, and a step takes `step_s`. Return the fewest
# workers that keep up. Assume that storage is the slow part, so the cores set no limit.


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
# How many steps go by while one batch is read? Each of them needs a batch. There are no half
# workers: `math.ceil` rounds up.

# %% [markdown]
# ## Exercise 2: find the slow line
#
# labkit also takes a `DataLoader` of your own. This one turns the words of a review into numbers.
# While the loader reads, labkit looks many times a second at which line is running. Run the next
# cell: its table gives each line's share of the time. `Cell In[20]:14` would mean line 14 of the cell
# numbered 20. To see line numbers, choose *View > Show Line Numbers*.
#
# Make the slowest line cheap, and run the cell and the check. The samples must stay the same. The
# check uses no workers, so more of them will not do. Afterwards the table names the `sleep`. That is
# storage, which workers will hide in the next section.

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
# ## Tune your own loader
#
# `labkit.tune` does the measuring of this lesson for you. It tries settings, and picks the fewest
# workers that come within 3% of the fastest. Then it measures them again, beside the settings that you
# have now, which it calls today's. Its `step` is the seconds that a training step takes, like
# `sleep_s` above. After `seconds` it stops, and answers with the best so far.

# %%
tuning = labkit.tune(loader, step=0.01, seconds=25)
tuning

# %% [markdown]
# The dashed **ceiling** is the speed that the job would have if it never waited. `tuning.best` holds
# the settings, to use as `DataLoader(dataset, batch_size=16, **tuning.best)`. A setting that would be
# faster, but could change your data, is kept apart in `tuning.further`, with what to check first.
#
# A whole script needs no `step`, and no change. In a terminal:
#
# ```
# labkit watch --seconds 60 -- python train.py
# labkit tune -- python train.py
# ```
#
# `watch` says whether the loader is the bottleneck, and names the slow lines. `tune` finds the
# settings. `watch` runs your script for real, so it writes its logs and checkpoints as usual. `tune`
# holds it after a few steps, and afterwards puts back the files that it changed. If you
# started with `python3 start.py`, type `python3 start.py tune -- python train.py`.
#
# ## Explore
#
# Set `sleep_s` to 0.2, as for a large model, and press **Sweep**. How many workers does it need now?
# With `sleep_s` at 0, the photos train a real model on the CPU, which competes with the workers for cores.

# %% tags=["explorer"]
lab.explorer(
    job,
    show=["num_workers", "sleep_s", "latency_s", "prefetch_factor"],
    plots=[labkit.plot.speed, labkit.plot.steps],
)

# %% [markdown]
# ## Key points
#
# - Measure the wait share first. If it is small, more workers will not help.
# - You need about as many workers as there are steps in the time of one read.
# - Workers that compute need a core each. Workers that wait for storage do not.
# - When the cores are full, make the slowest line cheaper.
# - `prefetch_factor` costs memory, and adds no speed unless some batches are very slow.
#
# ## When this does not hold
#
# A GPU works on after a step's Python code has returned. So a wait beside a GPU that is nearly always
# busy costs nothing; `watch` gives `gpu_busy_share` beside `wait_share`. Files that have been read
# once come from memory afterwards, so a small dataset can hide slow storage. `num_workers` counts per
# rank, and all the ranks on a machine share its cores. A stream gains from more workers only if it splits
# itself between them. Otherwise each worker gives every sample, as [lesson 4](04_splitting_data.ipynb) shows.
#
# Next, if you came from lesson 0: [1. Why does `iter(loader)` take minutes?](01_start_methods.ipynb)
