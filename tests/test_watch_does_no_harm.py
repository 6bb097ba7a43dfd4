"""Whatever happens to labkit or its disks, a watched script ends as it would have."""

import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest
from helpers import (
    FIXTURES,
    LABKIT,
    ROOT,
    call,
    dataset,
    full,
    isolated,
    only,
    python,
    wait_for,
    write,
)

import labkit
from labkit.measure.launch import supervise
from labkit.measure.records import saved

WATCH = [*LABKIT, "watch", "--out", "run"]
TRAINS = """
    import os, sys, time
    from torch.utils.data import DataLoader

    for epoch in range(12):
        loader = DataLoader(range(200), 10, num_workers=1, multiprocessing_context="fork")
        assert len(list(loader)) == 20
        if epoch == 1:
            time.sleep(0.3)
            os.system(sys.argv[1])
        time.sleep(0.05)
    print("finished")
    sys.exit(7)
"""


@pytest.mark.first_case_only
@pytest.mark.parametrize(
    ("mishap", "options", "reason"),
    [
        ("cat /dev/zero > disk/filler", ["--out", "disk/runs"], "the run's folder is full"),
        pytest.param("rm -r disk/runs", ["--out", "disk/runs"], "folder was removed", marks=full),
        pytest.param("cat /dev/zero > tmp/filler", [], "folder in TMPDIR is full", marks=full),
        ("rm -r tmp/labkit-*", [], "folder in TMPDIR was removed"),
        pytest.param("rm -r tmp/labkit-*", ["--out", "disk/runs"], "was removed", marks=full),
        pytest.param("rm disk/runs/*/*", ["--out", "disk/runs"], "was removed", marks=full),
    ],
)
def test_trouble_with_a_disk_stops_the_recording_and_not_the_script(mishap, options, reason):
    os.mkdir("disk"), os.mkdir("tmp")
    command = [*LABKIT, "watch", *options, "--", sys.executable, write("job.py", TRAINS), mishap]
    if "filler" in mishap:
        command = isolated("for d in disk tmp; do mount -t tmpfs -o size=4m none $d; done", command)
    done = call(command, env={**os.environ, "TMPDIR": os.path.abspath("tmp")})
    assert (done.returncode, done.stdout) == (7, "finished\n"), done.stderr
    (warning,) = [line for line in done.stderr.splitlines() if "Recording has stopped" in line]
    assert reason in warning
    assert "Traceback" not in done.stderr
    assert "record is incomplete" in done.stderr
    assert "Samples read per second" in done.stderr
    if mishap == "rm -r disk/runs":
        assert labkit.load("disk/runs").epochs["complete"].iloc[0]


SAVES = """
    import os, signal, sys, time
    heard = []
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda number, _: heard.append(signal.Signals(number).name))
    open("ready", "w").close()
    while not heard:
        time.sleep(0.01)
    for part in range(10):
        time.sleep(float(sys.argv[1]) / 10)
        print(part, flush=True)
    with open("saved", "w") as file:
        file.write(" ".join(heard))
"""


def saving(seconds=1.0):
    return [sys.executable, write("save.py", SAVES), str(seconds)]


def in_a_shell(rest):
    return ["bash", "-c", f"{' '.join(saving())} {rest}"]


def started(command):
    watcher = subprocess.Popen(command, stdout=-1, stderr=-1, text=True, start_new_session=True)
    wait_for(Path("ready").exists)
    return watcher


@pytest.mark.first_case_only
@pytest.mark.parametrize("whom", ["every process", "labkit"])
@pytest.mark.parametrize("shell", [False, True], ids=["python", "bash"])
def test_sigterm_arrives_once_and_the_checkpoint_is_whole(whom, shell):
    watcher = started([*WATCH, "--", *(in_a_shell("; echo done") if shell else saving())])
    top = psutil.Process(watcher.pid)
    for process in [top, *(top.children(recursive=True) if whom == "every process" else ())]:
        process.terminate()
    output, report = watcher.communicate(timeout=60)
    assert (Path("saved").read_text(), output.split()) == ("SIGTERM", list("0123456789"))
    assert watcher.returncode == (-signal.SIGTERM if shell else 0)
    assert "as asked" in report
    assert "failed" not in report


