"""Real pynvml against a C library, and a real watched process that stands for one on a GPU."""

import ctypes
import re
import shutil
import sys
from pathlib import Path

import pandas as pd
import pynvml
import pytest
from helpers import FIXTURES, call, python, write

import labkit
from labkit.measure.host import gpu

MIB = 2**20
# It reports a context as the probe would on a GPU, and puts itself into NVML's state.
JOB = """
    import os, sys, time
    from _labkit_probe import events
    from _labkit_probe.core.log import emit
    emit(events.CudaContext(device=0, uuid=sys.argv[2], tensor_mib=20))
    with open("next", "w") as file:
        file.write(sys.argv[1].replace("PID", str(os.getpid())))
    os.replace("next", "state")
    ticket = os.path.join(os.environ["LABKIT_SCRATCH"], f"hold-{os.getpid()}")
    os.mkdir(ticket)
    emit(events.Hold(loader=0, epoch=0, workers=[]))
    while os.path.exists(ticket):
        time.sleep(0.01)
"""


@pytest.fixture(scope="module")
def libraries(tmp_path_factory):
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler")
    folder = tmp_path_factory.mktemp("nvml")
    for name, flags in {"new": [], "old": ["-DOLD_DRIVER"]}.items():
        (folder / name).mkdir()
        built = call(
            [
                "cc",
                "-shared",
                "-fPIC",
                "-w",
                *flags,
                FIXTURES / "nvml.c",
                "-o",
                folder / name / "libnvidia-ml.so.1",
            ]
        )
        assert built.returncode == 0, built.stderr
    return folder


@pytest.fixture
def watch(libraries, monkeypatch):
    def watch(before, during, uuid="GPU-0", driver="new", more=""):
        monkeypatch.setenv("FAKE_NVML", str(Path("state").absolute()))
        monkeypatch.setattr(
            pynvml, "nvmlLib", ctypes.CDLL(libraries / driver / "libnvidia-ml.so.1")
        )
        monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})
        Path("state").write_text(before)
        return labkit.watch([sys.executable, write("job.py", JOB + more), during, uuid])

    return watch


IDLE = f"0 0 0 1 {100 * MIB} 0"


@pytest.mark.parametrize(
    ("before", "during", "uuid"),
    [
        (IDLE, f"0 0 0 1 {900 * MIB} 2 PID {520 * MIB} 0 1 {280 * MIB} 0", "GPU-0"),
        (IDLE, f"0 0 0 1 {900 * MIB} 1 PID {520 * MIB} 1", "GPU-0"),
        ("0 0 1 1 0 0", f"0 0 1 1 {900 * MIB} 1 PID {520 * MIB} 0", "MIG-0"),
        ("0 0 0 1 -1 0", f"0 0 0 1 -1 1 PID {520 * MIB} 0", "GPU-0"),
    ],
    ids=["beside a stranger", "MPS", "MIG", "unified memory"],
)
def test_memory_is_joined_to_the_process_and_the_context_told_from_tensors(
    watch, before, during, uuid
):
    results = watch(before, during, uuid)
    assert (
        results.value("gpu_mib")
        == results.processes["gpu_mib"][0]
        == results.memory["gpu_mib"].max()
        == 520
    )
    assert results.gpus[["device", "tensor_mib", "context_mib"]].values.tolist() == [[0, 20, 500]]


def test_of_other_users_processes_only_the_total_is_stored(watch):
    others = f"4000001 {200 * MIB} 0 4000002 {80 * MIB} 0"
    results = watch(
        f"0 0 0 1 {300 * MIB} 2 {others}", f"0 0 0 1 {900 * MIB} 3 PID {520 * MIB} 0 {others}"
    )
    (run,) = results.runs
    assert "400000" not in str([run.meta["gpu_before"], *(sample["gpu"] for sample in run.memory)])
    assert run.meta["gpu_before"]["devices"][0]["others_mib"] == 280
    assert results.value("gpu_mib") == 520


@pytest.mark.parametrize("pinned", [False, True])
def test_a_gpu_job_is_told_how_busy_its_gpu_was_and_to_pin(watch, pinned):
    loop = f"""
    import torch
    for batch in torch.utils.data.DataLoader(range(30), pin_memory={pinned}):
        time.sleep(0.05)
    """
    results = watch(IDLE, f"0 0 0 1 {900 * MIB} 1 PID {520 * MIB} 0", more=loop)
    assert results.value("gpu_busy_share") == pytest.approx(0.3)
    assert re.search(r"Time the GPU was busy +30%", repr(results))
    assert list(results.findings["code"]) == ([] if pinned else ["unpinned-batches"])


def test_cuda_device_0_may_be_another_device_of_nvml(watch, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-1")
    results = watch("0 0 0 2 0 0 0 0", f"0 0 0 2 0 0 {600 * MIB} 1 PID {520 * MIB} 0", "GPU-1")
    assert results.gpus[["device", "gpu_mib"]].values.tolist() == [[1, 520]]


@pytest.mark.parametrize(
    ("during", "driver", "reason"),
    [
        (f"0 0 0 1 {700 * MIB} 1 PID -1 0", "new", "no size per process"),
        (f"0 0 0 1 {700 * MIB} 1 PID 0 0", "new", "no size per process"),
        (f"0 0 0 1 {700 * MIB} 1 4000000 {520 * MIB} 0", "new", "does not list the run's PIDs"),
        (f"0 3 0 1 {700 * MIB} 0", "new", "does not list processes"),
        (f"0 4 0 1 {700 * MIB} 0", "new", "may not query"),
        (f"0 0 0 1 {700 * MIB} 1 PID {520 * MIB} 0", "old", "too old"),
    ],
    ids=[
        "unknown size",
        "size 0",
        "another namespace",
        "unsupported",
        "no permission",
        "old driver",
    ],
)
def test_without_a_size_per_process_the_devices_total_is_used_and_said(
    watch, during, driver, reason
):
    results = watch(IDLE, during, driver=driver)
    assert results.value("gpu_mib") == 600
    assert reason in " ".join(results.notes)
    assert results.processes["gpu_mib"].isna().all()


@pytest.mark.parametrize(
    ("state", "reason"),
    [("9 0 0 0", "not loaded"), ("0 0 0 0", "no GPU"), ("0 0 0 1 -1 0", "total is unknown")],
)
def test_what_nvml_cannot_say_is_missing_and_never_0(watch, state, reason):
    results = watch(state, state)
    assert pd.isna(results.summary["gpu_mib"][0])
    assert reason in results.why_missing("gpu_mib")


def test_pynvml_finds_the_library_by_its_name(libraries):
    Path("state").write_text(IDLE)
    environment = {"LD_LIBRARY_PATH": str(libraries / "new"), "FAKE_NVML": "state"}
    assert (
        python(
            "from labkit.measure.host import gpu; print(gpu.read()['devices'][0]['used_mib'])",
            env=environment,
        )
        == "100.0"
    )


@pytest.mark.skipif(bool(shutil.which("nvidia-smi")), reason="this machine has a driver")
def test_no_driver_is_a_reason():
    assert gpu.why_no_cuda() == "no NVIDIA driver is installed"
    with pytest.raises(ValueError, match='no NVIDIA driver.*"stand-in"'):
        labkit.run(device="cuda")
