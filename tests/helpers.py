import contextlib
import importlib.util
import os
import shlex
import subprocess
import sys
import textwrap
import threading
import time
from pathlib import Path

import psutil
import pytest

import labkit

ROOT = Path(__file__).parents[1]
CASES, FIXTURES = ROOT / "tests/cases", ROOT / "tests/fixtures"
LABKIT = [sys.executable, "-m", "labkit"]
CALM_EXIT = [f"PYTHON_EXEC={ROOT}/tests/calm_exit/python", f"TESTS_PYTHON={sys.executable}"]
TWO_RANKS = ["env", *CALM_EXIT, sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
full = pytest.mark.full


def write(name, source):
    Path(name).write_text(textwrap.dedent(source))
    return str(name)


def dataset(getitem="return index", init="pass", top="", name="own"):
    """A learner's dataset file, and the setting that names it."""
    write(
        f"{name}.py",
        f"""
        import os, threading, time
        import numpy as np
        import torch
        {top}

        class Own:
            def __init__(self, samples):
                self.samples = samples
                {init}

            def __len__(self):
                return self.samples

            def __getitem__(self, index):
                {getitem}
        """,
    )
    return f"{name}.py:Own"


def call(command, **options):
    return subprocess.run(
        list(map(str, command)), capture_output=True, text=True, timeout=600, **options
    )


def python(source, **options):
    done = call([sys.executable, "-c", textwrap.dedent(source)], **options)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def torchrun(*options):
    """torchrun with a file for its rendezvous, so that no test listens beyond loopback."""
    return [
        *("env", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1", f"STORE={Path('store').absolute()}"),
        *(*CALM_EXIT, sys.executable, "-m", "torch.distributed.run", "--local-addr=127.0.0.1"),
        *("--rdzv-backend=c10d", "--rdzv-conf=store_type=file"),
        f"--rdzv-endpoint={Path('rendezvous').absolute()}",
        *(options or ["--nproc-per-node=2"]),
    ]


def wait_for(condition, seconds=90):
    deadline = time.time() + seconds
    while not (found := condition()):
        assert time.time() < deadline, f"still waiting after {seconds} s"
        time.sleep(0.05)
    return found


def running(processes):
    alive = []
    for process in processes:
        with contextlib.suppress(psutil.Error):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                alive.append(process)
    return alive


def isolated(set_up, command, kind="--mount"):
    """`command` in a namespace of its own after the shell line `set_up`, or skip the test."""
    for prefix in (["unshare", kind], ["unshare", "--map-root-user", kind]):
        with contextlib.suppress(FileNotFoundError):
            if call([*prefix, "sh", "-c", set_up]).returncode == 0:
                return [*prefix, "sh", "-c", f"{set_up} && exec {shlex.join(map(str, command))}"]
    pytest.skip("this user may not make a namespace")


def problems(results):
    return results.findings[results.findings["severity"] == "problem"]


def only(results):
    """The summary row of a single run that succeeded."""
    (_, row), *others = results.summary.iterrows()
    assert not others
    assert row["status"] == "ok", row["error"]
    assert "probe failed" not in row["notes"]
    return row


SIX_PER_CORE = 6 * os.cpu_count()


@contextlib.contextmanager
def busy_machine(processes=SIX_PER_CORE, **options):
    """Keep processes spinning, with `Popen`'s options. They also end if the tests are killed."""
    code = (
        "import sys, threading\n"
        "threading.Thread(target=exec, args=['while True: pass', {}], daemon=True).start()\n"
        "sys.stdin.read()"
    )
    spin = [sys.executable, "-c", code]
    load = [subprocess.Popen(spin, stdin=subprocess.PIPE, **options) for _ in range(processes)]
    try:
        yield
    finally:
        for process in load:
            process.kill()
            process.communicate()


@contextlib.contextmanager
def listening_addresses():
    """Collect the addresses on which this process's descendants listen during the block."""
    addresses, done = set(), threading.Event()

    def look():
        while not done.wait(0.1):
            family = {child.pid for child in psutil.Process().children(recursive=True)}
            listening = [c for c in psutil.net_connections() if c.status == "LISTEN"]
            addresses.update(c.laddr.ip for c in listening if c.pid in family)

    threading.Thread(target=look, daemon=True).start()
    try:
        yield addresses
    finally:
        done.set()


def watch_with_a_port(packages, *script, out="run"):
    """Watch two ranks of a plain torchrun, or skip the test if it lacks a package."""
    for package in packages:
        if importlib.util.find_spec(package) is None:
            pytest.skip(f"needs {package}")
    command = [*LABKIT, "watch", "--out", out, "--seconds", "400", "--", *TWO_RANKS, *script]
    # torchrun's store listens on every interface, so it gets a network that has only loopback.
    done = call(isolated("ip link set lo up", command, kind="--net"))
    assert done.returncode == 0, done.stderr
    results = labkit.load(out)
    only(results)
    return results