FAILS_AND_LINGERS = """
    import atexit, os, time
    from pathlib import Path
    from torch.utils.data import DataLoader

    atexit.register(time.sleep, 30)
    atexit.register(Path("ready").touch)
    loader = DataLoader(range(9999), num_workers=1, collate_fn=lambda _: os.getpid(),
                        multiprocessing_context="fork")
    for step, worker in enumerate(loader):
        time.sleep(0.01)
        if step == 10:
            {}
"""
ENDS_ITS_WORKER = "os.system(f'kill -TERM {worker}')"


@pytest.mark.alone
@pytest.mark.parametrize(
    ("failure", "delay_s", "words"),
    [
        (ENDS_ITS_WORKER, 0, "as asked"),
        pytest.param(ENDS_ITS_WORKER, 2, "a rank crashed (RuntimeError", marks=full),
        ("1 / 0", 0, "a rank crashed (ZeroDivisionError"),
    ],
)
def test_a_stop_that_reaches_a_worker_first_is_no_crash(failure, delay_s, words):
    script = write("train.py", FAILS_AND_LINGERS.format(failure))
    watcher = started([*WATCH, "--", sys.executable, script])
    time.sleep(delay_s)
    watcher.terminate()
    watcher.communicate(timeout=60)
    assert words in repr(labkit.load("run")).splitlines()[0]


@pytest.mark.alone
def test_seconds_asks_first_and_spares_the_reader_of_a_pipe():
    done = call([*WATCH, "--seconds", "1", "--", *in_a_shell("| cat > log; echo done")])
    assert (done.returncode, Path("saved").read_text()) == (124, "SIGTERM")
    assert Path("log").read_text().split() == list("0123456789")
    assert "stopped after 1 s, as asked" in done.stderr


@pytest.mark.alone
def test_what_outlasts_its_grace_is_killed_and_the_report_says_so():
    results = labkit.watch(saving(600), seconds=1, grace=0.5)
    assert results.summary["exit_code"][0] == -signal.SIGKILL
    assert "killed at the end of its grace" in repr(results)
    with pytest.raises(ValueError, match="grace=-1"):
        labkit.watch(saving(), grace=-1)


@pytest.mark.parametrize("count", [1, 2])
def test_an_interrupt_in_python_asks_first_and_a_second_one_kills(count):
    def interrupt():
        wait_for(Path("ready").exists)
        for _ in range(count):
            os.kill(os.getpid(), signal.SIGINT)
            time.sleep(0.4)

    threading.Thread(target=interrupt).start()
    results = labkit.watch(saving(2.5 if count == 1 else 600))
    assert results.summary["status"][0] == "cancelled"
    assert [file.read_text() for file in Path().glob("saved")] == ["SIGTERM"] * (count == 1)


def test_the_script_gets_its_grace_when_labkit_is_killed():
    watcher = started([*WATCH, "--", *saving(2.5)])
    watcher.kill()
    watcher.communicate(timeout=60)
    assert Path("saved").read_text() == "SIGTERM"


def test_the_script_goes_on_when_its_keeper_is_killed():
    script = "sleep 0.5; kill -9 $PPID; sleep 1; touch finished"
    assert "exit code is unknown" in repr(labkit.watch(["sh", "-c", script]))
    assert Path("finished").exists()


def test_a_slower_reader_of_the_log_gets_every_line_and_is_named():
    reader = "while read line; do sleep 0.002; echo $line; done > log"
    source = f"""
        import subprocess
        logger = subprocess.Popen(["bash", "-c", {reader!r}], stdin=subprocess.PIPE)
        logger.stdin.write(b"a line\\n" * 500)
        """
    results = labkit.watch([sys.executable, write("job.py", source)])
    assert len(Path("log").read_text().splitlines()) == 500
    assert "Still running after the command had exited, and waited for: bash." in repr(results)


