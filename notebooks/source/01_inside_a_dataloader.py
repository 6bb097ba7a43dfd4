# %% [markdown]
# # 1. Inside a DataLoader
#
# Several workers read at the same time, and some samples take longer than others. So how do the
# batches still arrive in the right order? And what are the workers doing while the model trains?
#
# After this lesson you can:
#
# - follow a batch from the sampler to the training loop,
# - build a loader from processes and queues that behaves like torch's,
# - explain `prefetch_factor`, and why a worker's error appears in your loop.
#
# It takes about 45 minutes.

# %%
import labkit

lab = labkit.lesson("inside-a-dataloader")
job = labkit.Experiment(
    launcher="warm",
    ranks=1,
    num_workers=2,
    dataset="photos",
    samples=40,
    batch_size=4,
    latency_s=0.02,
    sleep_s=0.25,
)

# %% [markdown]
# ## A loader without workers
#
# With `num_workers=0`, a `DataLoader` does little more than this:
#
# ```python
# for indices in batches:                              # such as [7, 2], then [0, 5]
#     samples = [dataset[index] for index in indices]  # read
#     yield collate(samples)                           # join
# ```
#
# The **sampler** decides which indices are read, and in which order. With `shuffle=True` it gives
# them in a random order, and the loader cuts that order into lists of `batch_size`. To **collate**
# is to join a list of samples into one batch, usually by stacking them into a tensor. A loader's
# `collate_fn` replaces that. Lesson 0's script has one, `pad`, which first makes its sentences
# equally long.
#
# A function with `yield` in it is a **generator function**. It hands one value to the `for` loop, and
# then stands still until the loop asks for the next. So this loader reads nothing while the model
# trains. Workers change that.

# %% [markdown]
# ## Watch a loader with workers
#
# Our job has 2 workers and 10 batches of photos. In this job a sleep stands for the training step,
# and another for slow storage. So reading a batch takes about 0.1 s, and a step takes 0.25 s. In
# the script, you can skip the lines with `dist` and `DistributedSampler` until lesson 3.

# %%
lab.script(job)

# %%
guess = lab.predict(
    "Two workers are quicker than the training. How many finished batches will wait at most?",
    {"1": 1, "2: one for each worker": 2, "4": 5, "all the rest of the epoch": float("inf")},
)
guess

# %% [markdown]
# The next cell runs the job, and replays what really happened in it. Press Next to go on by one
# event, or Play. Each small square is one batch, with its number. A **queue** is a line of items
# between processes: one process puts items in, and another takes them out in the same order.

# %%
slow_steps = lab.run(job, step="slow-steps")
lab.replay(slow_steps)

# %%
spans = slow_steps.spans.assign(end_s=lambda table: table["time_s"] + table["seconds"])
finished = spans.query("kind == 'reading'")["end_s"]
taken = spans.query("kind == 'waiting'")["end_s"]
guess.compare(max((finished <= now).sum() - (taken <= now).sum() for now in finished), "batches")

# %% [markdown]
# The workers stop although there is more to read, because the rank has sent them no more indices. To
# read ahead is to **prefetch**, and `prefetch_factor`, which is 2 unless you change it, sets the
# limit:
#
#     batches read ahead = num_workers × prefetch_factor
#
# Now change one thing: make the steps quick. This time the finished batches do not pile up. The rank
# waits instead.

# %%
lab.replay(lab.run(job, sleep_s=0.01, step="quick-steps"))

