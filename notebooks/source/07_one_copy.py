# %% [markdown]
# # 7. One copy of the data
#
# The workers only read the dataset, yet memory climbs until the job is killed. And every rank loads
# the same large array again. How can all these processes share one copy?
#
# After this lesson you can:
#
# - explain why reading a Python list copies it in a forked worker,
# - store records of any kind so that they stay shared,
# - share one copy of an array among all ranks.
#
# It takes about 40 minutes.

# %%
import labkit

lab = labkit.lesson("one-copy")
experiment = labkit.Experiment(
    launcher="warm", ranks=1, num_workers=2, start_method="fork", dataset="dicts", samples=60_000
)

# %% [markdown]
# ## Reproduce it
#
# Our dataset is a list with one dict for each image: a file name, a box and an outline. Two forked
# workers read it for three epochs, and never change it.
#
# <details><summary>On macOS and Windows</summary>
#
# The runs with forked workers are recorded ones there, under a label. The others run on your
# machine, and show USS. USS also counts a shared file or tensor that only one worker has read. So
# later in this lesson, the ways of sharing data look larger there than they are.
#
# </details>

# %%
lab.script(experiment, at="class Annotations")

# %%
guess = lab.predict(
    "A forked worker starts with almost no memory of its own. How much does it have after reading?",
    {"under 30 MiB": 30, "30 to 80 MiB": 80, "over 80 MiB": float("inf")},
)
guess

# %%
growing = lab.run(experiment, epochs=3, persistent_workers=True, step="growing")
ax = labkit.plot.memory_over_time(growing)

# %%
guess.compare(growing.value("worker_uss_mib"), "MiB of USS per worker")

# %% [markdown]
# The two workers' lines lie on top of each other. Their **USS**, the memory that they share with
# nobody, climbs as they read. The rank's USS rises while it builds the list, and drops at the fork,
# when its pages become shared. It then climbs back, because once both workers have copied a page,
# only the rank still uses the original.
#
# `top` shows none of this, since a copied page was already in the worker's **RSS** as a shared one.
# Here is the same run by RSS:

# %%
ax = labkit.plot.memory_over_time(growing, metric="rss")

# %% [markdown]
# Two things can cause such copies, and we will take them one at a time.

# %% [markdown]
# ## Cause 1: reading is writing
#
# Every Python object holds a **reference count**, the number of places that use it. To read an
# object, Python adds 1 to that count, and later takes it off again. That is a write, so the system
# copies the object's whole **page** for the worker. This is called **copy on read**.
#
# ![In a list, every page holds objects with a reference count each, so reading one object copies its page. In one array, there is a single reference count on a page of its own, and the pages of data stay shared.](drawings/copy-on-read.svg)
#
# You can watch it happen. The next cell stores 3,000 captions twice: as a list of strings, and as one
# NumPy array of bytes. It then forks a process, which reads the captions from both in a random order.
# Each square is a real page, and its colour comes from the system's own table of that process's
# pages. Press Play.

# %%
lab.page_map()

# %% [markdown]
# A page holds several objects, so a small part of an epoch is enough to copy most of the list. The
# growth stops only when each worker has a whole copy. With a list of 10 GiB and 8 workers, the
# machine may run out of memory first.

# %% [markdown]
# ## Cause 2: the garbage collector
#
# Python's **garbage collector** looks for objects that only refer to each other, and frees them. Now
# and then it makes a full collection, in which it writes to every list, dict and instance, torch's
# own included. So it copies pages that your code never reads.
#
# `gc.freeze()` hides all objects that exist so far from the collector. Call it just before the
# loop. A short run may end before its first full collection, so the script below also makes each
# worker collect at once. It does that in `worker_init_fn`, a function that the loader calls in each
# new worker.

# %%
frozen = experiment.replace(garbage="freeze")
lab.script(frozen, since=experiment)

# %% [markdown]
# To see the collector alone, we keep the data in one array, which reading does not copy. There are
# three runs:
#
# - `"default"` changes nothing, and ends before any full collection.
# - `"collect"` makes a full collection in each worker, as a long run may.
# - `"freeze"` makes the same collection after `gc.freeze()`.
#
# From here on we measure private anonymous memory, the part of USS that belongs to no file. The
# pages of a file are held only once, however many workers read them, so we leave them out.

