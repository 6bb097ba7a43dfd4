"""Healthy and faulty jobs on the real frameworks. Each is skipped unless it is installed."""

import importlib.util
import sys

import pytest
from helpers import CASES, LABKIT, ROOT, call, full, isolated, only, problems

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
    launcher = (
        [] if package == "lightning" else ["-m", "torch.distributed.run", "--nproc-per-node=2"]
    )
    command = [*LABKIT, "watch", "--out", "run", "--", sys.executable, *launcher, *script]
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
