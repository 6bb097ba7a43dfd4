"""Who is said to have a context: on runs saved from a real GPU, on a simulated one, and on none."""

import importlib.util
import json
import os
import shutil
import sys
from pathlib import Path

import pytest
from helpers import CASES, FIXTURES, call, only, problems, write

import labkit
from labkit.measure.host import gpu

WAYS = json.loads((FIXTURES / "gpu/ways.json").read_text())
SCRIPT = CASES / "onto_gpu.py"
HAS_CUPY = importlib.util.find_spec("cupy") is not None


@pytest.fixture(scope="module")
def saved():
    runs = {run.runs[0].meta["run_id"]: run for run in labkit.load(FIXTURES / "gpu/ways.zip")}
    return {(way["way"], way["start_method"]): runs[way["run_id"]] for way in WAYS}


def in_worker(results):
    return results.findings.query("code == 'cuda-in-worker'")


@pytest.mark.quick
@pytest.mark.parametrize(
    "way", [w for w in WAYS if w["status"] == "ok"], ids=lambda w: f"{w['way']}-{w['start_method']}"
)
def test_on_a_real_gpu_it_is_a_problem_exactly_where_workers_held_memory(saved, way):
    run, held = saved[way["way"], way["start_method"]], way["workers_mib"]
    found = in_worker(run)
    assert list(found["severity"]) == (["problem"] if any(held) else [])
    assert all(f"Each holds {held[0]:.0f} MiB" in message for message in found["message"])
    assert found["where"].notna().all()
    assert run.value("gpu_mib") == way["rank_mib"] + sum(filter(None, held))
    assert run.summary["machine"][0].endswith(", NVIDIA H200")


@pytest.mark.quick
@pytest.mark.parametrize("way", ["item_cuda", "item_load", "item_pin"])
def test_a_forked_worker_that_a_real_gpu_refused_is_not_said_to_have_a_context(saved, way):
    (message,) = in_worker(saved[way, "fork"])["message"]
    assert message.endswith("The attempt failed.")


def outcomes(method, *ways, prefix=()):
    """For each way, what came of it and the source line that is blamed."""
    results = labkit.watch([sys.executable, *prefix, SCRIPT, method, *ways])
    only(results)
    lines = SCRIPT.read_text().splitlines()
    workers = results.processes.query("role == 'worker'").sort_values("loader")
    rows = workers[["cuda_outcome", "cuda_where"]].values.tolist()
    names = [way for way in ways if way != "rank-starts-cuda"]
    return results, {
        way: (outcome, where and lines[int(where.rpartition(":")[2]) - 1].strip())
        for way, (outcome, where) in zip(names, rows, strict=True)
        if outcome not in (None, "no context")
    }


@pytest.fixture
def simulated(monkeypatch):
    """Arguments for Python that run a script on the simulated GPUs."""
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler")
    os.mkdir("site-packages")  # There its lines are a library's, not the user's.
    shutil.copy(FIXTURES / "simulated_cuda.py", "site-packages")
    library = Path("libcuda.so.1").absolute()
    flags = ["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1"]
    assert call(["cc", *flags, FIXTURES / "cuda.c", "-o", library]).returncode == 0
    monkeypatch.setenv("FAKE_CUDA", str(library))
    source = "import runpy, sys, simulated_cuda; runpy.run_path(sys.argv.pop(1), None, '__main__')"
    return [write("site-packages/start.py", source)]


def test_the_driver_decides_and_the_traced_call_gives_only_the_place(simulated):
    harmless = ("nothing", "name", "capability", "current-device")
    real = ("name-then-tensor", "seed-then-tensor", "late", "pin", "untraced")
    results, found = outcomes("fork", *harmless, *real, prefix=simulated)
    allocation = ("context", "return simulated().allocate()")
    assert found == {
        **dict.fromkeys(real[:3], allocation),
        "pin": ("context", "torch.ones(1).pin_memory()"),
        "untraced": ("context", None),
    }
    assert "at a line that was not traced. Each gets a context." in repr(results)
    assert only(results)["worker_uss_mib"] > 0  # Although these devices have no `uuid`.


def test_after_a_fork_every_refused_call_is_traced_to_the_workers_line(simulated):
    ways = ("rank-starts-cuda", "nothing", "other-error", "caught-name", "name", "pin", "untraced")
    results, found = outcomes("fork", *ways, prefix=simulated)
    assert found == {
        "name": ("error", "torch.cuda.get_device_name(0)"),
        "pin": ("error", "torch.ones(1).pin_memory()"),
        "untraced": ("error", "simulated().make_context()"),
    }
    assert len(problems(results)) == 3
    assert "context" not in " ".join(problems(results)["message"])


@pytest.mark.full
@pytest.mark.skipif(not gpu.why_no_cuda(), reason="this machine has a GPU")
def test_without_a_gpu_only_a_call_that_stops_the_worker_is_a_problem():
    failing = ("name", "stream", "pin", "empty-pinned", *(["cupy"] if HAS_CUPY else []))
    results, found = outcomes("fork", "bf16", "caught-name", "caught-stream", *failing)
    assert found.pop("caught-stream") == ("caught error", "torch.cuda.Stream()")
    assert {way: outcome for way, (outcome, _) in found.items()} == dict.fromkeys(failing, "error")
    assert found["empty-pinned"][1] == "torch.empty(1, pin_memory=True)"
    assert list(in_worker(results)["severity"]) == ["problem"] * len(failing) + ["note"]


@pytest.mark.full
@pytest.mark.skipif(not gpu.why_no_cuda(), reason="this machine has a GPU")
def test_a_query_that_stops_a_spawned_worker_as_it_imports_is_a_problem():
    source = """\
        import torch
        if __name__ != "__main__":
            torch.cuda.get_device_name(0)
        else:
            list(torch.utils.data.DataLoader([1], num_workers=1, multiprocessing_context="spawn"))
        """
    (message,) = in_worker(labkit.watch([sys.executable, write("job.py", source)]))["message"]
    assert message == "1 worker imported a module again at job.py:3. The attempt failed."


@pytest.mark.gpu
def test_the_hooks_on_a_real_gpu():
    real = ("name-then-tensor", "late", "pin", "stream", *(["cupy"] if HAS_CUPY else []))
    _, found = outcomes("spawn", "nothing", "name", "bf16", "empty-pinned", *real)
    assert found.pop("empty-pinned") == ("context", None)
    assert list(found) == list(real)
    assert all(outcome == "context" and line for outcome, line in found.values())
    _, found = outcomes("fork", "rank-starts-cuda", "nothing", "pin", "empty-pinned")
    assert [outcome for outcome, _ in found.values()] == ["error", "error"]


def test_a_rank_that_only_moves_tensors_has_a_stray_context_from_pinning(simulated):
    source = """
        import torch, simulated_cuda
        simulated_cuda.allocate(device=1, mib=40)
        torch.ones(1).pin_memory()
        list(torch.utils.data.DataLoader(range(4)))
        """
    results = labkit.watch([sys.executable, *simulated, write("job.py", source)])
    assert results.gpus[["device", "stray"]].values.tolist() == [[0, True], [1, False]]
    assert list(problems(results)["code"]) == ["stray-gpu-context"]
