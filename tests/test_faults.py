"""A real kernel runs an experiment, something is killed, and nothing may be left."""

import contextlib
import itertools
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest
from helpers import LABKIT, busy_machine, dataset, full, only, python, running, wait_for, write
from jupyter_client.manager import start_new_kernel

import labkit
from labkit.errors import RunWarning
from labkit.measure import host
from labkit.measure.launch import warm

LAUNCHERS, METHODS = ("warm", "python", "spawn", "torchrun"), ("fork", "spawn", "forkserver")
FAULTS = ("interrupt", "kill kernel", "kill rank", "kill worker", "hang rank", "kill warm server")
# A few faults at both moments. --full has every combination.
USUAL = {
    ("interrupt", "warm", "spawn", "start-up"),
    ("kill kernel", "warm", "forkserver", "mid-epoch"),
    ("kill rank", "warm", "spawn", "mid-epoch"),
    ("kill worker", "warm", "fork", "start-up"),
}
MATRIX = [
    pytest.param(*case, marks=[] if case in USUAL else [full])
    for case in itertools.product(FAULTS, LAUNCHERS, METHODS, ("start-up", "mid-epoch"))
    if case[0] != "kill warm server" or case[1] == "warm"
]
CELL = """
import json, labkit, warnings
warnings.simplefilter("ignore")
try:
    results = labkit.run(labkit.Experiment(**{settings!r}), out="runs")
except KeyboardInterrupt:
    results = labkit.last_results()
row = results.summary.iloc[0]
with open("outcome.tmp", "w") as file:
    json.dump([row["status"], row["error"], len(results.memory)], file)
__import__("os").rename("outcome.tmp", "outcome")
"""


@pytest.fixture
def temporary():
    folder = Path(tempfile.mkdtemp())  # pytest's folders are too long for a socket's path.
    yield folder
    shutil.rmtree(folder)


@pytest.fixture
def kernel(temporary):
    manager, client = start_new_kernel(
        env={**os.environ, "TMPDIR": str(temporary)}, cwd=os.getcwd()
    )
    yield manager, client
    client.stop_channels()
    manager.shutdown_kernel(now=True)


def events():
    lines = [
        line
        for file in Path("runs").glob("*/events.jsonl")
        for line in file.read_text().split("\n")[:-1]
    ]
    return [json.loads(line) for line in lines]


def victims(moment):
    """A rank and one of its workers, once the run has reached the moment."""
    marker = next(Path().glob(f"{moment}-*"), None)
    ranks = [event["pid"] for event in events() if event["event"] == "loader"] if marker else []
    if ranks:
        worker = psutil.Process(int(marker.name.rpartition("-")[2]))
        return next(parent for parent in worker.parents() if parent.pid in ranks), worker


def left_in_shared_memory(before, ours):
    """The new files in /dev/shm, but for those that another test's processes made or have mapped.

    Under the imitation of macOS, a batch that waits in a queue is a file that nobody has mapped.
    """
    pids = {process.pid for process in ours} | {event["pid"] for event in events()}
    new = set()
    for entry in os.scandir("/dev/shm"):
        maker = re.match(r"torch_(\d+)_", entry.name)
        if entry.name not in before and (maker is None or int(maker[1]) in pids):
            new.add(entry.inode())
    for process in psutil.process_iter() if new else []:
        if process not in ours:
            with contextlib.suppress(OSError):
                lines = Path(f"/proc/{process.pid}/maps").read_text().splitlines()
                new -= {int(line.split()[4]) for line in lines if " /dev/shm/" in line}
    return new


