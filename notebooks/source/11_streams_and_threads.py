# %% [markdown]
# # 11. Streams and threads
#
# My dataset is too large to index, so I read it as a stream. Why do more workers make it no faster?
# Why does training see the same samples again after a restart? And do the workers have to be processes
# at all?
#
# After this lesson you can:
#
# - deal a stream's files out to ranks and workers, in a new order for each epoch,
# - resume in the middle of an epoch, with no sample lost or repeated,
# - choose between worker processes and threads.
#
# It takes about 45 minutes.

# %%
import labkit

lab = labkit.lesson("streams-and-threads")
job = labkit.Experiment(launcher="warm", ranks=1, samples=480, batch_size=8, sleep_s=0.005)

# %% [markdown]
# ## A stream in shards
#
# In lesson 4, every reader went through a whole **stream** of numbers, and kept only its share. A real
# stream lies in large files, which are read from start to end. Skipping a sample there costs as much as
# reading it. So readers share out whole files, which are called **shards**. Hugging Face's `datasets` and
# WebDataset both work in this way.
#
# This stream has two shards. Each sample takes 8 ms to arrive, as from a network.

# %%
# %%dataset lesson_clips
import time

from torch.utils.data import IterableDataset, get_worker_info


class Clips(IterableDataset):
    shards = 2

    def __init__(self, samples):
        self.per_shard = samples // self.shards

    def __iter__(self):
        worker = get_worker_info()
        for shard in range(worker.id, self.shards, worker.num_workers):
            for position in range(self.per_shard):
                time.sleep(0.008)
                yield f"shard {shard}, clip {position}"


class MoreShards(Clips):
    shards = 4


# %%
guess = lab.predict(
    "The stream has 2 shards. With 4 workers in place of 1, how many times as fast is it?",
    {"no faster": 1.4, "about 2 times": 2.9, "about 4 times": float("inf")},
)
guess

# %%
two_shards = lab.sweep(job.replace(dataset=Clips), num_workers=[1, 2, 4], step="two-shards")
ax = labkit.plot.speed(two_shards)
one, four = (two_shards.where(num_workers=count).value("samples_per_s") for count in (1, 4))
guess.compare(four / one, "times as fast")

# %% [markdown]
# Workers 2 and 3 find no shard of their own, so their loops end at once. Nothing raises an error. To see
# that this is the cause, change only the number of shards.

# %%
four_shards = lab.run(job.replace(dataset=MoreShards, num_workers=4), step="four-shards")
lab.say(
    f"With 4 shards, the same 4 workers are {four_shards.value('samples_per_s') / one:.1f} times as "
    "fast as one."
)

# %% [markdown]
# Under DDP, every worker of every rank is a reader, so:
#
#     readers = world_size × num_workers
#
# ![Six shards are shuffled, in the same way in every reader. They are then dealt in turn to four readers: workers 0 and 1 of ranks 0 and 1. The first two readers get two shards each, and the other two get one.](drawings/dealing-shards.svg)
#
# Three rules follow from this picture.
#
# 1. Have at least as many shards as readers. A worker without a shard is idle, and a rank without one
#    makes the job hang, as in lesson 4.
# 2. Give every rank equally many batches. That is easiest with equal shards, and a number of them that
#    is a multiple of the readers. Otherwise, end each epoch after a fixed number of steps.
# 3. Shuffle the shards with the same seed in every reader, and a new seed in every epoch. Readers that
#    shuffle differently take some shards twice, and others never.
#
# Shuffling the shards leaves the samples inside each one in order. So libraries also keep a **shuffle
# buffer** of a few thousand samples, from which they give out one at random for each one that they read.

# %% [markdown]
# ## Exercise 1 (medium): deal the shards
#
# Complete `__iter__`, so that the readers together give every sample once, and get other shards in
# each epoch. `random.Random(seed).shuffle(a_list)` shuffles a list in place. The training loop calls
# `set_epoch` before each epoch, as it does for a `DistributedSampler`.

# %% tags=["exercise"]
# %%writefile my_stream.py
import random

from torch.utils.data import IterableDataset, get_worker_info


class Stream(IterableDataset):
    def __init__(self, shards, rank, world_size):
        self.shards = shards
        self.rank = rank
        self.world_size = world_size
        self.epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        worker = get_worker_info()
        shards = list(self.shards)
        # Shuffle the shards here.
        mine = shards
        for shard in mine:
            yield from shard


# %% tags=["wrong"]
# - # Shuffle the shards here.
# + random.shuffle(shards)
# - mine = shards
# + mine = shards[self.rank :: self.world_size][worker.id :: worker.num_workers]

# %% tags=["solution"]
# - # Shuffle the shards here.
# + random.Random(self.epoch).shuffle(shards)
# - mine = shards
# + mine = shards[self.rank :: self.world_size][worker.id :: worker.num_workers]

# %% tags=["check"]
lab.check("deal-shards", "my_stream.py")

# %% [markdown] tags=["hint"]
# `shards[first::step]` takes every `step`-th shard, from number `first` on. Take this rank's shards in
# that way, and then this worker's share of those.

