# %% [markdown]
# # 3. One copy of the data
#
# > "My workers only read the dataset, yet memory climbs until the job is killed. And every rank
# > loads the same large array. How should processes share it?"
#
# In this lesson you will watch forked workers copy a list by reading it, find layouts that stay
# shared, and share one copy among ranks. It takes about 30 minutes.

# %%
import labkit

lab = labkit.lesson("one-copy")
experiment = labkit.Experiment(
    launcher="warm", ranks=1, num_workers=2, start_method="fork", dataset="dicts", samples=60_000
)

# %% [markdown]
# ## Reproduce it
#
# The dataset `"dicts"` is a list with one dict per image: a file name, a box and an outline. Two
# forked workers read it for three epochs. They never change it.
#
# On macOS and Windows the forked runs are recorded ones, under a label. The others run on your machine.

# %%
guess = lab.predict(
    "A forked worker starts with almost no memory of its own. How much has it after reading?",
    {"under 30 MiB": 30, "30 to 80 MiB": 80, "over 80 MiB": float("inf")},
)
guess

# %%
growing = lab.run(experiment, epochs=3, persistent_workers=True, step="growing")
ax = labkit.plot.memory_over_time(growing)

# %%
guess.compare(growing.value("worker_uss_mib"), "MiB of USS per worker")

# %% [markdown]
# ## Reading is writing
#
# The two workers' lines lie on top of each other, and both climb.
#
# Every Python object holds a **reference count**: the number of places that use it. To read an
# object, Python raises that count and lowers it again. That is a write, so the system copies the
# object's whole page for the worker. We call this **copy on read**.
#
# The growth stops when each worker has copied every page that it reads. With a list of 10 GiB and 8
# workers, the machine may run out first.

# %% [markdown]
# The rank's line tells the same story. Its USS drops at the fork, when its pages become shared. Once
# both workers have copied a page, only the rank uses the original, so its USS climbs back.
#
# `top` shows none of this. A copied page was in the worker's RSS before, as a shared page. Here
# is the same run by RSS:

# %%
ax = labkit.plot.memory_over_time(growing, metric="rss")

# %% [markdown]
# ## Change the layout
#
# A **layout** is how a dataset stores its samples. The cure is a layout with few Python objects.
# The numbers inside an array have no reference counts.
#
# | Layout | Python objects | What it holds |
# | --- | --- | --- |
# | `dicts` | dozens per sample | annotations |
# | `shared` | a few in all | the same annotations, in a `SharedList` (see below) |
# | `arrays` | one per sample | sentences |
# | `flat` | two in all | the same sentences, in one NumPy array |
# | `tensor` | two in all | the same sentences, in one tensor |
#
# A sentence is far smaller than an annotation, so we take 60,000 annotations and 250,000 sentences.
# `garbage="freeze"` keeps a second cause of copies out of the picture. The next section explains it.
#
# We measure **private anonymous** memory: the part of USS that belongs to no file. USS also rises
# when a process reads a mapped file, but the system can take those pages back at any time.

# %%
annotations, sentences = ["dicts", "shared"], ["arrays", "flat", "tensor"]
forking = experiment.replace(garbage="freeze")
forked = lab.sweep(forking, dataset=annotations, step="forked")
forked += lab.sweep(forking.replace(samples=250_000), dataset=sentences, step="forked-sentences")
ax = labkit.plot.compare(forked, "worker_private_anon_mib", by="dataset")

# %% [markdown]
# With `arrays`, a worker copies each small array's object, though not its numbers. The other short bars
# are what a worker costs with no copy at all. These runs last one epoch, so `dicts` has copied less
# than before.
#
# The next picture shows spawn. There, every worker also imports torch for itself, and gets whatever was
# pickled. Its shortest bars are Python and torch alone. Anything beyond them is copied data. Copies are
# larger under spawn, so 100,000 sentences are enough.
#
# On macOS and Windows, `nearest_figure` gives USS. That also counts the file or tensor that the worker has
# read, so `shared` and `tensor` look larger there than they are.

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
# | One tensor, or a `SharedList` | shared | shared |

# %% [markdown]
# ## The garbage collector reads everything
#
# Python's **garbage collector** looks for objects that nothing can reach. A full collection writes
# to every list, dict and instance that it visits, torch's own included. A long-lived worker runs
# one sooner or later. `"collect"` runs one at once. `"freeze"` does too, but the rank has called
# `gc.freeze()` before the fork, which hides its objects from the collector.

