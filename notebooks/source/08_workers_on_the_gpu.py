# %% [markdown]
# # 8. Why does GPU memory grow with `num_workers`?
#
# A user finds that each worker adds about 500 MiB of GPU memory under spawn, and nothing under
# fork. With 2 ranks of 2 workers, they see 6 processes on their GPUs. Without DDP it does not
# happen. Should they use spawn at all? This comes from the forum post "Should I use 'spawn' method
# to start multi-processing?".
#
# After this lesson you can:
#
# - say what a CUDA context is, and which calls make one,
# - find the line or the attribute that puts a worker on the GPU,
# - keep a dataset off the GPU.
#
# It takes about 30 minutes, and you need no GPU.

# %%
import labkit

lab = labkit.lesson("workers-on-the-gpu")
experiment = labkit.Experiment(
    launcher="warm", device="auto", ranks=2, num_workers=2, start_method="spawn", samples=5_000
)

# %% [markdown]
# ## A context, and the stand-in
#
# Before a process can use a GPU, **CUDA** makes a **context** for it there, which holds its GPU code
# and its bookkeeping. A context takes hundreds of MiB, even for a tensor of one number, and it stays
# until the process ends.
#
# A healthy script touches the GPU only in its ranks:
#
# ```python
# torch.cuda.set_device(rank)
# model = DistributedDataParallel(model.to("cuda"))
# loader = DataLoader(dataset, num_workers=2, multiprocessing_context="spawn")
# for batch in loader:
#     batch = batch.to("cuda")
# ```
#
# If you have no GPU, this lesson uses labkit's **stand-in**. In its scripts, `gpu.move(tensor)`
# stands for `tensor.to("cuda")`. The same real processes run, and the stand-in notes each call that
# would make a context. So the counts and the lines are measured on your machine, and the sizes come
# from runs that were recorded on a real GPU.

# %% [markdown]
# ## Does spawn alone put a worker on the GPU?

# %%
guess = lab.predict(
    "2 ranks each spawn 2 workers, which only read CPU data. How many processes get a context?",
    {"2: the ranks": 2, "6: the ranks and their workers": float("inf")},
)
guess

# %%
clean = lab.run(experiment, step="clean")
guess.compare(clean.value("cuda_processes"), "processes")
ax = labkit.plot.gpu_processes(clean)

# %% [markdown]
# Only the ranks have a context, so spawn alone gives a worker none. Something in the worker must
# touch CUDA. Beside each block is the line of the script that made the context.

# %% [markdown]
# ## Reproduce it
#
# Change one thing: the dataset now uses a module that has this line at its top level, outside any
# function.
#
# ```python
# SCALE = torch.ones(1).to("cuda")
# ```

# %%
lab.script(experiment.replace(cuda_trigger="import"), since=experiment)

# %%
imported = lab.sweep(
    experiment.replace(cuda_trigger="import"),
    num_workers=[0, 1, 2],
    start_method=["fork", "spawn"],
    step="imported",
)
ax = labkit.plot.gpu_per_workers(imported)

# %%
six = imported.where(num_workers=2, start_method="spawn")
ax = labkit.plot.gpu_processes(six)

# %% [markdown]
# ![Rank 0 has a context on GPU 0, and rank 1 has one on GPU 1. All four workers, those of rank 1 too, have a context on GPU 0.](drawings/contexts.svg)
#
# A spawned worker imports your modules again, so it runs that line again, and gets a context. A
# forked worker imports nothing. All the workers land on GPU 0, because `"cuda"` means GPU 0 in a
# process that has not called `set_device`.
#
# Why did the asker see this only with DDP? As in lesson 5, ranks from `mp.spawn` spawn their
# workers, while a single process without DDP forked its workers.

# %% [markdown]
# ## What does it cost?
#
# Here is the same mistake, recorded on a real GPU with up to 4 workers for each rank. That machine
# had one GPU, so both ranks share it. The recordings come from an earlier version of the job, so
# their file names are not those of the script above.

# %%
real = lab.from_gpu_machine(
    labkit.Experiment(launcher="warm", device="cuda", cuda_trigger="import", samples=20_000),
    num_workers=[0, 2, 4],
    start_method=["fork", "spawn"],
    step="contexts",
)
ax = labkit.plot.gpu_per_workers(real)

# %% [markdown]
# The next picture shows the recorded run with 2 workers for each rank. It has 6 processes, as the
# asker saw. The hatched part of a bar is the memory that torch keeps for tensors, and the rest is the
# context. A rank's context is larger, because it has loaded more GPU code.

