"""What must work on Windows and macOS too. `tools/wine.py` runs these on the Windows builds."""

import gc
import os
import sys
import tempfile
from pathlib import Path

import pytest
from helpers import CASES, LABKIT, call, dataset, only, problems, write

import labkit
from labkit import host
from labkit.api.watch import job_for
from labkit.launch.guard import least_mib

pytestmark = pytest.mark.portable
ALONE = labkit.Experiment(launcher="python", start_method="spawn", samples=2000, batch_size=100)


@pytest.fixture(autouse=True)
def leaves_nothing(monkeypatch):
    with tempfile.TemporaryDirectory() as folder:  # tmp_path is too long for a Unix socket in it.
        monkeypatch.setattr(tempfile, "tempdir", folder)
        yield
        gc.collect()
        assert os.listdir(folder) == []


def test_a_sweep_over_workers_draws_the_start_up_plot():
    results = labkit.sweep(ALONE, num_workers=[0, 1], progress=False)
    none, one = map(only, results)
    assert one["first_batch_s"] > one["iter_s"] > none["first_batch_s"]
    assert 2000 * 60 < one["pickle_bytes"] < 2000 * 600
    assert "no epoch ran" not in one["missing"]
    assert labkit.plot.png(labkit.plot.startup_time, results).startswith(b"\x89PNG")


def test_fork_is_no_obstacle_without_workers_and_short_waits_are_timed():
    results = labkit.run(ALONE, start_method="fork", num_workers=0)
    assert only(results)["data_wait_s"] > 0
    assert (results.spans["seconds"] > 0).mean() > 0.9


def test_a_faulty_script_is_diagnosed_by_its_bare_name_with_redirected_output():
    write("train.py", "#!/usr/bin/env python\n" + (CASES / "stale_epoch.py").read_text())
    done = call([*LABKIT, "watch", "--out", "runs", "--", "train.py"], encoding="utf-8")
    assert (done.returncode, "PROBLEM stale-workers at dataset.epoch" in done.stderr) == (0, True)
    assert "probe failed" not in done.stderr


def test_a_process_tree_can_be_redirected():
    source = "import subprocess, sys; subprocess.run([sys.executable, '-c', 'import time; time.sleep(3)'])"
    done = call([*LABKIT, "watch", "--", sys.executable, "-c", source], encoding="utf-8")
    assert "└─" in done.stderr


def test_a_worker_that_ends_itself_is_named_with_its_samples():
    own = dataset("index == 25 and os._exit(7); return index")
    with pytest.warns(labkit.errors.RunWarning):
        results = labkit.run(ALONE, dataset=own, num_workers=1, batch_size=10, split="none")
    assert "exit code 7. It was reading samples 20 to 29" in problems(results)["message"].iloc[0]


@pytest.mark.quick
def test_a_quoted_path_is_one_word():
    Path("my work").mkdir()
    script = write(Path("my work", "train.py").absolute(), "")
    assert job_for(f'"{sys.executable}" "{script}" a', None, 1).prepare(Path())[0][1:] == [
        script,
        "a",
    ]


@pytest.mark.quick
def test_a_temporary_shared_list_is_removed_and_saving_over_an_open_one_is_explained():
    records = labkit.SharedList(range(5))
    records.save("saved")
    opened, path = labkit.SharedList.open("saved"), records.path
    if host.system.posix:
        records.save("saved")
    else:
        with pytest.raises(labkit.errors.SharedListError, match="another name"):
            records.save("saved")
    del records
    assert (list(opened), os.path.exists(path)) == ([0, 1, 2, 3, 4], False)


@pytest.mark.quick
def test_without_pss_the_guard_does_not_add_up_rss():
    forked = {str(pid): (230.0, None, None, None) for pid in range(4)}
    spawned = {str(pid): (230.0, None, 150.0, None) for pid in range(4)}
    assert [least_mib({"t": 0, "processes": one}) for one in (forked, spawned)] == [230, 600]
