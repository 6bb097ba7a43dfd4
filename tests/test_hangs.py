import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
from helpers import (
    CASES,
    LABKIT,
    busy_machine,
    dataset,
    full,
    only,
    problems,
    running,
    torchrun,
    wait_for,
    write,
)
from known_cases import saved_file

import labkit
from labkit.measure.launch import silence

PAUSING = """\
    import os, signal, sys, time
    from torch.utils.data import DataLoader

    def save():
        {pause}

    {top}
    for epoch in range({epochs}):
        for _ in DataLoader(range(40), num_workers=1, multiprocessing_context="fork"):
            time.sleep(0.02)
        save()
    list(DataLoader(range(9)))
    {end}
    """


def pausing(pause, top="", epochs=1, end=""):
    return [sys.executable, write("job.py", PAUSING.format(**locals()))]


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(silence, "PATIENCE_S", 4)
    monkeypatch.setattr(silence, "GIL_S", 1)


def hang_of(results):
    (found,) = results.findings.query("code == 'hang'").itertuples()
    return found


@pytest.mark.quick
def test_equal_stacks_are_shown_once_with_the_users_lines_first():
    results = labkit.load(saved_file("lock_at_fork"))
    found = hang_of(results)
    assert "the run hung" in repr(results).splitlines()[0]
    assert "lock catalogue_lock" in found.message
    assert "reading samples 0 and 20" in found.message
    assert re.search(r"At the fork, another thread was at \S+lock_at_fork.py:15", found.message)
    names = [line for line in found.details.splitlines() if not line.startswith(" ")]
    assert names == ["Rank 0:", "Workers 0 and 1 of rank 0:"]
    assert "lock_at_fork.py" in found.details.splitlines()[1]
    assert "_get_data" in repr(results)
    assert "in &lt;module&gt;" in results._repr_html_()


@pytest.mark.quick
def test_ranks_in_different_collectives_each_get_their_line_and_step():
    message = hang_of(labkit.load(saved_file("logs_alone"))).message
    assert re.search(r"Rank 0 is in all_reduce at \S+:18, at step 25\.", message)
    assert re.search(r"Rank 1 is in the backward pass at \S+:16, at step 26\.", message)


@pytest.mark.quick
def test_a_hang_counts_as_fixed_only_by_a_run_that_ends():
    hung, healthy = saved_file("lock_at_fork"), saved_file("lock_at_fork", "--fixed")
    assert "Fixed: hang." in repr(labkit.report(hung, healthy))
    assert (
        "before labkit looked" in labkit.load(saved_file("no_guard", "--fixed")).unchecked()["hang"]
    )


def test_a_hang_is_announced_while_it_runs_and_ctrl_c_gives_the_stacks_and_leaves_nothing():
    with Path("errors").open("w") as errors:
        watcher = subprocess.Popen(
            [*LABKIT, "watch", "--", sys.executable, CASES / "lock_at_fork.py"],
            stderr=errors,
            start_new_session=True,
        )
    try:
        wait_for(lambda: "The job hangs" in Path("errors").read_text())
        family = psutil.Process(watcher.pid).children(recursive=True)
        assert len(running(family)) == 4  # The keeper, the rank and two workers.
        for process in [*family, watcher]:  # As a terminal does.
            process.send_signal(signal.SIGINT)
        watcher.wait(60)
    finally:
        watcher.kill()
    report = Path("errors").read_text()
    assert int(re.search(r"The job hangs. No rank has had a batch for (\d+) s", report)[1]) <= 30
    assert "PROBLEM hang" in report
    assert "Workers 0 and 1 of rank 0:" in report
    assert not running(family)


@full
def test_a_pause_that_ends_is_mentioned_once_and_is_no_finding(impatient, capfd):
    results = labkit.watch(pausing("time.sleep(6)", epochs=2))
    only(results)
    assert results.findings.empty
    said = capfd.readouterr().err
    assert (said.count("Rank 0 is at job.py:5"), said.count("The job goes on")) == (1, 1)
    assert "hang" not in said


@full
@pytest.mark.parametrize("pause", ["time.sleep(60)", "[sum(range(10**7)) for _ in range(200)]"])
def test_a_long_checkpoint_is_no_problem(pause, capfd):
    assert labkit.watch(pausing(pause)).findings.empty
    assert "hang" not in capfd.readouterr().err


@full
@pytest.mark.parametrize(
    ("pause", "severity"),
    [
        ("while True: os.getpid()", "note"),
        pytest.param("time.sleep(600)", "problem", marks=full),
    ],
)
def test_a_job_that_is_stopped_as_it_computes_is_not_said_to_hang(impatient, pause, severity):
    found = hang_of(labkit.watch(pausing(pause), seconds=14))
    assert (found.severity, found.where) == (severity, "job.py:5")


def test_the_scripts_own_signal_handlers_stay_its_own(impatient):
    top = (
        "heard, numbers = [], signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP, signal.SIGCHLD}; "
        "note = lambda number, _: heard.append(number); [signal.signal(n, note) for n in numbers]"
    )
    end = "assert not heard and all(signal.getsignal(n) is note for n in numbers), heard"
    keeps_the_gil = "import ctypes; assert ctypes.PyDLL(None).sleep(7) == 0"
    only(labkit.watch(pausing(keeps_the_gil, top, end=end)))


@full
def test_native_code_that_keeps_the_gil_gets_its_batch_and_its_loaders_line(impatient):
    found = hang_of(labkit.watch([sys.executable, CASES / "endless_pattern.py"], seconds=15))
    assert found.where.endswith("endless_pattern.py:21")
    assert "keeps the GIL" in found.message
    assert "samples 250 to 259" in found.message


@full
def test_a_rank_that_waits_for_one_that_has_exited():
    source = """\
        import sys, time
        sys.path.insert(0, sys.argv[1])
        import group, torch
        rank = group.join()
        for _ in torch.utils.data.DataLoader(range(30)):
            torch.distributed.barrier()
        while rank:
            time.sleep(1)
        """
    found = hang_of(labkit.watch([*torchrun(), write("job.py", source), CASES], seconds=45))
    assert found.severity == "problem"
    assert "Rank 0 has exited" in found.message


@full
def test_a_crowded_machine_gives_no_alarm(capfd):
    # Linux may share the cores out between sessions, so each of these gets its own.
    with busy_machine(20 * os.cpu_count(), start_new_session=True):
        began = time.time()
        results = labkit.watch([sys.executable, CASES / "silent_server.py", "--fixed"])
    assert time.time() - began > silence.PATIENCE_S
    assert not {"hang", "memory-grows", "worker-killed"} & set(problems(results)["code"])
    assert "No rank has had a batch" not in capfd.readouterr().err


@pytest.mark.first_case_only
@pytest.mark.parametrize(
    ("waits", "words"),
    [
        ("lock.acquire()", "for the lock lock at own.py"),
        ("index < 500 or threading.Event().wait(); return 0", "for another thread at own.py"),
    ],
)
@pytest.mark.alone
def test_an_experiment_that_times_out_says_why(small, waits, words):
    keeps_it = (
        "threading.Thread(target=lambda: lock.acquire() and time.sleep(99), daemon=True).start()"
    )
    own = dataset(waits, init=keeps_it, top="lock = threading.RLock()")
    with pytest.warns(labkit.errors.RunWarning):
        results = labkit.run(small, dataset=own, ranks=1, start_method="fork", timeout_s=8)
    assert words in hang_of(results).message