# %%
collected = lab.sweep(
    experiment.replace(dataset="flat"), garbage=["default", "collect", "freeze"], step="garbage"
)
ax = labkit.plot.compare(collected, "worker_private_anon_mib")

# %% [markdown]
# So a full collection copies a lot, and `gc.freeze()` prevents that. Does it also help our list of
# dicts? We repeat this lesson's first run with it.

# %%
only_reading = lab.run(frozen, epochs=3, persistent_workers=True, step="growing-frozen")
first, now = growing.value("worker_uss_mib"), only_reading.value("worker_uss_mib")
lab.say(
    f"A worker ends with {now:.0f} MiB of its own with `gc.freeze()`, and with {first:.0f} MiB "
    "without it. "
    + (
        "The difference came from the collector, and the rest is mostly copy on read."
        if first - now > 10
        else "So the growth in the first run was copy on read, and the collector had no part in it."
    )
)

# %% [markdown]
# ## Change the layout
#
# `gc.freeze()` does not stop copy on read. The cure for that is to store the samples in few Python
# objects, since the numbers inside an array have no reference counts. We compare five layouts, all
# with `gc.freeze()`:
#
# | Layout | Python objects | What it holds |
# | --- | --- | --- |
# | `dicts` | dozens for each sample | 60,000 annotations |
# | `shared` | a few in all | the same annotations, pickled into one file (see below) |
# | `arrays` | one for each sample | 250,000 sentences |
# | `flat` | two in all | the same sentences, in one NumPy array |
# | `tensor` | two in all | the same sentences, in one tensor |

# %%
annotations, sentences = ["dicts", "shared"], ["arrays", "flat", "tensor"]
forking = experiment.replace(garbage="freeze")
forked = lab.sweep(forking, dataset=annotations, step="forked")
forked += lab.sweep(forking.replace(samples=250_000), dataset=sentences, step="forked-sentences")
ax = labkit.plot.compare(forked, "worker_private_anon_mib", by="dataset")

# %% [markdown]
# With `arrays`, a worker copies each small array's object, but not its numbers. The three short bars
# are what a worker costs with no copy at all.
#
# Under **spawn**, every worker also imports torch for itself, and gets a copy of whatever was
# pickled. So in the next picture, the shortest bars are Python and torch alone, and anything beyond
# them is copied data. It uses 100,000 sentences.

# %%
spawning = experiment.replace(start_method="spawn", num_workers=1)
spawned = lab.sweep(spawning, dataset=annotations, step="spawned")

# %%
spawned += lab.sweep(spawning.replace(samples=100_000), dataset=sentences, step="spawned-sentences")
ax = labkit.plot.compare(spawned, spawned.nearest_figure("worker_private_anon_mib"), by="dataset")

# %% [markdown]
# | Layout | Under fork | Under spawn or forkserver |
# | --- | --- | --- |
# | A list of objects | copied as it is read | copied |
# | One NumPy array | shared | copied |
# | One tensor, or one file that each process maps for itself | shared | shared |

# %% [markdown]
# ## Store any kind of record as bytes and offsets
#
# Dicts of different sizes do not fit in an array, but their pickles do. Put all the pickles end to
# end in one buffer, a long row of bytes. Then note the offset of each, the position at which it
# begins:
#
# ```
# buffer:   | record 0 | record 1      | record 2 |
# offsets:  0          40              98         139
# ```
#
# To read record 1, unpickle `buffer[40:98]`. That builds a fresh object in the worker's own memory,
# and writes to no shared page. You will write this in exercise 2.
#
# labkit's **SharedList** is the same idea, ready to use. It keeps the buffer in a **mapped file**: a
# file that a process uses as if it were memory. All processes that map a file share one copy of it.

# %%
import pickle

records = labkit.SharedList({"id": i, "tags": ["cat", "sofa"]} for i in range(100_000))
records[41], f"the whole list pickles to {len(pickle.dumps(records))} bytes"

