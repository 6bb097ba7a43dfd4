import shutil
from pathlib import Path

import pytest
import record_gpu
import write_recording
from helpers import dataset, full

import labkit
from labkit.course import recordings
from labkit.course.names import LESSONS
from labkit.course.recordings import Request

SHOWN = {
    "start-methods": ["many-workers"],
    "reading-memory": ["module-loading"],
    "workers-on-the-gpu": ["contexts", "forked"],
    "producer-and-throughput": ["producer"],
    "sharing-a-machine": ["augmenting"],
}


@pytest.mark.parametrize("name", LESSONS)
def test_each_gpu_recording_is_of_the_experiment_that_its_lesson_asks_for(name, capsys):
    requests = record_gpu.requests(name)
    assert list(requests) == SHOWN.get(name, [])
    for step, (experiment, values) in requests.items():
        results = labkit.lesson(name).from_gpu_machine(experiment, step=step, **values)
        assert results.summary["recorded"].all()
        label = capsys.readouterr().out
        assert label.startswith("Recorded, not measured now")
        assert "NVIDIA" in label


FED = labkit.Experiment(
    launcher="warm", device="auto", feed="producer", num_workers=0, samples=5000
)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("changes", "message"),
    [({"samples": 6000}, "samples=5000, and this has 6000"), ({"ranks": [2, 3]}, "has 1 run")],
)
def test_a_gpu_recording_of_another_experiment_is_refused(changes, message):
    with pytest.raises(ValueError, match=message):
        labkit.lesson("producer-and-throughput").from_gpu_machine(FED, step="producer", **changes)


def test_a_changed_experiment_runs_for_real_and_an_unnamed_one_finds_its_recording(monkeypatch):
    monkeypatch.setenv("LABKIT_RECORDED", "1")
    lab = labkit.lesson("producer-and-throughput")
    assert lab.run(FED, step="producer").summary["recorded"].all()
    assert lab.run(FED).summary["recorded"].all()
    assert not lab.run(FED, samples=100, step="producer").summary["recorded"].any()


def test_a_recording_is_not_served_once_its_datasets_file_has_changed(small):
    lab, own = labkit.lesson("one-copy"), small.replace(dataset=dataset("return 1"))
    results = lab.run(own, step="own")
    assert Request([own]).differs_from(results) is None
    dataset("return 2")
    assert "dataset's file" in Request([own]).differs_from(results)


@pytest.mark.quick
def test_recording_without_a_gpu_leaves_the_gpus_runs_alone(monkeypatch):
    name = "workers-on-the-gpu"
    clean, real = labkit.recorded(name, step="clean"), labkit.recorded(name, "gpu")
    shutil.copytree(recordings.FOLDER / name, name)
    monkeypatch.setattr(recordings, "FOLDER", Path.cwd())
    write_recording.replace(name, {"renamed": clean})
    assert list(recordings.steps(name, "cpu")) == ["renamed"]
    assert labkit.recorded(name, "gpu").summary.equals(real.summary)


@pytest.mark.quick
def test_an_unknown_variant_or_step_is_named():
    with pytest.raises(ValueError, match="no 'gpu' recording.*'cpu'"):
        labkit.recorded("one-copy", "gpu")
    with pytest.raises(ValueError, match="Did you mean 'contexts'"):
        labkit.recorded("workers-on-the-gpu", "gpu", "context")
    assert labkit.recorded("cuda-build").value("num_workers") == 4


@full
def test_the_recorder_writes_a_step_where_its_lesson_finds_it(monkeypatch):
    record_gpu.record("producer-and-throughput", Path.cwd())
    monkeypatch.setattr(recordings, "FOLDER", Path.cwd())
    lab = labkit.lesson("producer-and-throughput")
    assert lab.from_gpu_machine(FED, step="producer").value("cuda_processes") == 3