@pytest.mark.parametrize(("fault", "launcher", "method", "moment"), MATRIX)
def test_nothing_is_left_and_the_next_run_works(kernel, temporary, fault, launcher, method, moment):
    manager, client = kernel
    # A spawned worker stops in its imports, with the rank blocked on the pipe. A forked one, at birth.
    pause = "(open(f'start-up-{os.getpid()}', 'w').close(), time.sleep(600))"
    top = f"os.register_at_fork(after_in_child=lambda: {pause})"
    if method != "fork":
        top = f"getattr(__import__('multiprocessing').current_process(), '_inheriting', 0) and {pause}"
    own = dataset(
        "index % 2 or open(f'mid-epoch-{os.getpid()}', 'w').close(); time.sleep(0.01); return index",
        init="self.big, self.shared = bytes(2**20), torch.zeros(9).share_memory_()",
        top=top if moment == "start-up" else "",
    )
    settings = {
        "launcher": launcher,
        "start_method": method,
        "dataset": own,
        "num_workers": 1,
        "batch_size": 4,
    }
    settings["samples"] = 2000 if fault == "kill warm server" else 100_000
    if fault == "hang rank" or (fault, moment) == ("kill warm server", "start-up"):
        settings["timeout_s"] = (5 if launcher == "warm" else 25) + (0 if method == "fork" else 10)
    segments = set(os.listdir("/dev/shm"))
    with subprocess.Popen(["sleep", "600"]) as bystander:
        client.execute(CELL.format(settings=settings))
        try:
            rank, worker = wait_for(lambda: victims(moment))
            caller = psutil.Process(manager.provisioner.pid)
            family = caller.children(recursive=True)
            server = [
                p for p in caller.children() if "labkit.measure.launch.warm_server" in p.cmdline()
            ]
            {
                "interrupt": manager.interrupt_kernel,
                "kill kernel": caller.kill,
                "kill rank": rank.kill,
                "kill worker": worker.kill,
                "hang rank": rank.suspend,
                "kill warm server": lambda: server[0].kill(),
            }[fault]()
            spared = server if fault != "kill kernel" else []
            patience = 10
            if "timeout_s" in settings:
                began = labkit.load("runs").runs[0].meta["began"]
                patience += began + settings["timeout_s"] - time.time()
            elif fault == "kill warm server":  # The run does not need it, and goes on to its end.
                wait_for(Path("outcome").exists)
            wait_for(
                lambda: (
                    running(family) in ([], spared)
                    and not list(temporary.iterdir())
                    and not left_in_shared_memory(segments, [caller, *family])
                ),
                patience,
            )
            assert bystander.poll() is None
        finally:
            bystander.kill()

    if fault == "kill kernel":
        saved = labkit.load("runs")
        assert (saved.summary["status"][0], saved.memory.empty) == ("cancelled", False)
        return
    wait_for(Path("outcome").exists)
    status, error, measurements = json.loads(Path("outcome").read_text())
    expected = {
        "interrupt": ("cancelled", "interrupted"),
        "kill rank": ("failed", "kill"),
        "kill worker": ("failed", "kill"),
        "hang rank": ("timeout", "stopped after"),
        "kill warm server": ("ok", "") if moment == "mid-epoch" else ("timeout", "stopped after"),
    }[fault]
    assert (status, expected[1] in (error or "").lower()) == (expected[0], True), error
    assert measurements > 0
    Path("outcome").unlink()
    small = {"launcher": launcher, "ranks": 1, "num_workers": 0, "samples": 100}
    client.execute(CELL.format(settings=small))
    wait_for(Path("outcome").exists)
    assert json.loads(Path("outcome").read_text())[0] == "ok"


MAKES_SEGMENTS = """
    import ctypes, os, time

    FLAG = ctypes.c_int64(0xCAFE1234)

    def make():
        with open(f"/dev/shm/__KMP_REGISTERED_LIB_{os.getpid()}_MARKown", "w") as file:
            file.write(f"{ctypes.addressof(FLAG):#x}-cafe1234-libomp.so")
        # Another container's process can have the same pid.
        with open(f"/dev/shm/__KMP_REGISTERED_LIB_{os.getpid()}_MARKother", "w") as file:
            file.write(f"{ctypes.addressof(FLAG):#x}-cafe5678-libomp.so")
        open(f"/dev/shm/torch_{os.getpid()}_MARKother", "w").close()
        return open(f"/dev/shm/torch_{os.getpid()}_MARKown", "w")
"""


