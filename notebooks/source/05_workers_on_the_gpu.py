# %% [markdown]
# # 5. Why does GPU memory grow with `num_workers`?
#
# > "Under spawn, each worker adds about 500 MiB of GPU memory. Under fork it adds none. With 2 ranks
# > and 2 workers each, I see 6 processes on my GPUs. Without DDP it does not happen. Should I use
# > spawn at all?"
#
# Those figures were reported on a public forum. In this lesson you will find what puts a worker on
# the GPU, down to the line, and keep it off. It takes about 25 minutes.

# %%
import labkit

lab = labkit.lesson("workers-on-the-gpu")
experiment = labkit.Experiment(
    launcher="warm", device="auto", ranks=2, num_workers=2, start_method="spawn", samples=5_000
)

# %% [markdown]
# ## A context, and the stand-in
#
# Before a process can use a GPU, CUDA makes a **context** for it there: its GPU code and
# bookkeeping. A context takes hundreds of MiB, even for a tensor of one number. It stays until the
# process ends. `nvidia-smi`, NVIDIA's status command, lists every process that has one.
#
# `device="auto"` uses your GPU if you have one. If not, it uses labkit's **stand-in**. The same real
# processes run now, on your machine, but labkit only notes each call that would make a context. So the
# counts and source lines are measured, and GPU memory is missing. Every picture says when it shows
# the stand-in.
#
# For the sizes, `lab.from_gpu_machine` shows runs that were recorded on a real GPU. It runs nothing
# here, and its results carry a label with the machine.
#
# ## Is spawn enough?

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
# Only the ranks have a context. **Spawn alone gives a worker none.** Something in the worker must touch CUDA.
#
# Beside each block is the line that made the context. `labkit/job/` holds the training script that
# labkit runs. For a script of your own, you would see your own files.
#
# ## Reproduce it
#
# `cuda_trigger="import"` adds one line at the top level of a module, outside any function:
#
# ```python
# SCALE = torch.ones(1).to("cuda")
# ```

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
# A spawned worker imports your modules again, so it runs that line again. A forked worker imports
# nothing. All the workers land on GPU 0, because none of them has chosen a GPU. The ranks here
# choose theirs before they import that module.
#
# Why did the asker see it only with DDP? As in lesson 1, ranks from `mp.spawn` spawn their workers,
# while a lone process on Linux forked them.

# %% [markdown]
# ## What does it cost?
#
# Here is the same mistake on a real GPU, with up to 4 workers per rank. That machine had one GPU, so
# both ranks share it.

# %%
real = lab.from_gpu_machine(
    labkit.Experiment(launcher="warm", device="cuda", cuda_trigger="import", samples=20_000),
    num_workers=[0, 2, 4],
    start_method=["fork", "spawn"],
    step="contexts",
)
ax = labkit.plot.gpu_per_workers(real)

# %% [markdown]
# The next picture shows the recorded run with 2 workers per rank: 6 processes, as the asker saw. The
# hatched part of a bar is the memory that torch keeps for tensors. The rest is the context. It grows as
# a process loads more GPU code, so a rank's is larger.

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
# | `cuda_trigger` | The mistake | The fix |
# | --- | --- | --- |
# | `"import"` | A module's top level touches CUDA. | Move the line into the training function. |
# | `"dataset"` | The dataset or collate object holds a CUDA tensor. | Keep that tensor on the CPU. |
# | `"collate"` | The worker moves samples or batches to the GPU. | Move each batch in the training loop. |
# | `"worker_init"` | `worker_init_fn`, which each worker runs first, calls CUDA. | Remove the call. |
#
# The **collate** function is the code that joins samples into one batch. It runs in the worker.
#
# Unpickling a CUDA tensor makes a context, even if the worker never uses it. `nvidia-smi` shows only
# that a process is there. labkit shows the line or the attribute that put it there:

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

# %%
for error in forked.summary["error"].dropna()[:1]:
    lab.say(error.splitlines()[-1])

