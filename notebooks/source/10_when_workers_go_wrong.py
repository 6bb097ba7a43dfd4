# %% [markdown]
# # 10. Why did it hang, grow or die?
#
# > "My job stops at the first batch and prints nothing. With `num_workers=0` it runs. Another one
# > is fine for hours, and then a worker is killed."
#
# In this lesson you will cause five such faults, read the report on each, and fix two. At the end you
# will choose a start method. It takes about 30 minutes, and builds on
# [lesson 1](01_start_methods.ipynb) and [lesson 8](08_your_own_script.ipynb).

# %%
from pathlib import Path

import matplotlib.pyplot as plt

import labkit

lab = labkit.lesson("when-workers-go-wrong")

# %% [markdown]
# ## A hang: the lock that nobody holds
#
# A **thread** is one line of work inside a process. A **lock** lets one thread at a time use
# something: the others wait at `with LOCK:` until it is released.
#
# This file stands for a library. It keeps a catalogue fresh in a background thread, and a lock stops
# anyone from reading it half-way. `%%writefile` saves a cell as a file.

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
    "The thread releases the lock after one second. How many of the 20 batches will arrive?",
    {"none": 0, "some": 19, "all 20, a second late": 20},
)
guess

# %% [markdown]
# The next cell takes about half a minute. labkit speaks up when no batch has come for 20 seconds.
# It never stops a script of yours for that. Here `stop_if_silent=True` does what your Ctrl-C would.

# %%
stuck = lab.watch(
    "lesson_stuck.py", "lesson_catalogue.py", step="stuck", needs="fork", stop_if_silent=True
)
guess.compare(stuck.epochs["batches"].sum(), "batches")
stuck

# %% [markdown]
# A **stack** lists the function calls that a thread is in. The report shows one for each process, with
# your own lines first. Read it as a chain: the rank waits for a batch, and the workers wait for a lock.
#
# **Fork copies every lock as it is, but only the thread that forks.** So each worker has a lock that
# is held, and no thread that would release it. The rank's thread releases only the rank's lock. A
# wait that can never end is called a **deadlock**.
#
# In a real job, the thread is a library's: a logger, a download or a pool of threads. It holds its lock
# only now and then, so the job hangs only now and then.
#
# ### Exercise 1: end the deadlock
#
# You cannot change the library. Change the script, so that 2 workers read the whole catalogue. While it
# still hangs, the check takes half a minute.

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
# A worker that imports the library for itself gets a new lock, which nobody holds. Which start methods
# import it again?

# %% [markdown]
# ## Growth: a cache in every worker
#
# A **cache** keeps a result, so that it need not be computed again. `functools.lru_cache` gives a
# function one, which is then called **memoised**. The 800 decoded images of this dataset take 200 MiB
# together. Two persistent workers read them for four shuffled epochs. We measure each worker's **USS**:
# the memory that it shares with no other process.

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
    "How much memory will the two workers hold between them at the end?",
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
# **Each worker fills a cache of its own.** Shuffling hands it other images in every epoch, so each
# grows towards the whole dataset. With a real dataset that goes on for hours, until the system kills a
# worker. The report's estimate of when memory runs out assumes that the rate holds. This small dataset
# ends long before.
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
# Without a limit, the line slows only because the worker has nearly the whole dataset. With one, it
# rises a little and stays level. That is **warm-up**, and is no fault. A cache this small seldom has
# the image that is asked for, though. To decode each image only once, do it before the workers start,
# and keep the results in a `SharedList`, as in [lesson 3](03_one_copy.ipynb).
#
# A rank can grow too. The usual cause is `losses.append(loss)`: the tensor keeps all that was computed
# for it. Keep `loss.item()` instead.
#
# ## No error at all: stale workers
#
# This script makes its texts longer in each epoch. Its workers are persistent, as lesson 1 advised.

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
# A worker gets its copy of the dataset when it starts. Ordinary workers start again in each epoch, and
# so get every change. **Persistent workers keep their first copy.** It is **stale**: out of date. A new
# transform, a new subset and a dataset's own `set_epoch` are all lost like this. A sampler's
# `set_epoch` is safe, because the sampler stays in the rank.
#
# ### Exercise 2: a change that workers see
#
# Keep the workers persistent, and let them see each new length. Change only the class `Texts`. The
# report's fix says how.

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
# After `share_memory_()`, a tensor is the same memory in the rank and its workers. Change what is in
# it, with `fill_`. An assignment with `=` would only give the rank a new object.

