# %% [markdown]
# # 12. Why did it hang, grow or die?
#
# One job hangs at its first batch and prints nothing, although the same script works with
# `num_workers=0`. Another is fine for hours, and then a worker is killed. What is going on in those
# workers?
#
# After this lesson you can:
#
# - explain and fix a deadlock in a forked worker,
# - recognise a growing cache, stale workers, a missing main guard and a bus error,
# - choose a start method.
#
# It takes about 40 minutes.

# %%
from pathlib import Path

import matplotlib.pyplot as plt

import labkit

lab = labkit.lesson("when-workers-go-wrong")

# %% [markdown]
# ## A hang: the copied lock
#
# A **thread** is one line of work inside a process. A **lock** lets one thread at a time use
# something: any other thread waits at `with LOCK:` until the first has left that block.
#
# The next file stands for a library that you use. It keeps a catalogue fresh in a background
# thread, and its lock stops anyone from reading the catalogue while it is being updated. The script
# after it reads the catalogue with forked workers.

# %%
# %%writefile lesson_catalogue.py
import threading
import time

LOCK = threading.Lock()


def refresh(begun):
    while True:
        with LOCK:
            begun.set()
            time.sleep(1)  # Downloading the catalogue.
        time.sleep(0.1)


class Catalogue:
    def __init__(self):
        begun = threading.Event()  # To wait until the new thread has the lock.
        threading.Thread(target=refresh, args=[begun], daemon=True).start()
        begun.wait()

    def __len__(self):
        return 400

    def __getitem__(self, index):
        with LOCK:
            return index


# %%
# %%writefile lesson_stuck.py
from lesson_catalogue import Catalogue
from torch.utils.data import DataLoader

if __name__ == "__main__":
    loader = DataLoader(Catalogue(), 20, num_workers=2, multiprocessing_context="fork")
    for batch in loader:
        pass

# %%
guess = lab.predict(
    "Workers are forked while a thread holds a lock that they need. It releases the lock a second "
    "later. How many of the 20 batches will arrive?",
    {"none": 0, "some": 19, "all 20, a second late": 20},
)
guess

# %% [markdown]
# The next cell takes about half a minute, because labkit speaks up only when no batch has come for 20
# seconds. `stop_if_silent=True` then does what your Ctrl-C would.

# %%
stuck = lab.watch(
    "lesson_stuck.py", "lesson_catalogue.py", step="stuck", needs="fork", stop_if_silent=True
)
guess.compare(stuck.epochs["batches"].sum(), "batches")
stuck

# %% [markdown]
# A **stack** lists the function calls that a thread is in. The report shows one for each process,
# with your own lines first. Read it as a chain: the rank waits for a batch, and the workers wait for
# a lock.
#
# ![In the rank, the library's thread holds the lock, and will release it. The forked worker has a copy of the lock, still held, and a copy of the main thread, but none of the library's thread. So its main thread waits for ever.](drawings/copied-lock.svg)
#
# **fork** copies all memory, and so every lock as it is at that moment. But it copies only the thread
# that calls it. So each worker has a lock that is held, and no thread that would release it. The
# rank's thread releases only the rank's own copy. A wait that can never end is a **deadlock**.
#
# In a real job, the thread belongs to a logger, a download or a pool of threads. It holds its lock
# only now and then, so the job hangs only now and then.

# %% [markdown]
# ## Exercise 1 (easy): end the deadlock
#
# You cannot change the library. Change the script, so that 2 workers read the whole catalogue. While
# the script still hangs, the check takes half a minute.

# %% tags=["exercise"]
# %%writefile lesson_unstuck.py
from lesson_catalogue import Catalogue
from torch.utils.data import DataLoader

if __name__ == "__main__":
    loader = DataLoader(Catalogue(), 20, num_workers=2, multiprocessing_context="fork")
    for batch in loader:
        pass

# %% tags=["wrong"]
# - num_workers=2, multiprocessing_context="fork")
# + num_workers=0)

# %% tags=["solution"]
# - multiprocessing_context="fork")
# + multiprocessing_context="spawn")

# %% tags=["check"]
lab.check("end-the-deadlock", "lesson_unstuck.py")

