import collections
import hashlib
import os
import signal
import sys
from pathlib import Path

import pytest
import write_recording
from helpers import FIXTURES, wait_for
from hypothesis import settings

import labkit
from labkit.measure import host
from labkit.measure.host import gpu, linux

settings.register_profile("seeded", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("seeded")
# A shell starts background jobs with SIGINT ignored, and the tests' children would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="also run the tests marked full")
    parser.addoption("--record", action="store_true", help="save the runs of tests marked saved")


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


def is_usual(item, seen):
    """Whether a test runs without --full. `seen` has the functions of those that do."""
    if item.get_closest_marker("full"):
        return False
    is_repeat = item.get_closest_marker("first_case_only") and item.function in seen
    seen.add(item.function)
    return not is_repeat or item.get_closest_marker("gpu") is not None


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--full"):
        seen = set()
        usual = {item: is_usual(item, seen) for item in items}
        config.hook.pytest_deselected(items=[item for item in items if not usual[item]])
        items[:] = filter(usual.get, items)
    if "PYTEST_XDIST_WORKER" in os.environ:
        # First, since one worker gets them all, and would otherwise end long after the others.
        items.sort(key=lambda item: item.get_closest_marker("long") is None)
        # Last, so that they wait for the others only once.
        items.sort(key=lambda item: item.get_closest_marker("alone") is not None)
    reason = gpu.why_no_cuda()
    for item in items:
        if reason and item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.skip(reason=f"needs a GPU: {reason}"))
        if sys.platform != "linux" and (why := why_linux(item)):
            item.add_marker(pytest.mark.skip(reason=f"needs Linux: {why}"))


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in (
        "LABKIT_RECORDED",
        "LABKIT_SCALE",
        "LABKIT_MEMORY_MIB",
        "LABKIT_ROOM",
        "LABKIT_NAME",
    ):
        monkeypatch.delenv(name, raising=False)
    for name, value in host.system.job_variables.items():
        monkeypatch.setenv(name, value)


@pytest.fixture(autouse=True)
def take_turns(request, tmp_path_factory):
    """Tests run side by side, but one that is marked `alone` waits until it has the machine."""
    if "PYTEST_XDIST_WORKER" not in os.environ or sys.platform == "win32":
        yield
        return
    import fcntl

    is_alone = request.node.get_closest_marker("alone") is not None
    folder = tmp_path_factory.getbasetemp().parent
    with open(folder / "door", "a+") as door, open(folder / "machine", "a+") as machine:
        fcntl.lockf(door, fcntl.LOCK_EX)  # No other test starts while this one waits.
        fcntl.lockf(machine, fcntl.LOCK_EX if is_alone else fcntl.LOCK_SH)
        fcntl.lockf(door, fcntl.LOCK_UN)
        yield


@pytest.fixture(autouse=True)
def saved_runs(request, monkeypatch):
    """A test that judges only thresholds and wording need not wait for its scripts."""
    if not request.node.get_closest_marker("saved") or request.config.getoption("--full"):
        return
    really_watch, calls = labkit.watch, collections.Counter()

    def watch(command, out=None, **options):
        # A run is known by its script's text and its arguments, so an edit asks for a new one.
        words = [Path(w).read_text() if str(w).endswith(".py") else str(w) for w in command]
        words = [word for word in words if "\n" in word or os.sep not in word]
        words = [word for word in words if word != str(os.getpid())]
        name = hashlib.sha256(repr([words, options]).encode()).hexdigest()[:8]
        calls[name] += 1
        file = FIXTURES / f"watched/{name}-{calls[name]}.zip"
        if request.config.getoption("--record"):
            write_recording.record(really_watch(command, **options), file)
        assert file.exists(), "Run this test once with --record."
        results = labkit.load(file)
        del results.runs[0].meta["recorded"]
        if out is not None:
            results.save(out)
        return results

    monkeypatch.setattr(labkit, "watch", watch)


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