UPLOAD = "until [ -e go ]; do sleep 0.05; done; touch uploaded"


@pytest.mark.parametrize("ending", ["grace", "no grace", "crash", "SIGINT", "SIGTERM", "SIGKILL"])
def test_what_a_command_leaves_running_goes_on_and_is_named(ending):
    grace = {"grace": "1", "no grace": "0", "crash": "1"}.get(ending, "60")
    script = f"({UPLOAD}) > /dev/null 2>&1 & exit {int(ending == 'crash')}"
    with Path("report").open("w") as report:
        command = [*WATCH, "--grace", grace, "--", "bash", "-c", script]
        watcher = subprocess.Popen(command, stderr=report, start_new_session=True)
    try:
        if ending.startswith("SIG"):
            wait_for(lambda: "Waiting up to" in Path("report").read_text())
            watcher.send_signal(signal.Signals[ending])
        code = watcher.wait(30)
        time.sleep(0.5)
    finally:
        Path("go").touch()
    wait_for(Path("uploaded").exists, 10)
    if ending != "SIGKILL":
        assert code == (ending == "crash")
        assert "they go on unrecorded: bash (" in Path("report").read_text()


@pytest.mark.alone
def test_ranks_in_the_background_finish_and_leave_the_saved_run_as_it_was():
    source = """
        import os, time
        from torch.utils.data import DataLoader

        for epoch in range(3):
            total = sum(DataLoader(range(40), num_workers=1, multiprocessing_context="fork"))
            open("ready", "w").close()
            while not os.path.exists("go"):
                time.sleep(0.05)
        print(int(total))
        """
    script = f"{sys.executable} {write('job.py', source)} > log 2>&1 &"
    script += " until [ -e ready ]; do sleep 0.1; done"
    try:
        results = labkit.watch(["bash", "-c", script], out="run", grace=0.5)
        saved = {file: file.read_bytes() for file in Path("run").glob("*/*")}
    finally:
        Path("go").touch()
    assert wait_for(Path("log").read_text) == "780\n"
    assert "no verdict" in repr(results)
    assert "ranks were still running" in repr(results)
    assert {file: file.read_bytes() for file in Path("run").glob("*/*")} == saved


@pytest.mark.parametrize(
    "name", ["blocked_signal", "counts_calls", pytest.param("native_wait", marks=full)]
)
def test_a_script_prints_and_exits_as_it_does_alone(name):
    command = [sys.executable, ROOT / f"tests/truths/{name}.py"]
    plain, watched = call(command), call([*WATCH, "--", *command])
    assert (watched.returncode, watched.stdout) == (0, plain.stdout), watched.stderr
    assert plain.stdout
    loaders = labkit.load("run").table("loaders")
    assert loaders["length"].iloc[0] == 400
    assert "probe failed" not in watched.stderr


def test_an_orphan_that_has_ended_is_gone():
    script = "(sleep 0.2 & echo $! > pid); while kill -0 $(cat pid); do sleep 0.05; done"
    only(labkit.watch(["bash", "-c", script], seconds=30))


@pytest.mark.first_case_only
@pytest.mark.parametrize("name", ["SIGPIPE", "SIGKILL", "SIGUSR1"])
def test_labkit_ends_by_the_signal_that_ended_the_script(name):
    number = signal.Signals[name]
    assert call([*WATCH, "--", "sh", "-c", f"kill -{int(number)} $$"]).returncode == -number


def test_a_report_that_nobody_reads_leaves_the_exit_code(monkeypatch):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)  # It would leave nothing to flush.
    watcher = subprocess.Popen([*WATCH, "--", "sh", "-c", "exit 5"], stderr=subprocess.PIPE)
    watcher.stderr.close()
    assert watcher.wait(60) == 5


@pytest.mark.parametrize("mode", [0o644, 0o755])
def test_scripts_without_a_shebang_run(mode):
    for name, source in (("./x.py", "raise SystemExit(3)"), ("./x.sh", "exit 3")):
        os.chmod(write(name, source), mode)
        assert labkit.watch([name]).summary["exit_code"][0] == 3