# %% [markdown]
# ## The mechanism
#
# ![In the rank, the sampler deals lists of indices to one queue for each worker. Each worker reads and collates its batches, and puts them in one result queue, with the tensors in shared memory. The rank pins them if asked to, puts them in order, and gives them to your loop.](drawings/inside-a-loader.svg)
#
# 1. The sampler runs in the rank. It gives each batch a number and a list of indices.
# 2. Each worker has an index queue of its own, and the rank deals the lists to those queues in
#    turn.
# 3. A worker has its own copy of the dataset. It reads the samples, and collates them.
# 4. All workers put their batches in one result queue. A queue must **pickle** whatever goes
#    through it, which means to turn it into bytes. That would be slow for a large tensor, so torch
#    moves it to **shared memory**, which several processes can read, and sends only where to find
#    it.
# 5. With `pin_memory=True`, the rank copies each batch to **pinned memory**, from which a GPU can
#    fetch it faster.
# 6. A quick batch can overtake a slow one, so the rank keeps early batches until it is their turn.
# 7. Each time that your loop gets a batch, the rank sends out one more list of indices.
#
# You will now build this, one part at a time. To keep it short, your batches are plain lists, so you
# can leave out collating, shared memory and pinning.

# %% [markdown]
# ## Exercise 1 (warm-up): lists of indices
#
# Cut the sampler's indices into lists of `batch_size`. The last list may be shorter.


# %% tags=["exercise"]
def make_batches(indices, batch_size):
    return [indices]


# %% tags=["wrong"]
def make_batches(indices, batch_size):
    count = len(indices) // batch_size
    return [indices[n * batch_size : (n + 1) * batch_size] for n in range(count)]


# %% tags=["solution"]
def make_batches(indices, batch_size):
    return [indices[start : start + batch_size] for start in range(0, len(indices), batch_size)]


# %% tags=["check"]
lab.check("make-batches", make_batches)

# %% [markdown] tags=["hint"]
# `range(0, len(indices), batch_size)` gives the position at which each batch starts.

# %% [markdown]
# ## Exercise 2 (easy): a worker
#
# Write the function that each worker runs. `tasks.get()` waits for the next task, and returns it. A
# task is a pair `(number, indices)`, or `None`, which tells the worker to stop. For each task, call
# `results.put((number, batch))`, where `batch` is the list of its samples.


# %% tags=["exercise"]
def work(dataset, tasks, results):
    task = tasks.get()


# %% tags=["wrong"]
def work(dataset, tasks, results):
    number, indices = tasks.get()
    results.put((number, [dataset[index] for index in indices]))


# %% tags=["solution"]
def work(dataset, tasks, results):
    while True:
        task = tasks.get()
        if task is None:
            return
        number, indices = task
        results.put((number, [dataset[index] for index in indices]))


# %% tags=["check"]
lab.check("a-worker", work)

# %% [markdown] tags=["hint"]
# Use `while True:`, and `return` when the task is `None`.

# %% [markdown]
# ## Exercise 3 (medium): put the batches in order
#
# Here is a whole loader. It is saved in a file, because a spawned worker must be able to import
# `work`. In it, `iter(tasks.get, None)` is a short way to write the `while` loop of exercise 2: it
# calls `tasks.get()` until that returns `None`.
#
# Read `load` from top to bottom, and run the check. The loader has a fault: it gives the batches in
# the order in which they arrive. Fix the last loop, so that they come in the order of their numbers,
# as torch's do.

# %% tags=["exercise"]
# %%writefile my_loader.py
import multiprocessing as mp


def work(dataset, tasks, results):
    for number, indices in iter(tasks.get, None):
        results.put((number, [dataset[index] for index in indices]))


def load(dataset, batches, num_workers):
    context = mp.get_context("spawn")
    results = context.Queue()
    queues = [context.Queue() for _ in range(num_workers)]
    for tasks in queues:
        # A daemon process is ended when its parent ends.
        context.Process(target=work, args=(dataset, tasks, results), daemon=True).start()

    for number, indices in enumerate(batches):
        queues[number % num_workers].put((number, indices))

    for turn in range(len(batches)):
        number, batch = results.get()
        yield batch
    for tasks in queues:
        tasks.put(None)


# %% tags=["wrong"]
# - yield batch
# + yield sorted(batch)

# %% tags=["solution"]
# %%writefile my_loader.py
import multiprocessing as mp


def work(dataset, tasks, results):
    for number, indices in iter(tasks.get, None):
        results.put((number, [dataset[index] for index in indices]))