# %% [markdown]
# ## One copy for all ranks
#
# Each rank runs your script, so each builds its own dataset, and eight ranks hold eight copies. To
# share the data, give them all one mapped file, or one shared tensor:
#
# | Data | How | Launcher |
# | --- | --- | --- |
# | An array | `np.load(path, mmap_mode="r")`, on first use in each process | any |
# | Records | `SharedList.cached(path, build)`: one rank calls `build()`, and the others wait | any |
# | A tensor | make it in the launcher, and pass it in `mp.spawn(..., args=(tensor,))` | `mp.spawn` |
#
# The first way has a trap. Under spawn, an array that was loaded with `mmap_mode` is pickled as a
# full copy. So do not load it in `__init__`. Set the attribute to `None` there, and let each process
# load it at its first read:
#
# ```python
# def __getitem__(self, index):
#     if self.array is None:
#         self.array = np.load(self.path, mmap_mode="r")
#     return self.array[index]
# ```
#
# Let us compare the second way with the list, on two ranks without workers.

# %%
lab.script(experiment.replace(dataset="shared"), since=experiment)

# %%
two_ranks = experiment.replace(launcher="spawn", ranks=2, num_workers=0, samples=40_000)
ranks = lab.sweep(two_ranks, dataset=["dicts", "shared"], step="ranks")
total = ranks.nearest_figure("total_pss_mib")
ax = labkit.plot.compare(ranks, total)

# %%
as_list, as_shared = (run.value(total) for run in ranks)
lab.say(
    f"One file in place of two lists saves {as_list - as_shared:,.0f} MiB. "
    "Most of what remains is torch, once in each process."
)

# %% [markdown]
# ## Exercise 1 (warm-up): no copy for each worker
#
# Change one line, so that the workers stop copying the records.

# %% tags=["exercise"]
# %%dataset my_records
from labkit import SharedList


class Records:
    def __init__(self, samples):
        records = ([index + k / 7 for k in range(60)] for index in range(samples))
        self.records = list(records)

    def __len__(self):
        return len(self.records)

    def __getitem__(self, index):
        return self.records[index]


# %% tags=["wrong"]
# - self.records = list(records)
# + self.records = tuple(records)

# %% tags=["solution"]
# - self.records = list(records)
# + self.records = SharedList(records)

# %% tags=["check"]
lab.check("no-copy-per-worker", Records)

# %% [markdown] tags=["hint"]
# `SharedList` takes anything that you can loop over, so the plain list need never exist.

# %% [markdown]
# ## Exercise 2 (medium): bytes and offsets
#
# Now do it without labkit. These records differ in length. `__init__` already pickles them, but it
# keeps a list of `bytes` objects, and each of those has a reference count.
#
# Keep just two objects: one with all the bytes, and one with the offsets. NumPy arrays would do
# under fork, but tensors stay shared under spawn too.
# `torch.frombuffer(bytearray(data), dtype=torch.uint8)` makes a tensor from bytes, and
# `tensor.numpy()` gives something that `pickle.loads` accepts.

# %% tags=["exercise"]
# %%dataset my_outlines
import pickle

import numpy as np
import torch


class Outlines:
    def __init__(self, samples):
        records = ([index + k / 7 for k in range(20 + index % 80)] for index in range(samples))
        pickles = [pickle.dumps(record) for record in records]
        self.pickles = pickles

    def __len__(self):
        return len(self.pickles)

    def __getitem__(self, index):
        return pickle.loads(self.pickles[index])


# %% tags=["wrong"]
# - self.pickles = pickles
# + self.pickles = np.array(pickles, dtype=object)

# %% tags=["solution"]
# %%dataset my_outlines
import pickle

import numpy as np
import torch


class Outlines:
    def __init__(self, samples):
        records = ([index + k / 7 for k in range(20 + index % 80)] for index in range(samples))
        pickles = [pickle.dumps(record) for record in records]
        self.buffer = torch.frombuffer(bytearray(b"".join(pickles)), dtype=torch.uint8)
        self.offsets = torch.from_numpy(np.cumsum([0] + [len(one) for one in pickles]))

    def __len__(self):
        return len(self.offsets) - 1

    def __getitem__(self, index):
        start, end = self.offsets[index : index + 2].tolist()
        return pickle.loads(self.buffer[start:end].numpy())