def test_a_missing_interpreter_is_named():
    os.chmod(write("x.sh", "#!/no/such/shell\n"), 0o755)
    assert "could not be started: No such file" in labkit.watch(["./x.sh"]).summary["error"][0]


@pytest.mark.parametrize("name", ["run.json", "events.jsonl"])
def test_a_damaged_older_run_is_a_warning(name, capsys):
    shutil.copytree(FIXTURES / "v1", "run")
    next(Path("run").glob(f"*/{name}")).write_text("oops\n{}\n")
    (run,) = labkit.watch(["true"], out="run").runs
    assert f"{name} is damaged" in capsys.readouterr().err
    assert list(labkit.load("run/summary.csv").summary["run_id"]) == [run.id]


def test_older_runs_are_listed_without_being_loaded(monkeypatch):
    first = labkit.watch(["true"], out="run")
    monkeypatch.setattr(saved, "read", None)
    both = first + labkit.watch(["false"], out="run")
    columns = ["run_id", "status", "command"]
    assert labkit.load("run/summary.csv").summary[columns].equals(both.summary[columns])


def test_a_second_sweep_leaves_a_live_run_alone(small):
    wait = "[time.sleep(0.05) for _ in iter(lambda: os.path.exists('go'), True)]"
    own = dataset(init=f"os.path.exists('first') or (open('first', 'w'), {wait})")
    slow, outcome = small.replace(dataset=own, ranks=1, num_workers=0), []
    first = threading.Thread(target=lambda: outcome.append(labkit.sweep(slow, out="runs")))
    first.start()
    try:
        wait_for(Path("first").exists)
        only(labkit.sweep(slow, out="runs"))
    finally:
        Path("go").touch()
        first.join()
    only(outcome[0])
    assert list(labkit.load("runs").summary["status"]) == ["ok", "ok"]


def test_an_interrupt_while_a_run_is_tidied_up_does_not_lose_it(small, monkeypatch):
    close = supervise._Session.close

    def interrupted(session):
        close(session)
        raise KeyboardInterrupt

    monkeypatch.setattr(supervise._Session, "close", interrupted)
    with pytest.raises(KeyboardInterrupt):
        labkit.run(small, ranks=1, label="kept")
    assert list(labkit.last_results().summary["label"]) == ["kept"]


@full
def test_two_quick_interrupts_never_leave_the_previous_results():
    printed = python(
        """
        import os, signal, threading, time, labkit
        small = labkit.Experiment(launcher="warm", ranks=1, num_workers=0, samples=100, label="earlier")

        def twice(gap):
            while not any(r.memory and r.meta["settings"]["epochs"] > 1 for r in labkit.last_results().runs):
                time.sleep(0.01)
            for _ in "ab":
                os.kill(os.getpid(), signal.SIGINT)
                time.sleep(gap)

        for gap in (0.001, 0.01, 0.03, 0.1):
            labkit.run(small)
            try:
                try:
                    threading.Thread(target=twice, args=[gap]).start()
                    labkit.run(small, epochs=10**6, label="later")
                except KeyboardInterrupt:
                    time.sleep(0.3)
            except KeyboardInterrupt:
                pass
            print(*labkit.last_results().summary["label"])
        """
    )
    assert printed.split() == ["later"] * 4


@full
def test_torch_compile_does_not_trace_the_probe():
    source = """
        import threading, torch
        model, loader = torch.nn.Linear(4, 1), torch.utils.data.DataLoader(torch.rand(40, 4))
        reader = threading.Thread(target=list, args=[loader])
        reader.start(), reader.join()
        step = torch.compile(lambda batch: model(batch).sum().backward(), backend="eager")
        for batch in loader:
            step(batch)
        print(dict(torch._dynamo.utils.counters["frames"]))
        """
    command = [sys.executable, write("job.py", source)]
    plain, watched = call(command), call([*WATCH, "--", *command])
    assert watched.stdout == plain.stdout != ""
    assert watched.stderr.startswith(f"{plain.stderr}\nlabkit: ")
