"""`sweep` of a user's own script."""

import sys
import tempfile
from pathlib import Path

import pytest
from helpers import LABKIT, call, full, only, torchrun, write

import labkit

TRAIN = """
    import argparse, os, time
    from pathlib import Path

    import torch
    from torch.utils.data import DataLoader


    class Records:
        def __init__(self):
            self.rows = [[index + k / 7 for k in range(60)] for index in range(30_000)]

        def __len__(self):
            return len(self.rows)

        def __getitem__(self, index):
            return sum(self.rows[index])


    def main():
        parser = argparse.ArgumentParser()
        parser.add_argument("--workers", type=int, default=0)
        parser.add_argument("--method")
        parser.add_argument("--out", default="output")
        args = parser.parse_args()
        os.mkdir(args.out)  # It refuses a folder that exists, as many scripts do.
        Path("log.txt").write_text("a new training")
        torch.save({}, "best.pt")
        loader = DataLoader(
            Records(), 200, num_workers=args.workers, multiprocessing_context=args.method
        )
        for batch in loader:
            time.sleep(0.01)
        Path("finished").touch()


    if __name__ == "__main__":
        main()
"""


def test_it_gives_what_real_runs_give_and_leaves_the_files_as_they_were():
    command = [sys.executable, write("train.py", TRAIN)]
    Path("log.txt").write_text("last night's log")
    Path("best.pt").write_text("last night's model")
    arguments = ["--workers", "0, 1", "--start-method", "fork, spawn", "--out", "runs"]
    done = call([*LABKIT, "sweep", *arguments, "--", *command])
    assert done.returncode == 0, done.stderr
    assert Path("log.txt").read_text() == "last night's log"
    assert Path("best.pt").read_text() == "last night's model"
    assert not Path("finished").exists()
    assert "The script made output" in done.stderr
    assert {"memory_per_worker.png", "startup_time.png", "summary.csv"} <= {
        file.name for file in Path("runs").iterdir()
    }

    swept = labkit.load("runs")
    assert len(swept) == 4
    assert swept.epochs["complete"].all()
    legend = labkit.plot.startup_time(swept).get_legend()
    assert [text.get_text() for text in legend.get_texts()] == ["fork", "spawn"]
    for method in ("fork", "spawn"):
        real = labkit.watch([*command, "--workers=1", f"--method={method}", f"--out={method}"])
        ours = only(swept.where(num_workers=1, start_method=method))
        assert ours["start_method_used"] == method
        assert ours["worker_uss_mib"] == pytest.approx(real.value("worker_uss_mib"), abs=10)
        assert ours["worker_uss_mib"] > 50  # It has read all the rows, and so has a copy.
        assert ours["pickle_bytes"] == pytest.approx(real.value("pickle_bytes"), rel=0.01)


def test_a_script_without_a_guard_is_never_spawned_and_a_long_epoch_is_left():
    script = """
        import time, torch
        open("starts", "a").write("x")
        for batch in torch.utils.data.DataLoader(range(10**9), num_workers=1, multiprocessing_context="fork"):
            time.sleep(0.01)
    """
    with pytest.warns(labkit.RunWarning, match="__main__"):
        forked, spawned = labkit.sweep(
            f"{sys.executable} {write('train.py', script)}",
            start_method=["fork", "spawn"],
            read_s=0.5,
        )
    assert Path("starts").read_text() == "x"
    assert "The epoch was left after 0.5 s" in only(forked)["notes"]
    assert spawned.summary["status"][0] == "failed"


@full
def test_every_forkserver_run_waits_for_a_server_of_its_own_and_leaves_no_folder(monkeypatch):
    temporary = tempfile.TemporaryDirectory()  # A socket's path must be short.
    monkeypatch.setenv("TMPDIR", temporary.name)
    command = [sys.executable, write("train.py", TRAIN)]
    results = labkit.sweep(command, num_workers=[1], start_method=["forkserver"], repeats=2)
    servers = results.processes.query("role == 'forkserver' and in_total")
    assert servers["pid"].nunique() == len(servers) == 2
    assert list(Path(temporary.name).glob("pymp-*")) == []


@full
def test_all_ranks_of_a_generated_script_are_swept(small):
    Path("train.py").write_text(small.replace(launcher="torchrun", epochs=99).script())
    results = labkit.sweep([*torchrun(), "train.py"], num_workers=[1, 2], start_method=["fork"])
    assert results.summary[["ranks", "num_workers"]].values.tolist() == [[2, 1], [2, 2]]
    assert results.workers.groupby("run_id").size().tolist() == [2, 4]


@pytest.mark.quick
@pytest.mark.parametrize(
    ("values", "message"),
    [({"ranks": [1, 2]}, "ranks is up to your script"), ({"num_workers": [999]}, "limit of 128")],
)
def test_a_wrong_setting_is_refused_before_the_script_starts(values, message):
    with pytest.raises(ValueError, match=message):
        labkit.sweep([sys.executable, write("train.py", "open('ran', 'w')")], **values)
    assert not Path("ran").exists()


def test_a_script_that_fails_says_why():
    with pytest.raises(labkit.LabkitError, match="ZeroDivisionError at train.py:1"):
        labkit.sweep([sys.executable, write("train.py", "1 / 0")], num_workers=[1])