# %% tags=["check"]
lab.check("bytes-and-offsets", Outlines)

# %% [markdown] tags=["hint"]
# `b"".join(pickles)` puts the pickles end to end. `np.cumsum` of their lengths, with a 0 in front,
# gives the offsets. Record `index` lies between offset `index` and the next one.

# %% [markdown]
# ## Exercise 3 (medium): no copy for each rank
#
# The check saves an array of 76 MiB as `features.npy`, and two ranks load it. Change the dataset so
# that the machine holds it only once, even if the ranks spawn workers. You can delete that file when
# you have passed.

# %% tags=["exercise"]
# %%dataset my_features
import numpy as np


class Features:
    def __init__(self, samples):
        self.samples = samples
        self.features = np.load("features.npy")

    def __len__(self):
        return self.samples

    def __getitem__(self, index):
        return self.features[index]


# %% tags=["wrong"]
# - self.features = np.load("features.npy")
# + self.features = np.load("features.npy", mmap_mode="r")

# %% tags=["solution"]
# %%dataset my_features
import numpy as np


class Features:
    def __init__(self, samples):
        self.samples = samples
        self.features = None

    def __len__(self):
        return self.samples

    def __getitem__(self, index):
        if self.features is None:  # Each process maps the file for itself.
            self.features = np.load("features.npy", mmap_mode="r")
        return self.features[index]


# %% tags=["check"]
lab.check("no-copy-per-rank", Features)

# %% [markdown] tags=["hint"]
# See the table under "One copy for all ranks", and the trap below it.

# %% [markdown]
# ## Without labkit
#
# Print a worker's USS now and then, from inside the dataset. If it climbs while RSS stays level, the
# worker is copying shared pages.
#
# ```python
# def __getitem__(self, index):
#     if index % 10_000 == 0:
#         memory = psutil.Process().memory_full_info()
#         print(os.getpid(), memory.uss // 2**20, "MiB USS,", memory.rss // 2**20, "MiB RSS")
#     ...
# ```

# %% [markdown]
# ## Explore
#
# With more workers, each reads fewer samples. Does each then copy less? Is it the same under fork and
# under spawn? Compare `dicts` with `shared`.

# %% tags=["explorer"]
lab.explorer(
    experiment,
    show=["dataset", "num_workers", "start_method", "epochs", "persistent_workers", "garbage"],
    plots=[labkit.plot.memory_per_worker, labkit.plot.memory_over_time],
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
# - Forked workers copy the Python objects that they read. USS shows it, and RSS does not.
# - A full garbage collection copies still more. Call `gc.freeze()` before the loop.
# - One tensor stays shared under every start method, and so does a file that each process maps for
#   itself. Records of any kind can be stored in either, as bytes and offsets.
# - Ranks share data through a mapped file or a shared tensor.

# %% [markdown]
# ## When this does not hold
#
# A small dataset is not worth the change, since pickled records are read-only and must be unpickled
# at every read. And a forked worker inherits more than memory. It also gets the rank's open files.
# An open file remembers where its next read starts, and forked workers share that position. So one
# worker's read moves it for all, and they get the wrong records. A connection to a database has the
# same fault. Open both in the worker, and not in `__init__`.
# [Lesson 12](12_when_workers_go_wrong.ipynb) shows what inherited locks do.

# %% [markdown]
# ## Further reading
#
# -
#   [Demystify RAM Usage in Multi-Process Data Loaders](https://ppwwyyxx.com/blog/2022/Demystify-RAM-Usage-in-Multiprocess-DataLoader/)
#   is the closest earlier work. It shows the fix with bytes and offsets on a real dataset.
# - [Examining Process Page Tables](https://docs.kernel.org/6.15/admin-guide/mm/pagemap.html)
#   describes `/proc/PID/pagemap`, from which the map of pages is drawn.
#
# Next: [8. Why does GPU memory grow with `num_workers`?](08_workers_on_the_gpu.ipynb)
