"""The branches for other systems, as far as Linux can run them."""

import pandas as pd
import pytest
from helpers import LABKIT, call, only

import labkit
from labkit import host
from labkit.course.launchers import adapt
from labkit.host import linux, machine
from labkit.host.macos import MacOS
from labkit.host.windows import Windows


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
    verdict = labkit.lesson("one-copy").check("job-cost", len)
    assert "Not checked on this machine" in verdict.message


@pytest.mark.parametrize("system", ["macOS", "Windows"])
def test_without_pss_uss_is_still_measured_and_the_rest_is_labelled(monkeypatch, small, system):
    pretend(monkeypatch, system)
    results = labkit.run(small, launcher="python", num_workers=1)
    assert 0 < only(results)["worker_uss_mib"] < only(results)["worker_rss_mib"]
    assert pd.isna(only(results)["total_pss_mib"])
    assert results.why_missing("total_pss_mib") == f"{system} does not report it"


def test_a_kernel_that_hides_sharing_gives_no_false_figures(monkeypatch, small, tmp_path):
    machine.describe()
    monkeypatch.setattr(linux, "PROC", tmp_path)
    results = labkit.run(small)
    assert only(results)[["worker_uss_mib", "worker_pss_mib", "total_pss_mib"]].isna().all()
    assert "gVisor" in results.why_missing("worker_uss_mib")
    assert "NO  PSS and USS" in repr(labkit.doctor())