# %% [markdown]
# ## Resuming in mid-epoch
#
# One epoch of a large stream can take days, so a job must be able to go on from a **checkpoint**: the
# state that it saved before it stopped. If only the model is saved, the stream starts again from its
# first sample.
#
# Why not let each worker count the samples that it has given? There are two reasons. A worker counts in
# its own copy of the dataset, which the rank never sees. And workers read ahead, as in lesson 1, so their
# counts include batches that still lie in the queue. After a restart, those would be lost.
#
# So the rank must count what it has really trained on. Each batch of a stream comes from one worker, so
# one count for each worker is enough.

# %% [markdown]
# ## Exercise 2 (harder): resume
#
# The training loop calls `trained_on(batch)` after each step, and saves `done` with its checkpoint. After
# a restart, it puts `done` back, and makes a new loader with as many workers as before. Fill in the three
# places. The check stops an epoch twice, and then reads the next epoch too.
#
# To keep it short, this stream is for one rank. Under DDP, each rank saves a `done` of its own.

# %% tags=["exercise"]
# %%writefile my_resume.py
import itertools
import random
from collections import Counter

from torch.utils.data import IterableDataset, get_worker_info


class Stream(IterableDataset):
    def __init__(self, shards):
        self.shards = shards
        self.epoch = 0
        self.done = Counter()  # For each worker, its samples that have been trained on.

    def set_epoch(self, epoch):
        if epoch != self.epoch:
            pass  # 1. A new epoch begins.
        self.epoch = epoch

    def trained_on(self, batch):
        worker_id = int(batch["worker"][0])
        pass  # 2. Count this batch.

    def __iter__(self):
        worker = get_worker_info()
        shards = list(self.shards)
        random.Random(self.epoch).shuffle(shards)
        samples = itertools.chain.from_iterable(shards[worker.id :: worker.num_workers])
        skip = 0  # 3. How many?
        for sample in itertools.islice(samples, skip, None):
            yield {"sample": sample, "worker": worker.id}


# %% tags=["wrong"]
# - pass  # 2. Count this batch.
# + self.done[worker_id] += len(batch)
# - skip = 0  # 3. How many?
# + skip = self.done[worker.id]

# %% tags=["solution"]
# - pass  # 1. A new epoch begins.
# + self.done.clear()
# - pass  # 2. Count this batch.
# + self.done[worker_id] += len(batch["sample"])
# - skip = 0  # 3. How many?
# + skip = self.done[worker.id]

# %% tags=["check"]
lab.check("resume-a-stream", "my_resume.py")

# %% [markdown] tags=["hint"]
# A batch is a dict here, so its number of samples is `len(batch["sample"])`. New workers get a copy of
# `done` along with the dataset.

# %% [markdown]
# Both of your streams rely on new workers in each epoch. Persistent workers would keep their old `epoch`,
# and lesson 12 shows how to fix that. For real work, torchdata's `StatefulDataLoader` does this
# bookkeeping for you, and `datasets` streams work with it.
#
# ## Processes or threads?
#
# Much of this course has been about what worker processes cost: their start, their memory, and the
# pickles. A **thread** has none of those costs, because it runs inside the rank. So why does the
# `DataLoader` use processes?
#
# The reason is the **GIL**, the global interpreter lock. A thread must hold it to run Python code, so
# only one thread of a process does that at a time. But compiled code can free the GIL while it works.
# File reads do, and so do most image decoders and most operations of NumPy and torch.
#
# ![Two threads that run Python code take turns, so each waits for the GIL half of the time. Two threads that decode need the GIL only for a moment, and then both work at once, so the same work is done in about half the time.](drawings/the-gil.svg)
#
# Here are both kinds of work. `unzip` spends its time in a compiled library, and `count` in Python. Each
# stream can be read by the rank itself, by worker processes, or by two threads.

# %%
# %%dataset lesson_work
import random
import zlib
from concurrent.futures import ThreadPoolExecutor

from torch.utils.data import IterableDataset, get_worker_info

ZIPPED = zlib.compress(random.Random(0).randbytes(500_000).hex().encode(), 1)


def unzip(number):
    return number + len(zlib.decompress(ZIPPED, bufsize=1_000_000))


def count(number):
    return number + sum(value % 7 for value in range(100_000))


class Unzip(IterableDataset):
    load = staticmethod(unzip)

    def __init__(self, samples):
        self.numbers = range(samples)

    def __iter__(self):
        worker = get_worker_info()
        mine = self.numbers[worker.id :: worker.num_workers] if worker else self.numbers
        return map(self.load, mine)


class UnzipInThreads(Unzip):
    def __iter__(self):
        with ThreadPoolExecutor(2) as pool:
            yield from pool.map(self.load, self.numbers)


class Count(Unzip):
    load = staticmethod(count)


class CountInThreads(UnzipInThreads):
    load = staticmethod(count)


# %%
reading = job.replace(launcher="python", samples=640, num_workers=0, sleep_s=0.0001)


