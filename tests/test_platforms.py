"""The branches for other systems, as far as Linux can run them."""

import re
import subprocess
from pathlib import Path

import nbformat
import pandas as pd
import pytest
from helpers import LABKIT, call, full, only
from imitate import SYSTEMS, python_of
from lesson_source import STEMS, make
from test_course import shown, tagged, verdict

import labkit
from labkit.course.launchers import adapt
from labkit.measure import host
from labkit.measure.host import gpu, linux, machine
from labkit.measure.host.macos import MacOS
from labkit.measure.host.windows import Windows
from labkit.plot.embedding import block


def pretend(monkeypatch, name):
    machine.describe()
    system = {"Windows": Windows, "macOS": MacOS}[name]()
    system.job_variables = system.own_session = {}
    monkeypatch.setattr(host, "system", system)


def test_doctor_covers_each_topic():
    lines = call([*LABKIT, "doctor"]).stdout
    for topic in ("start methods", "gloo", "PSS and USS", "memory", "open files", "widgets"):
        assert f"ok  {topic}" in lines
    assert "GPU" in lines


@pytest.mark.quick
def test_windows_refuses_fork_and_a_lesson_falls_back_under_a_label(monkeypatch, capsys):
    pretend(monkeypatch, "Windows")
    experiment = labkit.Experiment(ranks=2, num_workers=2, samples=20_000, launcher="warm")
    assert adapt(experiment).launcher == "spawn"
    with pytest.raises(ValueError, match="does not exist on Windows.*labkit.recorded"):
        labkit.run(start_method="fork")
    results = labkit.lesson("start-here").sweep(
        experiment, num_workers=[0, 1, 2], start_method=["fork", "spawn"]
    )
    assert list(results.summary["recorded"]) == [True] * 6
    assert "Recorded, not measured now" in capsys.readouterr().out


@pytest.mark.first_case_only
def test_without_pss_every_process_has_a_uss_and_the_job_has_their_sum(imitated):
    system, python = imitated
    options = ["--launcher=python", "--workers=1", "--samples=2000", "--out=runs"]
    printed = call([python, "-m", "labkit", "run", *options]).stdout
    results = labkit.load("runs")
    row = only(results)
    assert row["start_method_used"] == "spawn"
    assert row["worker_rss_mib"] / 3 < row["worker_uss_mib"] < row["worker_rss_mib"]
    assert (
        row["worker_uss_mib"] + row["rank_uss_mib"] <= row["total_uss_mib"] < row["total_rss_mib"]
    )
    assert f"{row['total_uss_mib']:,.0f}" in printed.splitlines()[1]
    assert results.memory.query("role == 'rank'")["uss_mib"].count() > 2
    assert pd.isna(row["total_pss_mib"])
    assert results.why_missing("total_pss_mib") == f"{system} does not report it"
    assert "Sum of USS" in block(labkit.plot.job_memory, results).html()


@pytest.mark.first_case_only
@pytest.mark.parametrize(
    ("line", "method"),
    [
        ("DataLoader([0], num_workers=1, multiprocessing_context='fork')", "fork"),
        ("multiprocessing.set_start_method('forkserver')", "forkserver"),
    ],
)
def test_a_script_that_asks_windows_for_fork_is_told_what_to_use(line, method):
    imports = "import multiprocessing\nfrom torch.utils.data import DataLoader\n"
    Path("train.py").write_text(imports + line)
    with python_of("Windows") as python:
        command = [python, "-m", "labkit", "watch", "--out=runs", "train.py"]
        assert subprocess.run(command, capture_output=True).returncode == 1
    wanted = f"ValueError at train.py:3: this system has no {method}. Use the start method 'spawn'"
    assert list(labkit.load("runs").summary["error"]) == [wanted]


def test_a_kernel_that_hides_sharing_gives_no_false_figures(monkeypatch, small, tmp_path):
    machine.describe()
    monkeypatch.setattr(linux, "PROC", tmp_path)
    results = labkit.run(small)
    assert only(results)[["worker_uss_mib", "worker_pss_mib", "total_pss_mib"]].isna().all()
    assert "gVisor" in results.why_missing("worker_uss_mib")
    assert "NO  PSS and USS" in repr(labkit.doctor())
    assert "Not checked on this machine" in labkit.lesson(6).check("job-cost", len).message


@pytest.mark.quick
def test_doctor_says_when_torch_brought_cuda_for_no_gpu(monkeypatch):
    monkeypatch.setattr(machine, "torch_has_cuda", lambda: True)
    monkeypatch.setattr(gpu, "why_no_cuda", lambda: "there is no NVIDIA driver")
    assert "LABKIT_CPU_TORCH=1" in repr(labkit.doctor())


@pytest.fixture(scope="module", params=SYSTEMS)
def imitated(request):
    with python_of(request.param) as python:
        yield request.param, python


@full
@pytest.mark.long
@pytest.mark.parametrize("stem", STEMS)
def test_a_lesson_runs_and_its_exercises_are_checked_live(imitated, stem):
    system, python = imitated
    nbformat.write(make(stem, "trial"), "lesson.ipynb")
    command = [python, "-m", "nbconvert", "--execute", "--inplace", "lesson.ipynb"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    notebook = nbformat.read("lesson.ipynb", 4)
    for cell in tagged(notebook, "check-solution"):
        assert verdict(cell).startswith("Passed."), shown(cell)
    for cell in tagged(notebook, "check-exercise") + tagged(notebook, "check-wrong"):
        assert verdict(cell).startswith("Not yet."), shown(cell)
    for cell in (cell for cell in notebook.cells if cell.cell_type == "code"):
        assert not re.search(r"\bnan\b|probe failed", shown(cell)), shown(cell)
        live = re.search(r'step="(spawned.*|ranks|in-workers|more-workers)"', cell.source)
        assert not (live and "Recorded, not" in shown(cell)), cell.source
