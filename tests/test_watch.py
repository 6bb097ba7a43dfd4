import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from helpers import LABKIT, call, only, running, wait_for, write

import labkit
from labkit.measure.launch.mailbox import Mailbox
from labkit.probe.channels import LOG_FULL_BYTES as FULL_BYTES

WATCH = [*LABKIT, "watch", "--out", "run", "--", sys.executable]


def test_input_output_randomness_order_and_exit_code_are_unchanged_and_nothing_private_is_stored():
    os.mkdir("site")
    write("site/sitecustomize.py", "import builtins; builtins.CUSTOMIZED = True")
    script = write(
        "script.py",
        """
        import os, random, sys
        import numpy as np, torch
        from torch.utils.data import DataLoader

        class Own:
            def __init__(self):
                self.texts = {f"patient {n}": sys.argv[1] for n in range(12)}
            def __len__(self):
                return 12
            def __getitem__(self, index):
                return index, random.random(), np.random.rand(), torch.rand(()), sys.argv[1]
            @property
            def costly(self):
                print("a property was read")

        random.seed(0), np.random.seed(0), torch.manual_seed(0)
        print(input(), CUSTOMIZED, sys.argv[1:], sys.path[:3])
        for options in ({}, {"num_workers": 2, "multiprocessing_context": "fork"}):
            print(list(DataLoader(Own(), 4, shuffle=True, **options)))
        print(random.random(), np.random.rand(), torch.rand(()))
        sys.excepthook(KeyError, KeyError(os.environ["API_KEY"]), None)
        sys.exit(7)
        """,
    )
    options = {
        "input": "typed\n",
        "env": {**os.environ, "PYTHONPATH": "site", "API_KEY": "secret-key"},
    }
    plain = call([sys.executable, script, "secret-text", "--out"], **options)
    watched = call([*WATCH, script, "secret-text", "--out"], **options)
    assert (watched.returncode, watched.stdout) == (plain.returncode, plain.stdout)
    assert plain.returncode == 7
    assert watched.stderr.startswith(plain.stderr)
    stored = b"".join(file.read_bytes() for file in Path("run").rglob("*") if file.is_file())
    assert b"KeyError" in stored
    assert b"secret" not in stored
    assert b"patient" not in stored


WAITING = """
    import os, signal, sys, time
    count = []
    signal.signal(signal.SIGINT, lambda *_: count.append(1))
    open("ready", "w").close()
    while not count:
        time.sleep(0.01)
    time.sleep(0.5)
    sys.exit(10 + len(count))
"""


@pytest.mark.parametrize(
    ("number", "code"), [(signal.SIGINT, 11), (signal.SIGTERM, -signal.SIGTERM)]
)
def test_a_signal_reaches_the_script_once_and_the_report_still_comes(number, code):
    watcher = subprocess.Popen(
        [*WATCH, write("script.py", WAITING)], stderr=-1, text=True, start_new_session=True
    )
    wait_for(Path("ready").exists)
    watcher.send_signal(number)
    assert "no torch DataLoader was seen" in watcher.communicate(timeout=60)[1]
    assert watcher.returncode == code


def test_ctrl_c_in_a_terminal_reaches_the_script_once():
    terminal, inside = os.openpty()
    command = ["setsid", "--ctty", "--wait", *WATCH, write("script.py", WAITING)]
    watcher = subprocess.Popen(command, stdin=inside, stdout=inside, stderr=inside)
    wait_for(Path("ready").exists)
    os.write(terminal, b"\x03")
    assert watcher.wait(60) == 11
    os.close(terminal), os.close(inside)


@pytest.mark.alone
def test_seconds_bounds_a_run_and_its_detached_children():
    script = write(
        "script.py",
        """
        import subprocess, time
        subprocess.run("setsid sleep 600 & echo $! > pid", shell=True)
        time.sleep(600)
        """,
    )
    assert call([*LABKIT, "watch", "--seconds", "1", "--", script]).returncode == 124
    pid = int(Path("pid").read_text())
    assert not psutil.pid_exists(pid) or not running([psutil.Process(pid)])


def test_a_fault_in_the_probe_never_breaks_the_script():
    script = write(
        "script.py",
        """
        import os, sys
        from torch.utils.data import DataLoader
        sys.modules["_labkit_probe.loader.survey"].dataset = None
        sys.modules["_labkit_probe.loader.samples"].SampleLog.add = None
        os.closerange(3, 100)
        with open("mine", "w") as mine:
            loader = DataLoader(range(50), 5, num_workers=1, multiprocessing_context="fork")
            assert len(list(loader)) == 10
        """,
    )
    results = labkit.watch([sys.executable, script])
    assert results.summary["status"][0] == "ok"
    assert "Part of the probe failed" in repr(results)
    assert Path("mine").read_text() == ""


@pytest.mark.full
def test_the_probe_does_not_bring_garbage_collections_forward():
    source = (
        "import gc, torch; print(sum(s['collections'] for s in gc.get_stats()), gc.get_threshold())"
    )
    plain, watched = (
        call([*p, "-c", source]).stdout.split(" ", 1) for p in ([sys.executable], WATCH)
    )
    assert int(watched[0]) <= int(plain[0]) + 1
    assert watched[1] == plain[1]


@pytest.mark.full
def test_the_event_log_stops_growing():
    script = write(
        "script.py",
        """
        from torch.utils.data import DataLoader
        from _labkit_probe.events import Stage
        from _labkit_probe.core.log import emit
        list(DataLoader(range(50), 5))
        while emit(Stage("x" * 100_000, 0, 0)):
            pass
        for _ in range(1000):
            list(DataLoader(range(50), 5, num_workers=0))
        """,
    )
    results = labkit.watch([sys.executable, script], out="run")
    assert next(Path("run").glob("*/events.jsonl")).stat().st_size < FULL_BYTES + 200_000
    assert "log filled up" in only(results)["notes"]
    assert "no problem found" not in repr(results)


@pytest.mark.quick
def test_a_missing_command_is_named():
    with pytest.raises(FileNotFoundError, match="torchrn"):
        labkit.watch("torchrn train.py")
    with pytest.raises(ValueError, match="no command"):
        labkit.watch([])


def test_an_error_in_a_librarys_compiled_code_is_placed_at_the_users_line():
    script = write("script.py", "import numpy.random\nnumpy.random.default_rng().integers(0)\n")
    assert list(labkit.watch([sys.executable, script]).table("errors")["where"]) == ["script.py:2"]


@pytest.mark.linux("Windows has no named pipes as files")
def test_a_rank_that_waits_for_a_reading_wakes_the_caller_and_nothing_else_does(monkeypatch):
    wait, rung = Mailbox.wait, []

    def noting(mailbox, seconds):
        rung.append(wait(mailbox, seconds))
        return rung[-1]

    monkeypatch.setattr(Mailbox, "wait", noting)
    source = """
        import time, torch

        for _ in torch.utils.data.DataLoader(range(50), num_workers=1):
            time.sleep(0.02)
        time.sleep(0.5)
        """
    run = labkit.watch([sys.executable, write("job.py", source)]).runs[0]
    assert sum(rung) == len([sample for sample in run.memory if "hold" in sample]) == 1