# %%
collected = lab.sweep(
    experiment.replace(dataset="flat"), garbage=["default", "collect", "freeze"], step="garbage"
)
ax = labkit.plot.compare(collected, "worker_private_anon_mib")

# %% [markdown]
# With `"default"`, this short run ends before any full collection. `"collect"` shows what a long run comes
# to, so compare `"freeze"` with that bar.
#
# `gc.freeze()` stops the collector's writes only. It does not stop copy on read. So use both: a layout
# with few objects, and `gc.freeze()` just before your loop over the loader.
#
# ## `SharedList`: any records, one copy
#
# Not all data fits in one array. A `SharedList` pickles each record into one file, and every process
# maps that file. Reading a record makes a fresh object from its bytes, so no shared page is written.

# %%
import pickle

records = labkit.SharedList({"id": i, "tags": ["cat", "sofa"]} for i in range(100_000))
records[41], f"the whole list pickles to {len(pickle.dumps(records))} bytes"

# %% [markdown]
# ## One copy for all ranks
#
# Each rank runs your script, so each builds its own dataset. Eight ranks hold eight copies.
# **To share data among ranks, give them all one mapped file, or one shared tensor.**
#
# | Data | How | Launcher |
# | --- | --- | --- |
# | An array | `np.load(path, mmap_mode="r")`, on first use in each process | any |
# | Records | `SharedList.cached(path, build)`: one rank calls `build()`, the others wait | any |
# | A tensor | make it in the launcher, and pass it in `mp.spawn(..., args=(tensor,))` | `mp.spawn` |
#
# A tensor or a plain `SharedList(...)` that each rank makes for itself is still one copy per rank.
# `cached` keeps its file for the next run, and builds it again when the builder's code or files change.

# %% [markdown]
# The layout `"shared"` is built by this line, which every rank runs:
#
# ```python
# records = SharedList.cached("annotations", lambda: annotations(samples))
# ```
#
# Compare it with the list, on two ranks and without workers. These runs start cold, so that their
# memory is that of a real job.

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
# One trap: under spawn, an array loaded with `mmap_mode` is pickled as a full copy. Keep only its
# path in the dataset, and call `np.load` in each worker, on the first `__getitem__`.

# %% [markdown]
# ## When fork is the wrong answer
#
# A **thread** is one line of work inside a process. A **lock** lets one thread at a time use
# something. Fork copies only the thread that calls it. If another thread holds a lock just then, the
# worker gets a lock that nobody will ever release.
#
# Libraries with background threads do this by accident. This dataset does it on purpose.

# %%
# %%dataset busy_cache
import threading
import time

LOCK = threading.Lock()


def refresh():
    with LOCK:
        time.sleep(1)


class BusyCache:
    def __init__(self, samples):
        self.samples = samples
        threading.Thread(target=refresh).start()

    def __len__(self):
        return self.samples

    def __getitem__(self, index):
        with LOCK:
            return index


# %%
busy = experiment.replace(dataset=BusyCache, samples=100, num_workers=1)
both = lab.run(busy, timeout_s=3, step="lock-forked") + lab.run(
    busy, start_method="spawn", step="lock-spawned"
)
both.summary[["start_method", "status", "first_batch_s"]]

# %% [markdown]
# The forked worker waits for ever, until labkit stops the run. A spawned worker makes its own lock.
#
# A forked worker also inherits open files. All workers then move one read position, and read each
# other's records. Open files in the worker, not in `__init__`.

# %% [markdown]
# ## Exercise 1: no copy per worker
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
# `SharedList` takes a generator, so the plain list need never exist.

# %% [markdown]
# ## Exercise 2: no copy per rank
#
# The check saves an array of 76 MiB to `features.npy`, and two ranks load it. Change the dataset so
# that the machine holds it once, even if the ranks spawn workers.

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
# See the table under "One copy for all ranks", and the trap at that section's end. You can delete
# `features.npy` when you have passed.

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
# ## Key points
#
# - Forked workers copy the Python objects that they read. USS shows it, and RSS does not.
# - One tensor or a `SharedList` stays shared under every start method.
# - Ranks share data through a mapped file or a shared tensor.
# - Avoid fork if other threads are running when the workers start.
#
# ## When this does not hold
#
# A small dataset is not worth the change. A `SharedList` is read-only, and unpickles on every read.
#
# Next: [4. Does DDP split my data?](04_splitting_data.ipynb)