def load(dataset, batches, num_workers):
    context = mp.get_context("spawn")
    results = context.Queue()
    queues = [context.Queue() for _ in range(num_workers)]
    for tasks in queues:
        # A daemon process is ended when its parent ends.
        context.Process(target=work, args=(dataset, tasks, results), daemon=True).start()

    for number, indices in enumerate(batches):
        queues[number % num_workers].put((number, indices))

    arrived = {}
    for turn in range(len(batches)):
        while turn not in arrived:
            number, batch = results.get()
            arrived[number] = batch
        yield arrived.pop(turn)
    for tasks in queues:
        tasks.put(None)


# %% tags=["check"]
lab.check("in-order", "my_loader.py")

# %% [markdown] tags=["hint"]
# Keep a dict of the batches that have arrived, by their numbers. For each `turn`, take results from
# the queue until that number is in the dict.

# %% [markdown]
# This is why one slow sample holds up the whole loader: the batches behind it may be ready, but they
# must wait for their turn.

# %% [markdown]
# ## Exercise 4 (harder): limit the prefetching
#
# Your loader sends out all indices at once. If the training is slow, the workers would read the whole
# dataset into memory.
#
# Below, sending has become a function, `send(number)`. Change when it is called: send
# `num_workers * prefetch_factor` batches at the start, and then one more each time that you give a
# batch to the loop.

# %% tags=["exercise"]
# %%writefile my_prefetcher.py
import multiprocessing as mp


def work(dataset, tasks, results):
    for number, indices in iter(tasks.get, None):
        results.put((number, [dataset[index] for index in indices]))


def load(dataset, batches, num_workers, prefetch_factor):
    context = mp.get_context("spawn")
    results = context.Queue()
    queues = [context.Queue() for _ in range(num_workers)]
    for tasks in queues:
        context.Process(target=work, args=(dataset, tasks, results), daemon=True).start()

    def send(number):
        if number < len(batches):
            queues[number % num_workers].put((number, batches[number]))

    ahead = len(batches)
    for number in range(ahead):
        send(number)

    arrived = {}
    for turn in range(len(batches)):
        while turn not in arrived:
            number, batch = results.get()
            arrived[number] = batch
        # The loop is about to get batch `turn`.
        yield arrived.pop(turn)
    for tasks in queues:
        tasks.put(None)


# %% tags=["wrong"]
# - ahead = len(batches)
# + ahead = 4
# - # The loop is about to get batch `turn`.
# + send(turn + ahead)

# %% tags=["solution"]
# - ahead = len(batches)
# + ahead = num_workers * prefetch_factor
# - # The loop is about to get batch `turn`.
# + send(turn + ahead)

# %% tags=["check"]
lab.check("read-ahead", "my_prefetcher.py")

# %% [markdown] tags=["hint"]
# At the start, the batches 0 to `ahead - 1` are sent. Which batch is next when the loop gets batch 0?
# And when it gets batch `turn`? Send it before the `yield`, since the function stands still there
# during the step.

# %% [markdown]
# ## Exercise 5 (harder): a worker that raises
#
# If `dataset[index]` raises an error, your worker ends, and `load` waits for ever for its batch.
# torch does better: your loop gets all the batches before the damaged one, and then the worker's
# error.
#
# Make your loader do the same. An exception is an object, so it can travel through a queue in place
# of a batch.

# %% tags=["exercise"]
# %%writefile my_safe_loader.py
import multiprocessing as mp


def work(dataset, tasks, results):
    for number, indices in iter(tasks.get, None):
        batch = [dataset[index] for index in indices]
        results.put((number, batch))


def load(dataset, batches, num_workers, prefetch_factor):
    context = mp.get_context("spawn")
    results = context.Queue()
    queues = [context.Queue() for _ in range(num_workers)]
    for tasks in queues:
        context.Process(target=work, args=(dataset, tasks, results), daemon=True).start()

    def send(number):
        if number < len(batches):
            queues[number % num_workers].put((number, batches[number]))

    ahead = num_workers * prefetch_factor
    for number in range(ahead):
        send(number)

    arrived = {}
    try:
        for turn in range(len(batches)):
            while turn not in arrived:
                number, batch = results.get()
                arrived[number] = batch
            send(turn + ahead)
            yield arrived.pop(turn)
    finally:  # The workers are also stopped after an error.
        for tasks in queues:
            tasks.put(None)