def three_ways(name, plain, threaded):
    """Run the same work in the rank alone, in two threads, and in two spawned workers."""
    in_workers = reading.replace(dataset=plain, num_workers=2, start_method="spawn")
    return (
        lab.run(reading, dataset=plain, label="the rank alone", step=f"{name}-alone")
        + lab.run(reading, dataset=threaded, label="2 threads", step=f"{name}-threads")
        + lab.run(in_workers, label="2 processes", step=f"{name}-processes")
    )


unzipping = three_ways("unzip", Unzip, UnzipInThreads)

# %%
counting = three_ways("count", Count, CountInThreads)

# %%
import matplotlib.pyplot as plt

figure, axes = plt.subplots(2, 2, figsize=(10, 6), layout="constrained")
panels = {
    "Speed: frees the GIL": (unzipping, "samples_per_s"),
    "Speed: holds the GIL": (counting, "samples_per_s"),
    "Start-up": (unzipping, "first_batch_s"),
    "Memory": (unzipping, unzipping.nearest_figure("total_pss_mib")),
}
for ax, (title, (runs, column)) in zip(axes.flat, panels.items(), strict=True):
    labkit.plot.compare(runs, column, ax).set_title(title, loc="left", weight="bold")
    ax.legend([], []).remove()
for name, runs in (("unzip", unzipping), ("count", counting)):
    alone, threads, processes = runs.summary["samples_per_s"]
    lab.say(
        f"For {name}, two threads give {threads / alone:.1f} times the speed of the rank alone, and "
        f"two processes {processes / alone:.1f} times."
    )

# %% [markdown]
# Threads start at once, and add almost no memory. But they are faster only when the work frees the GIL,
# and when there is a free core. Forked workers would start more quickly than these spawned ones, and
# share more memory, as lessons 5 and 6 showed.
#
# There is one more cost. The training loop needs the GIL too, so threads that run much Python slow down
# the steps as well.
#
# torch's `DataLoader` has no argument for thread workers, up to version 2.16. `torchdata.nodes` has them:
# its `ParallelMapper` takes `method="thread"` or `method="process"`. Python also has a free-threaded build
# without the GIL, which these runs did not use.

# %% [markdown]
# ## Exercise 3 (harder): read ahead in threads
#
# `pool.map` submits all its items before it gives the first result, so it cannot read a stream that is
# very long. Write a version that keeps only `2 * threads` items on their way, and gives the results in
# order. `pool.submit(load, item)` returns a future, whose `result()` waits for that call.

# %% tags=["exercise"]
from collections import deque
from concurrent.futures import ThreadPoolExecutor


def read_in_threads(load, items, threads):
    with ThreadPoolExecutor(threads) as pool:
        on_their_way = deque()
        for item in items:
            yield pool.submit(load, item).result()


# %% tags=["wrong"]
from concurrent.futures import ThreadPoolExecutor


def read_in_threads(load, items, threads):
    with ThreadPoolExecutor(threads) as pool:
        yield from pool.map(load, items)


# %% tags=["solution"]
from collections import deque
from concurrent.futures import ThreadPoolExecutor


def read_in_threads(load, items, threads):
    with ThreadPoolExecutor(threads) as pool:
        on_their_way = deque()
        for item in items:
            on_their_way.append(pool.submit(load, item))
            if len(on_their_way) == 2 * threads:
                yield on_their_way.popleft().result()
        while on_their_way:
            yield on_their_way.popleft().result()


# %% tags=["check"]
lab.check("read-in-threads", read_in_threads)

# %% [markdown] tags=["hint"]
# Append each future to the deque. When it is full, take the oldest out with `popleft()`, and yield its
# result. Some are left when the items run out.

# %% [markdown]
# ## Without labkit
#
# Print `get_worker_info().id` with each shard that a worker opens. For a `datasets` stream, compare
# `dataset.num_shards` with your readers. In `top`, idle workers stay at 0% CPU. `py-spy top --gil --pid PID`
# shows the lines that hold the GIL.

# %% [markdown]
# ## Explore
#
# This stream is split sample by sample, so it has no idle workers. Press Run, and then set `split` to
# `none`. Who reads which sample? Find the lines that have left the script.

# %% tags=["explorer"]
lab.explorer(
    labkit.Experiment(launcher="warm", dataset="stream", num_workers=2, samples=48, batch_size=4),
    show=["ranks", "num_workers", "split"],
    plots=[labkit.plot.samples],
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
# - Readers share out whole shards, so you need at least `world_size × num_workers` of them.
# - Shuffle the shards with one seed for all readers, and change that seed with the epoch.
# - To resume, count in the rank what was trained on. The workers are always further ahead.
# - Threads cost almost no memory or start-up time, but they help only with work that frees the GIL.

# %% [markdown]
# ## When this does not hold
#
# Accelerate and Hugging Face's `Trainer` split a stream between the ranks themselves, so do not split it
# by rank there. Some jobs draw shards at random, with replacement, and have no true epochs. They never
# run out of shards, but they do repeat some samples before they have seen others.

# %% [markdown]
# ## Further reading
#
# - [torch.utils.data](https://docs.pytorch.org/docs/stable/data.html) has the rules for an
#   `IterableDataset` with workers.
#
# Next: [12. Why did it hang, grow or die?](12_when_workers_go_wrong.ipynb)