@pytest.mark.parametrize("watched", [False, True], ids=["experiment", "watched"])
@pytest.mark.alone
def test_only_shared_memory_that_the_run_made_is_removed(small, watched):
    mark = f"test{os.getpid()}"
    write("segments.py", MAKES_SEGMENTS.replace("MARK", mark))
    try:
        if watched:
            deaf = "import signal; signal.signal(signal.SIGTERM, signal.SIG_IGN)"
            source = f"{deaf}; from segments import *; kept = make(); time.sleep(60)"
            labkit.watch([sys.executable, "-c", source], seconds=2, grace=0.2)
        else:
            own = dataset(
                "kept = segments.make(); time.sleep(0.5); return 0", top="import segments"
            )
            only(labkit.run(small, dataset=own, ranks=1, num_workers=1, samples=1, epochs=1))
        left = [file.name.rpartition(mark)[2] for file in Path("/dev/shm").glob(f"*{mark}*")]
        assert left == ["other", "other"]
    finally:
        for file in Path("/dev/shm").glob(f"*{mark}*"):
            file.unlink()


def test_a_killed_keeper_takes_its_job_along(small):
    kill = "os.kill(__import__('psutil').Process().parent().ppid(), 9); time.sleep(600)"
    with pytest.warns(RunWarning, match="ended early"):
        results = labkit.run(small, ranks=1, dataset=dataset(init=kill))
    assert not running(
        psutil.Process(pid) for pid in results.processes["pid"] if psutil.pid_exists(pid)
    )


@full
def test_an_idle_warm_server_ends_itself_and_comes_back():
    printed = python(
        """
        import labkit
        from labkit.measure.launch import warm
        server = warm.start()
        server.wait(60)
        print(labkit.run(launcher="warm", samples=100).summary["status"][0], warm.start() is server)
        """,
        env={**os.environ, "LABKIT_WARM_IDLE_S": "2"},
    )
    assert printed == "ok False"


def test_a_killed_sweep_keeps_its_finished_runs_and_continues():
    own = dataset(
        init="samples == 30 and not os.path.exists('go') and (open('third', 'w'), time.sleep(600))"
    )
    command = [
        *LABKIT,
        "sweep",
        "--out",
        "mes résultats",
        "--dataset",
        own,
        "--samples",
        "10, 20, 30",
    ]
    command += ["--workers", "1", "--start-method", "Fork"]
    with subprocess.Popen(command) as sweep:
        wait_for(Path("third").exists)
        sweep.send_signal(signal.SIGKILL)
    before = labkit.load("mes résultats").summary
    assert list(before["status"]) == ["ok", "ok", "cancelled"]
    Path("go").touch()
    assert subprocess.call(command) == 0
    after = labkit.load("mes résultats/summary.csv").summary
    assert list(after["status"]) == ["ok"] * 3
    assert list(after["run_id"][:2]) == list(before["run_id"][:2])
    for name in ("memory_per_worker", "startup_time"):
        assert Path(f"mes résultats/{name}.png").read_bytes().startswith(b"\x89PNG")


@full
def test_many_experiments_leak_nothing(small):
    from matplotlib import pyplot

    def experiment():
        results = labkit.run(small, samples=100, num_workers=1)
        only(results)
        labkit.plot.png(labkit.plot.startup_time, results)

    def held():
        me = psutil.Process()
        return (
            me.num_fds(),
            me.num_threads(),
            len(me.children(recursive=True)),
            len(pyplot.get_fignums()),
        )

    experiment()
    first = held()
    for _ in range(200):
        experiment()
    # The system may take a moment to retire the last run's threads and its keeper.
    wait_for(lambda: all(now <= then for now, then in zip(held(), first, strict=True)), 5)
    assert warm.start().poll() is None


def test_time_that_the_host_gave_to_other_virtual_machines_counts_as_other_work(monkeypatch, small):
    real, began = psutil.cpu_times, time.time()
    monkeypatch.setattr(
        psutil, "cpu_times", lambda: real()._replace(steal=999 * (time.time() - began))
    )
    assert only(labkit.run(small))["busy"]


@full
def test_results_taken_on_a_busy_machine_say_so(small):
    with busy_machine(host.system.cores()):
        results = labkit.run(small, ranks=1, num_workers=0, epochs=60)
    assert only(results)["busy"]
    assert "machine was busy" in repr(results)