# %%
real_six = real.where(num_workers=2, start_method="spawn")
ax = labkit.plot.gpu_processes(real_six)
sizes = real_six.gpus.groupby("role")["gpu_mib"].median()
lab.say(
    f"On the recorded GPU, each rank holds {sizes['rank']:,.0f} MiB. Each worker holds "
    f"{sizes['worker']:,.0f} MiB, for a tensor of one number. The asker reported about 500."
)

# %% [markdown]
# ## Four ways onto the GPU
#
# | Way | The mistake | The fix |
# | --- | --- | --- |
# | import | `SCALE = torch.ones(1).to("cuda")` at the top level of a module | Move the line into the training function. |
# | dataset | `self.mean = mean.to("cuda")` in the dataset | Keep that tensor on the CPU. |
# | collate | `return batch.to("cuda")` in `collate_fn` or `__getitem__` | Move each batch in the training loop. |
# | worker_init | any CUDA call in `worker_init_fn`, which each worker runs first | Remove the call. |
#
# The second is the hardest to see. To unpickle a CUDA tensor, a worker needs a context, even if it
# never uses that tensor. labkit names the line or the attribute in each case:

# %%
small = experiment.replace(ranks=1, num_workers=1)
triggers = ["dataset", "collate", "worker_init"]
spawned = lab.sweep(small, cuda_trigger=triggers, step="spawned")
workers = spawned.processes.query("role == 'worker'").merge(
    spawned.summary[["run_id", "cuda_trigger"]]
)
workers[["cuda_trigger", "cuda_cause", "cuda_where"]]

# %% [markdown]
# ## The same mistakes under fork
#
# CUDA does not survive a fork. Once the rank has used it, a forked worker that touches it fails.

# %%
forked = lab.sweep(small.replace(start_method="fork"), cuda_trigger=triggers, step="forked")
forked.summary[["cuda_trigger", "device_used", "status"]]

# %% [markdown]
# `dataset` passes, because fork pickles nothing, and this worker never uses the tensor. The same
# three runs on a real GPU give the error that you would meet:

# %%
real_forked = lab.from_gpu_machine(
    labkit.Experiment(
        launcher="warm", device="auto", ranks=1, num_workers=1, start_method="fork", samples=5_000
    ),
    cuda_trigger=["dataset", "collate", "worker_init"],
    step="forked",
)
lab.say(real_forked.summary["error"].dropna().iloc[0].splitlines()[-1])
real_forked.summary[["cuda_trigger", "device_used", "status"]]

# %% [markdown]
# The error suggests spawn. Spawn does end the error, but only by giving every worker a context. The
# better fix is to keep the workers off CUDA.

# %% [markdown]
# ## Which calls make a context?
#
# Not every call into `torch.cuda` does. This list is recorded: each call was tried in a spawned
# worker, on an NVIDIA H200 with torch 2.11.
#
# - No context: `is_available`, `get_device_name`, `get_device_capability`, `is_bf16_supported`,
#   `current_device`, `manual_seed_all` and `empty_cache`.
# - A context: making or loading a CUDA tensor, `set_device`, `mem_get_info`, `synchronize`,
#   `Stream()`, `tensor.pin_memory()`, and making an array with CuPy, a NumPy for GPUs.
#
# A tensor in **pinned memory** stays on the CPU, yet pinning it in a worker makes a context. So give
# the loader `pin_memory=True` instead, which pins in the rank.

# %% [markdown]
# ## The stray context on GPU 0
#
# Ranks can waste a context too. A rank that touches CUDA before `set_device` gets one on GPU 0,
# besides the one on its own GPU.

# %%
lab.script(experiment.replace(stray_context=True), since=experiment)

# %%
stray = lab.run(experiment, num_workers=0, stray_context=True, step="stray")
ax = labkit.plot.gpu_processes(stray)

# %% [markdown]
# With two GPUs or the stand-in, rank 1 appears twice. With a single GPU there is no other place for
# it to go. Two common lines have the same effect:
#
# - `torch.load` without `map_location`, on a checkpoint that was saved from GPU 0.
# - `pin_memory=True` in a script that only writes `model.to(rank)`, and never calls `set_device`. The
#   loader then pins through GPU 0, as
#   [PyTorch's tracker](https://github.com/pytorch/pytorch/issues/58626) reports.

# %% [markdown]
# ## Exercise 1 (easy): a quiet import
#
# Keep the spawned worker off the GPU. Each sample must still include `SCALE`. As before,
# `gpu.move(tensor)` stands for `tensor.to("cuda")`.