# %% [markdown] tags=["hint"]
# A worker that imports the library for itself gets a new lock, which nobody holds. Which start method
# does that?

# %% [markdown]
# ## Growth: a cache in every worker
#
# A **cache** keeps a result, so that it need not be computed again, and `functools.lru_cache` gives a
# function one. The 800 decoded images of this dataset take 200 MiB together. Two persistent workers
# read them for four shuffled epochs.

# %%
# %%writefile lesson_cache.py
import functools
import time

import numpy as np
from torch.utils.data import DataLoader

LIMIT = None  # The most images that the cache keeps.


@functools.lru_cache(maxsize=LIMIT)
def decode(index):
    return np.full((256, 256), index, np.float32)


class Images:
    def __len__(self):
        return 800

    def __getitem__(self, index):
        return decode(index)[:32, :32].copy()


if __name__ == "__main__":
    options = {"num_workers": 2, "persistent_workers": True, "multiprocessing_context": "fork"}
    loader = DataLoader(Images(), 8, shuffle=True, **options)
    for epoch in range(4):
        for batch in loader:
            time.sleep(0.025)  # The training step.

# %%
guess = lab.predict(
    "The dataset caches 200 MiB of images. How much will two persistent workers hold in the end?",
    {
        "about 200 MiB": 300,
        "about twice that": 600,
        "200 MiB for each worker and epoch": 1e6,
    },
)
guess

# %%
cached = lab.watch("lesson_cache.py", step="cached", needs="Linux")
guess.compare(2 * cached.value("worker_uss_mib"), "MiB")
cached

# %% [markdown]
# Each worker fills a cache of its own. Shuffling hands it different images in every epoch, so each
# cache grows towards the whole dataset. With a real dataset that goes on for hours, until the
# system kills a worker. (The report calls the function "memoised", which means that it has a cache.
# Its estimate of when memory runs out assumes a dataset that does not end.)
#
# Now change one thing: let each cache keep only its latest 100 images.

# %%
script = Path("lesson_cache.py").read_text()
Path("lesson_limited.py").write_text(script.replace("LIMIT = None", "LIMIT = 100"))
limited = lab.watch("lesson_limited.py", step="limited", needs="Linux")
for run, label in ((cached, "no limit"), (limited, "100 images")):
    worker = run.memory.query("worker == 0")
    plt.plot(worker["time_s"] - worker["time_s"].min(), worker["uss_mib"], "o-", label=label)
plt.gca().set(xlabel="Seconds of training", ylabel="Its own memory, USS (MiB)", ylim=0)
plt.title("One worker", loc="left", weight="bold")
plt.legend()
lab.say(f"Findings with the limit: {', '.join(limited.findings['code']) or 'none'}.")

# %% [markdown]
# Without a limit, the line flattens only because the worker has nearly the whole dataset. With a
# limit, it rises a little and then stays level, which is no fault. But a cache this small seldom has
# the image that is asked for. To decode each image only once, do it before the workers start, and
# store the results as in [lesson 7](07_one_copy.ipynb).
#
# A rank can grow too. The usual cause is `losses.append(loss)`. A loss keeps a graph, a record of
# the operations that made it. `backward()` frees the activations, the large outputs of the layers
# that the graph had saved. But the graph's small nodes remain, and those add up over many steps. If
# `backward()` is never called, as in a validation loop without `torch.no_grad()`, the loss holds
# the activations as well. Keep `loss.item()` instead.

# %% [markdown]
# ## No error at all: stale workers
#
# This script makes its texts longer in each epoch. Its workers are persistent, as lesson 5 advised.

# %%
# %%writefile lesson_stale.py
from torch.utils.data import DataLoader


class Texts:
    def __init__(self):
        self.longest = 10

    def set_longest(self, letters):
        self.longest = letters

    def __len__(self):
        return 100

    def __getitem__(self, index):
        return f"Text {index} goes on and on and on and on."[: self.longest]


if __name__ == "__main__":
    texts = Texts()
    loader = DataLoader(texts, 10, num_workers=2, persistent_workers=True)
    for letters in (10, 20, 30):
        texts.set_longest(letters)
        batches = list(loader)
        print(f"Asked for {letters} letters, and got {len(batches[0][0])}.")