# %% [markdown]
# ## A worker that runs your script again
#
# A spawned worker imports your script, to find the dataset's class. Importing a file runs all of it,
# except what stands under `if __name__ == "__main__":`. That line is the **main guard**. This script
# has none. Under fork it would work, which is why such scripts break when they reach a Mac or Windows.
# It prints two long errors, and the report comes below them.

# %%
# %%writefile lesson_unguarded.py
from torch.utils.data import DataLoader

loader = DataLoader(range(100), 10, num_workers=1, multiprocessing_context="spawn")
for batch in loader:
    pass

# %%
lab.watch("lesson_unguarded.py", step="unguarded")

# %% [markdown]
# The worker reached the loop, and tried to start a worker of its own. Python refuses that. The rank
# only learns that its worker "exited unexpectedly", so look for the worker's own error further up.
#
# ## What is a "bus error"?
#
# A **mapped** file is one that a process uses as if it were memory. If the process touches a part that
# is not there, no Python error can be raised. The system ends it with a **signal**, a short message to
# a process. This one is called SIGBUS, or "bus error". Here a script saves a shorter file over the one
# that its worker has mapped. Again the report comes below a long error.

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
# In that error, torch guesses that the workers are "out of shared memory". Here that is wrong, but it is
# the usual cause. Batches travel through mapped files in `/dev/shm`, the folder that holds shared memory.
# When that is full, a part of the file cannot be made. Docker allows only 64 MB there, so start it with
# `--shm-size=2g`. The report tells the two apart by the line at which the worker died.
#
# | A worker dies of | It means | Look at |
# | --- | --- | --- |
# | SIGBUS, "Bus error" | A part of a mapped file is missing. | The size of `/dev/shm`; files that changed |
# | SIGSEGV, "Segmentation fault" | Compiled code used a bad address. | The samples that it was reading |
# | SIGKILL, "Killed" | Something ended it, often for lack of memory. | Its last readings, and the limit |
#
# ## Explore
#
# What does it cost to avoid fork? **Run** as it is, then turn `preload_torch` and `persistent_workers`
# on, one at a time. Compare the waits of the first and of the later epochs.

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
# ## Key points
#
# - If a job hangs, get the stacks, and follow who waits for whom.
# - A forked worker gets held locks, but not the threads that would release them.
# - Each worker has its own cache, and a persistent one keeps its own old dataset.
# - Put a main guard in every script.
#
# ## When this does not hold
#
# Ranks also hang without any worker, when one skips a step that the others take together.
# [Lesson 4](04_splitting_data.ipynb) has such a case, and the report then gives each rank's line. A
# long checkpoint is silent too, and labkit cannot know that it will end. It says where the job is, and
# lets it run.
#
# ## Which start method?
#
# Ranks talk through a library: **NCCL** on NVIDIA GPUs, and **gloo** on the CPU. **InfiniBand** is a fast
# network in clusters. The documentation of `DistributedDataParallel` warns:
#
# > "Gloo (that uses Infiniband) and NCCL2 are not fork safe, and you will likely experience deadlocks
# > if you don't change this setting."
#
# The setting is the workers' start method, and it asks for forkserver or spawn. That applies to a loader
# with workers, in a job with `backend="nccl"` or with gloo over InfiniBand. It does not apply without
# DDP, or to the CPU ranks of this course. Up to Python 3.13, `torchrun` leaves fork as the default, so such a
# job forks unless you say otherwise. This course has not tested the warning.
#
# Take the first row that fits, and give it to the loader as `multiprocessing_context="..."`.
#
# | Your case | Choose | Because |
# | --- | --- | --- |
# | macOS or Windows | spawn | It is their default, and Windows has no other. |
# | Workers must use CUDA | spawn, with few workers | CUDA does not survive a fork. |
# | DDP with NCCL, or over InfiniBand | forkserver, with torch preloaded | DDP's own warning about fork |
# | Other threads hold locks, or workers hang | forkserver, with torch preloaded | A fork can deadlock. |
# | Anything else on Linux | fork | It starts quickest. |
#
# To preload, call `torch.multiprocessing.set_forkserver_preload(["__main__", "torch"])` first. With
# spawn or forkserver, keep the pickle small, and set `persistent_workers=True` to start them only once.
# What you change between epochs must then lie in a shared tensor.
#
# The whole course on one page: [symptom, cause and fix](summary.md).