# %% tags=["exercise"]
# %%dataset my_scaled
import torch
from labkit.job import gpu

SCALE = gpu.move(torch.tensor(500.0))


class Scaled:
    def __init__(self, samples):
        self.values = torch.arange(samples)

    def __len__(self):
        return len(self.values)

    def __getitem__(self, index):
        return self.values[index], SCALE


# %% tags=["wrong"]
# - SCALE = gpu.move(torch.tensor(500.0))
# + SCALE = torch.tensor(500.0)
# - return self.values[index], SCALE
# + return self.values[index], gpu.move(SCALE)

# %% tags=["solution"]
# - SCALE = gpu.move(torch.tensor(500.0))
# + SCALE = torch.tensor(500.0)

# %% tags=["check"]
lab.check("quiet-import", Scaled)

# %% [markdown] tags=["hint"]
# A dataset needs no GPU at all, because the training loop moves each finished batch.

# %% [markdown]
# ## Exercise 2 (medium): the tensor that came along
#
# This dataset never calls CUDA in a worker, yet the worker gets a context. Run the check to see why.
# Then fix the dataset, and keep the same samples.

# %% tags=["exercise"]
# %%dataset my_windows
import torch
from labkit.job import gpu


class Trainer:
    def __init__(self):
        self.window = 8
        self.class_weights = gpu.move(torch.ones(10))  # The loss needs these on the GPU.


class Windows:
    def __init__(self, samples):
        trainer = Trainer()
        self.length = samples
        self.config = trainer

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return torch.arange(index, index + self.config.window)


# %% tags=["wrong"]
# - self.config = trainer
# + self._config = trainer
# - return torch.arange(index, index + self.config.window)
# + return torch.arange(index, index + self._config.window)

# %% tags=["solution"]
# - self.config = trainer
# + self.window = trainer.window
# - return torch.arange(index, index + self.config.window)
# + return torch.arange(index, index + self.window)

# %% tags=["check"]
lab.check("cpu-attribute", Windows)

# %% [markdown] tags=["hint"]
# Pickle follows every attribute, and the attributes of those. Let the dataset keep only the one
# number that it needs.

# %% [markdown]
# ## Without labkit
#
# `nvidia-smi` lists every process that has a context, with its PID and its memory. You should see one
# line for each rank, each on its own GPU. To find out what an extra PID is, run
# `ps -o pid,ppid,cmd -p PID`: if its parent is a rank, it is probably a worker.
#
# To catch the import or the attribute, give the loader this function as its `worker_init_fn`, under
# spawn:
#
# ```python
# def check_worker(worker_id):
#     assert not torch.cuda.is_initialized(), "this worker has already touched CUDA"
# ```

# %% [markdown]
# ## Explore
#
# Does forkserver behave like fork or like spawn here? On a real GPU, you can also set
# `module_loading` to `eager`, which turns lazy loading off.

# %% tags=["explorer"]
lab.explorer(
    experiment.replace(cuda_trigger="import", num_workers=1),
    show=[
        "cuda_trigger",
        "start_method",
        "num_workers",
        "device",
        "module_loading",
        "stray_context",
    ],
    plots=[labkit.plot.gpu_per_workers, labkit.plot.gpu_processes],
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
# - A worker gets a context from an import, from a pickled CUDA tensor, or from its own CUDA call.
# - Keep workers on the CPU. Then no start method costs GPU memory, and you can choose one on other
#   grounds.
# - Call `torch.cuda.set_device` first, and load checkpoints with
#   `torch.load(path, map_location="cpu")`.
# - Pin with the loader's `pin_memory=True`, and never in a worker.

# %% [markdown]
# ## When this does not hold
#
# Some workers do need the GPU, for example to decode video. They cannot be forked from a rank that
# has used CUDA, so start them with spawn or forkserver. Each then costs a context, so use few of
# them. Ranks usually use CUDA too, which is why `torchrun` and `mp.spawn` start each one as a new
# Python.
#
# [Lesson 12](12_when_workers_go_wrong.ipynb) has the whole table for choosing a start method.

# %% [markdown]
# ## Further reading
#
# - [Multiprocessing best practices](https://docs.pytorch.org/docs/stable/notes/multiprocessing.html),
#   on CUDA in subprocesses.
#
# This ends part 2. Next:
# [9. Why is my second GPU not twice as fast?](09_producer_and_throughput.ipynb)