# %% tags=["wrong"]
# - batch = [dataset[index] for index in indices]
# + batch = [dataset[index] for index in indices if index != 13]

# %% tags=["solution"]
# %%writefile my_safe_loader.py
import multiprocessing as mp


def work(dataset, tasks, results):
    for number, indices in iter(tasks.get, None):
        try:
            batch = [dataset[index] for index in indices]
        except Exception as error:
            batch = error
        results.put((number, batch))


def load(dataset, batches, num_workers, prefetch_factor):
    context = mp.get_context("spawn")
    results = context.Queue()
    queues = [context.Queue() for _ in range(num_workers)]
    for tasks in queues:
        context.Process(target=work, args=(dataset, tasks, results), daemon=True).start()

    def send(number):
        if number < len(batches):
            queues[number % num_workers].put((number, batches[number]))

    ahead = num_workers * prefetch_factor
    for number in range(ahead):
        send(number)

    arrived = {}
    try:
        for turn in range(len(batches)):
            while turn not in arrived:
                number, batch = results.get()
                arrived[number] = batch
            send(turn + ahead)
            if isinstance(arrived[turn], Exception):
                raise arrived[turn]
            yield arrived.pop(turn)
    finally:  # The workers are also stopped after an error.
        for tasks in queues:
            tasks.put(None)


# %% tags=["check"]
lab.check("pass-errors-on", "my_safe_loader.py")

# %% [markdown] tags=["hint"]
# In `work`, catch the error and send it as the batch. In `load`, look at each batch just before the
# `yield`, and raise it if it is an `Exception`.

# %% [markdown]
# ## Without labkit
#
# You have written the heart of torch's loader. To read the real one, run this in a cell:
#
# ```python
# import inspect
# from torch.utils.data import dataloader
#
# print(inspect.getsource(dataloader._MultiProcessingDataLoaderIter._next_data))
# ```
#
# Its `_rcvd_idx` is your `turn`, its `_task_info` holds your `arrived`, and `_try_put_index` is your
# `send`. When a real traceback says "Caught ValueError in DataLoader worker process 0", your own line
# is in the part below that, under "Original Traceback".

# %% [markdown]
# ## Explore
#
# In the picture, the top row is the rank, and each row below it is a worker. Set `sleep_s` to 0.02,
# and find the fewest workers with which the rank hardly waits. Does a larger `prefetch_factor` help
# as much?

# %% tags=["explorer"]
lab.explorer(
    job.replace(samples=96, sleep_s=0.1),
    show=["num_workers", "prefetch_factor", "sleep_s", "latency_s"],
    plots=[labkit.plot.steps],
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
# - The sampler runs in the rank. Each worker reads and collates whole batches, from its own copy of
#   the dataset.
# - The rank puts the batches back in order, so one slow batch holds up the ones behind it.
# - At most `num_workers × prefetch_factor` batches are read ahead.
# - A worker's error travels through the queue, and is raised when it is that batch's turn.

# %% [markdown]
# ## When this does not hold
#
# With `in_order=False`, torch gives batches as they arrive. A dataset without indices has no sampler,
# as lesson 4 shows. A worker that is killed cannot send an error, so torch also checks regularly that
# its workers are alive, which your loader does not.

# %% [markdown]
# ## Further reading
#
# - The long comment at the top of `_MultiProcessingDataLoaderIter`, in your own copy of
#   `torch/utils/data/dataloader.py`, explains how torch stops its workers safely.
# - [Multiprocessing best practices](https://docs.pytorch.org/docs/stable/notes/multiprocessing.html)
#   describes how tensors travel through queues.
#
# Next: [2. How many workers?](02_how_many_workers.ipynb)