# %%
lab.watch("lesson_stale.py", step="stale")

# %% [markdown]
# A worker gets its copy of the dataset when it starts. Ordinary workers start again in each epoch,
# and so get every change. Persistent workers keep their first copy, which becomes stale, or out of
# date. A new transform, a new subset and a dataset's own `set_epoch` are all lost like this. A
# sampler's `set_epoch` is safe, because the sampler runs in the rank.

# %% [markdown]
# ## Exercise 2 (medium): a change that workers see
#
# Keep the workers persistent, and let them see each new length. Change only the class `Texts`. You
# need something that lies in **shared memory**, such as `torch.tensor(10).share_memory_()`. Such a
# tensor can be used wherever a whole number can. To change it in place is to change the number
# inside it, and to keep the same tensor.

# %% tags=["exercise"]
# %%writefile lesson_fresh.py
import torch
from torch.utils.data import DataLoader


class Texts:
    def __init__(self):
        self.longest = 10

    def set_longest(self, letters):
        self.longest = letters

    def __len__(self):
        return 100

    def __getitem__(self, index):
        return f"Text {index} goes on and on and on and on."[: self.longest]


if __name__ == "__main__":
    texts = Texts()
    loader = DataLoader(texts, 10, num_workers=2, persistent_workers=True)
    for letters in (10, 20, 30):
        texts.set_longest(letters)
        batches = list(loader)
        print(f"Asked for {letters} letters, and got {len(batches[0][0])}.")

# %% tags=["wrong"]
# - self.longest = 10
# + self.longest = torch.tensor(10).share_memory_()

# %% tags=["solution"]
# - self.longest = 10
# + self.longest = torch.tensor(10).share_memory_()
# - self.longest = letters
# + self.longest.fill_(letters)

# %% tags=["check"]
lab.check("fresh-workers", "lesson_fresh.py")

# %% [markdown] tags=["hint"]
# After `share_memory_()`, a tensor is the same memory in the rank and in its workers. Change what
# is in it with `fill_(number)`. Writing `self.longest = ...` would only give the rank a new object.

# %% [markdown]
# ## A worker that runs your script again
#
# A spawned worker always imports your script first, whether or not it needs anything from it.
# Importing a file runs all of it, except the code under the **main guard**,
# `if __name__ == "__main__":`. This script has none. Under fork it would work, which is why such
# scripts break when they reach macOS, Windows or Python 3.14. It prints two long errors, and the
# report comes below them.

# %%
# %%writefile lesson_unguarded.py
from torch.utils.data import DataLoader

loader = DataLoader(range(100), 10, num_workers=1, multiprocessing_context="spawn")
for batch in loader:
    pass

# %%
lab.watch("lesson_unguarded.py", step="unguarded")

# %% [markdown]
# The worker reached the loop, and tried to start a worker of its own, which Python refuses. The rank
# learns only that its worker "exited unexpectedly", so always look for the worker's own error further
# up.

# %% [markdown]
# ## What is a "bus error"?
#
# If a process touches a part of a **mapped file** that is not there, no Python error can be raised.
# The system ends the process with a **signal**, a short message, here the one named SIGBUS. This
# script saves a shorter file over the one that its worker has mapped. Again the report comes below a
# long error.

# %%
# %%writefile lesson_bus.py
import numpy as np
from torch.utils.data import DataLoader


class Rows:
    def __init__(self):
        np.save("lesson_rows.npy", np.ones((400, 1024)))
        self.table = np.load("lesson_rows.npy", mmap_mode="r")

    def __len__(self):
        return 400

    def __getitem__(self, index):
        return self.table[index].copy()


if __name__ == "__main__":
    for batch in DataLoader(Rows(), 10, num_workers=1, multiprocessing_context="fork"):
        np.save("lesson_rows.npy", np.ones(1))

# %%
lab.watch("lesson_bus.py", step="bus", needs="fork")

