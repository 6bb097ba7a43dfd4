import os
import signal
import sys
from pathlib import Path

import pytest
from helpers import wait_for
from hypothesis import settings

import labkit
from labkit import host
from labkit.host import gpu, linux

settings.register_profile("seeded", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("seeded")
# A shell starts background jobs with SIGINT ignored, and the tests' children would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="also run the tests marked full")


def pytest_configure(config):
    config.option.fold_skipped = False  # The summary names each skipped test.


def pytest_ignore_collect(collection_path, config):
    """`-m gpu` imports only the files with such tests, since others need Jupyter."""
    if config.getoption("-m") == "gpu" and collection_path.match("test_*.py"):
        return ".mark.gpu" not in collection_path.read_text(encoding="utf-8") or None


def why_linux(item):
    if mark := item.get_closest_marker("linux"):
        return mark.args[0]
    if not (item.get_closest_marker("quick") or item.get_closest_marker("portable")):
        return "it runs real jobs, and is not marked portable"


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--full"):
        config.hook.pytest_deselected(
            items=[item for item in items if item.get_closest_marker("full")]
        )
        items[:] = [item for item in items if not item.get_closest_marker("full")]
    reason = gpu.why_no_cuda()
    for item in items:
        if reason and item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.skip(reason=f"needs a GPU: {reason}"))
        if sys.platform != "linux" and (why := why_linux(item)):
            item.add_marker(pytest.mark.skip(reason=f"needs Linux: {why}"))


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("LABKIT_RECORDED", "LABKIT_SCALE", "LABKIT_MEMORY_MIB"):
        monkeypatch.delenv(name, raising=False)
    for name, value in host.system.job_variables.items():
        monkeypatch.setenv(name, value)


@pytest.fixture(scope="session")
def small():
    return labkit.Experiment(launcher="warm", samples=2000, batch_size=100, timeout_s=120)


@pytest.fixture
def cgroup():
    """A real memory cgroup of 900 MiB, made inside the one that the tests run in."""
    line = next((x for x in Path("/proc/self/cgroup").read_text().split() if ":memory:" in x), "")
    folder = linux.CGROUPS / f"memory{line.rpartition(':')[2]}" / f"labkit-{os.getpid()}"
    if not line or not os.access(folder.parent, os.W_OK):
        pytest.skip("this user may not make a version 1 memory cgroup")
    folder.mkdir()
    (folder / "memory.limit_in_bytes").write_text("900M")
    yield folder
    wait_for(lambda: not (folder / "cgroup.procs").read_text(), 10)
    folder.rmdir()