# %% [markdown]
# `dataset` passes, because fork pickles nothing and this worker never uses the tensor. The same three
# runs on a real GPU give the error that you would meet:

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
# The error suggests spawn. Spawn does stop it, but only by giving every worker a context. The better
# fix is to keep workers off CUDA.
#
# ## Which calls make a context?
#
# Not every call into `torch.cuda` does. This is recorded, not measured now: each call was tried in a
# spawned worker, on an NVIDIA H200 with torch 2.11.
#
# - **No context:** `is_available`, `get_device_name`, `get_device_capability`, `is_bf16_supported`,
#   `current_device`, `manual_seed_all` and `empty_cache`.
# - **A context:** making or loading a CUDA tensor, `set_device`, `mem_get_info`, `synchronize`,
#   `Stream()`, pinning a tensor, and making an array with CuPy (a NumPy for GPUs).
#
# To **pin** a tensor is to lock it in RAM, so that it can be copied to the GPU faster. The tensor stays
# on the CPU, yet `tensor.pin_memory()` in a worker makes a context. Give the loader `pin_memory=True`
# instead: it pins in the rank. That has a trap of its own, which comes next.
#
# ## The stray context on GPU 0
#
# Ranks can make this mistake too. `"cuda"` means GPU 0 until you call `torch.cuda.set_device`. A rank
# that touches CUDA before that call keeps a **stray** context on GPU 0. So does one that calls
# `torch.load` without `map_location` on a checkpoint saved from GPU 0.
#
# `pin_memory=True` can leave one too. The loader pins on the rank's current GPU. A script that only writes
# `model.to(rank)`, and never calls `set_device`, leaves that at GPU 0 in every rank. This is reported in
# [PyTorch's tracker](https://github.com/pytorch/pytorch/issues/58626).
#
# In the run below, each rank touches CUDA before it calls `set_device`.

# %%
stray = lab.run(experiment, num_workers=0, stray_context=True, step="stray")
ax = labkit.plot.gpu_processes(stray)

# %% [markdown]
# With two GPUs or the stand-in, rank 1 appears twice. With a single GPU there is nowhere to stray.
#
# ## Exercise 1: a quiet import
#
# In these exercises, `gpu.move(tensor)` stands for `tensor.to("cuda")`, and works on the stand-in
# too. Keep the spawned worker off the GPU. Each sample must still include `SCALE`.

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
# A dataset needs no GPU at all. The training loop moves each finished batch.

# %% [markdown]
# ## Exercise 2: the tensor that came along
#
# This dataset never calls CUDA in a worker, yet the worker gets a context. Run the check to see why.
# Then fix it, and keep the same samples.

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
# Pickle follows every attribute. Let the dataset keep only the one number that it needs.

# %% [markdown]
# ## Explore
#
# Does forkserver behave like fork or like spawn? On a real GPU, set `module_loading` to `eager` to
# turn lazy loading off.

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
# ## Key points
#
# - A worker gets a context from an import, from a pickled CUDA tensor, or from its own CUDA call.
# - Call `torch.cuda.set_device` first, and load checkpoints with `torch.load(path, map_location="cpu")`.
# - Pin with the loader's `pin_memory=True`, never in a worker. Without `set_device`, that pins on
#   GPU 0 and leaves a stray context there.
#
# ## When this does not hold
#
# Some workers need the GPU, for example to decode video. They must be spawned, and each costs a
# context. Use few of them.
#
# ## Should I use spawn?
#
# **Not to get workers onto the GPU. Keep them on the CPU. Then neither fork nor spawn costs any GPU
# memory, and you can choose on other grounds.**
#
# - On macOS and Windows, use spawn.
# - On Linux, use forkserver with torch preloaded if your ranks talk through NCCL, PyTorch's library
#   for GPUs, or over an InfiniBand network, or if other threads hold locks. Otherwise fork is quickest.
#   [Lesson 10](10_when_workers_go_wrong.ipynb) has the whole table, with its reasons.
# - Ranks are another matter. They do use CUDA, so start them with `torchrun` or `mp.spawn`.
#
# Next: [6. Why is my second GPU not twice as fast?](06_producer_and_throughput.ipynb)