# %% [markdown]
# In that error, torch guesses that the workers are out of shared memory. Here that is wrong, but it
# is a fair guess. Batches travel through mapped files in the folder `/dev/shm`, and in older versions
# of torch, a full folder ended a worker with this same signal. torch 2.13 raises an ordinary error
# instead:
#
# ```
# RuntimeError: unable to allocate shared memory(shm) for file </torch_...>: No space left on device (28)
# ```
#
# Docker, which runs programs in isolated containers, gives `/dev/shm` only 64 MB. So start the
# container with `--shm-size=2g`, or lower `num_workers` or `prefetch_factor`.
#
# | A worker dies of | It means | Look at |
# | --- | --- | --- |
# | SIGBUS, "Bus error" | A part of a mapped file is missing. | Files that changed; the size of `/dev/shm` |
# | SIGSEGV, "Segmentation fault" | Compiled code used a bad address. | The samples that it was reading |
# | SIGKILL, "Killed" | Something ended it, often for lack of memory. | The job's memory, and its limit |

# %% [markdown]
# ## Which start method?
#
# The documentation of `DistributedDataParallel` warns against forked workers with two backends:
#
# > "Gloo (that uses Infiniband) and NCCL2 are not fork safe, and you will likely experience deadlocks
# > if you don't change this setting."
#
# The setting is the workers' start method. The warning applies to a job whose ranks talk through
# **NCCL**, or through **gloo** over InfiniBand, a fast network in clusters. It does not apply
# without DDP, or to this course's CPU ranks, so we have not tested it ourselves. Up to Python 3.13,
# `torchrun` leaves fork as the default, so such a job forks unless you say otherwise.
#
# Take the first row that fits, and give it to the loader as `multiprocessing_context="..."`.
#
# | Your case | Choose | Because |
# | --- | --- | --- |
# | macOS or Windows | spawn | It is their default, and Windows has no other. |
# | A library starts a thread, or touches CUDA, as it is imported | spawn | A forkserver would import that library too, and its workers would inherit the held locks or CUDA's state. |
# | Workers must use CUDA | forkserver or spawn, with few workers | CUDA does not survive a fork from the rank. |
# | DDP with NCCL or over InfiniBand, or the rank runs a background thread, such as a logger's | forkserver with torch preloaded, or spawn | A fork from the rank can deadlock. |
# | Anything else on Linux | fork | It starts quickest. |
#
# To preload, call `torch.multiprocessing.set_forkserver_preload(["__main__", "torch"])` first. With
# spawn or forkserver, keep the pickle small, and set `persistent_workers=True` to start the workers
# only once.

# %% [markdown]
# ## Without labkit
#
# - First try `num_workers=0`. If the fault goes away, it is in the workers.
# - `py-spy dump --pid PID` prints the stack of a process that hangs. Ask the rank, and then each
#   worker.
# - `DataLoader(..., timeout=120)` turns an endless wait for a batch into an error.
# - `df -h /dev/shm` shows how full shared memory is, and `dmesg` says whether the system killed a
#   process for lack of memory.

# %% [markdown]
# ## Explore
#
# What does it cost to avoid fork? Press Run, and then turn `preload_torch` and `persistent_workers`
# on, one at a time. Compare the waits of the first and of the later epochs. From Python 3.13.8,
# `preload_torch` changes little, because the server imports the script by itself.

# %% tags=["explorer"]
lab.explorer(
    labkit.Experiment(launcher="warm", ranks=1, samples=5_000, epochs=2, start_method="forkserver"),
    show=["start_method", "preload_torch", "persistent_workers", "num_workers"],
    plots=[
        lambda runs, ax: labkit.plot.compare(runs, "first_batch_s", ax),
        lambda runs, ax: labkit.plot.compare(runs, "later_first_batch_s", ax),
    ],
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
# - If a job hangs, get the stacks, and follow who waits for whom.
# - A forked worker gets held locks, but not the threads that would release them.
# - Each worker has its own cache, and a persistent one keeps its own old dataset.
# - Put a main guard in every script.

# %% [markdown]
# ## When this does not hold
#
# Ranks also hang without any worker, when one of them skips a collective, as in
# [lesson 4](04_splitting_data.ipynb). And a silence is not always a hang: saving a large checkpoint
# is silent too.

# %% [markdown]
# ## Further reading
#
# - [Multiprocessing best practices](https://docs.pytorch.org/docs/stable/notes/multiprocessing.html),
#   on avoiding and fighting deadlocks.
#
# Next: [13. A mystery job, and your own script](13_your_own_script.ipynb)
