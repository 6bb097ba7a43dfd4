"""Healthy and faulty jobs on the real frameworks. Each is skipped unless it is installed."""

import importlib.util
import re
import sys
from pathlib import Path

import pytest
from helpers import CASES, LABKIT, ROOT, TWO_RANKS, call, full, isolated, only, problems, write

import labkit

pytestmark = full
FAULTS = {
    "lightning": "repeated-randomness",
    "accelerate": "repeated-randomness",
    "accelerate_stream": "duplicate-samples",
    "transformers": "duplicate-samples",
    "torchdata": "duplicate-samples",
    "timm": "duplicate-samples",
    "monai": "duplicate-samples",
}


def watch(package, *script):
    if importlib.util.find_spec(package) is None:
        pytest.skip(f"needs {package}")
    launcher = [sys.executable] if package == "lightning" else TWO_RANKS
    command = [*LABKIT, "watch", "--out", "run", "--", *launcher, *script]
    # Their stores listen on every interface, so they get a network that has only loopback.
    done = call(isolated("ip link set lo up", command, kind="--net"))
    assert done.returncode == 0, done.stderr
    results = labkit.load("run")
    assert only(results)["ranks"] == 2
    return results


@pytest.mark.parametrize("name", FAULTS)
def test_a_healthy_job_has_no_problem(name):
    results = watch(name.partition("_")[0], CASES / "frameworks.py", name, "--fixed")
    assert "no problem found" in repr(results), repr(results)
    assert only(results)["worker_uss_mib"] > 0


@pytest.mark.parametrize("name", FAULTS)
def test_a_faulty_job_has_its_one_problem_at_a_place_of_the_users(name):
    results = watch(name.partition("_")[0], CASES / "frameworks.py", name)
    (found,) = problems(results).itertuples()
    assert found.code == FAULTS[name]
    assert (
        found.where == "dataset.noise"
        or found.where.count(".py:") == found.where.count("frameworks.py:") > 0
    )


def test_a_stream_that_accelerate_deals_out_is_no_fault():
    assert watch("accelerate", ROOT / "tests/truths/dispatched_stream.py").findings.empty


TUNED = """
import sys, time, torch

class Slow:
    def __len__(self):
        return 10**5
    def __getitem__(self, index):
        time.sleep(0.036)
        return torch.tensor([float(index)])

loader, layer = torch.utils.data.DataLoader(Slow(), 2), torch.nn.Linear(1, 1)

def step(batch):
    print(*batch.int().flatten().tolist(), file=open("seen", "a"))
    time.sleep(0.02)
    return layer(batch).mean() * 0

if sys.argv[1] == "torchdata":
    from torchdata.stateful_dataloader import StatefulDataLoader
    for batch in StatefulDataLoader(Slow(), 2):
        step(batch).backward()
elif sys.argv[1] == "monai":
    from monai.data import ThreadDataLoader
    for batch in ThreadDataLoader(Slow(), batch_size=2):
        step(batch).backward()
elif sys.argv[1] == "accelerate":
    import accelerate
    for batch in accelerate.Accelerator(cpu=True).prepare(loader):
        step(batch).backward()
else:
    import lightning

    class Model(lightning.LightningModule):
        def training_step(self, batch):
            return step(batch)
        def configure_optimizers(self):
            return torch.optim.SGD(layer.parameters())

    lightning.Trainer(accelerator="cpu", barebones=True).fit(Model(), loader)
"""


@pytest.mark.parametrize("package", ["lightning", "accelerate", "torchdata", "monai"])
def test_a_frameworks_loader_is_tuned_at_the_line_that_built_it(package):
    if importlib.util.find_spec(package) is None:
        pytest.skip(f"needs {package}")
    tuning = labkit.tune([sys.executable, write("train.py", TUNED), package], seconds=200)
    assert tuning.unfinished is None
    line = TUNED.splitlines()[int(re.search(r"at train.py:(\d+) these", repr(tuning))[1]) - 1]
    assert "DataLoader(Slow()" in line
    assert tuning.best["num_workers"] >= 3
    seen = list(map(int, Path("seen").read_text().split()))
    assert seen == list(range(len(seen)))
