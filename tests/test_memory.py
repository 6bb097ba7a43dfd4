import mmap
import os
import re
from pathlib import Path

import pytest
from helpers import full, only, problems

import labkit
from labkit.measure.host import memory


@pytest.mark.quick
@pytest.mark.linux("it reads /proc")
def test_a_mapped_file_raises_uss_but_only_a_copy_raises_private_anonymous_memory():
    Path("data").write_bytes(b"x" * 64 * 2**20)
    _, _, uss, anonymous = memory.read(os.getpid(), {}).figures
    with open("data", "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY) as mapped:
        assert mapped.find(b"y") == -1
        read = memory.read(os.getpid(), {}).figures
        assert ("mapped files", "data", 64, 64) in memory.components(memory.smaps(os.getpid()))
        mapped[::4096] = bytes(len(mapped) // 4096)
        written = memory.read(os.getpid(), {}).figures
    assert read[2] - uss == pytest.approx(64, abs=8)
    assert read[3] - anonymous == pytest.approx(0, abs=8)
    assert written[3] - anonymous == pytest.approx(64, abs=8)


@pytest.mark.quick
def test_a_vanished_process_is_none():
    assert memory.read(2**22 + 1, {}) is None


def test_components_and_stages_add_up(small):
    results = labkit.run(small, launcher="python", start_method="fork")
    assert results.components["pss_mib"].sum() == pytest.approx(
        only(results)["total_pss_mib"], rel=0.03
    )
    assert "libtorch_cpu.so" in set(results.components["name"])
    stages = results.stages.query("role == 'rank'").set_index("stage")["added_mib"]
    assert list(stages.index) == [
        "Python",
        "import torch",
        "model",
        "optimizer",
        "dataset",
        "training",
    ]
    assert stages.sum() == pytest.approx(only(results)["rank_rss_mib"], rel=0.03)


def test_forked_workers_copy_a_list_and_not_a_shared_list(small):
    job = small.replace(ranks=1, samples=40_000, batch_size=1000)
    dicts, shared = labkit.sweep(job, dataset=["dicts", "shared"], progress=False)
    assert only(dicts)["worker_private_anon_mib"] > 3 * only(shared)["worker_private_anon_mib"]
    assert list(dicts.epochs["loss"]) == list(shared.epochs["loss"])
    assert list(problems(dicts)["where"]) == ["dataset.annotations"]
    assert problems(shared).empty


def test_the_corpus_layouts_hold_the_same_samples(small):
    results = labkit.sweep(small, dataset=["arrays", "flat", "tensor", "strings"], progress=False)
    losses = list(results.epochs.query("rank == 0")["loss"])
    assert losses[0] == losses[1] == losses[2] != losses[3]


def test_freezing_stops_the_collector_from_copying(small):
    collect, freeze = labkit.sweep(small, garbage=["collect", "freeze"], progress=False)
    assert only(collect)["worker_uss_mib"] > 2 * only(freeze)["worker_uss_mib"]


@pytest.mark.parametrize(
    "launcher", ["warm", pytest.param("torchrun", marks=full), pytest.param("spawn", marks=full)]
)
def test_ranks_and_spawned_workers_hold_one_copy_of_a_shared_list(small, launcher):
    results = labkit.run(
        small,
        dataset="shared",
        launcher=launcher,
        samples=20_000,
        start_method="spawn",
        num_workers=1,
    )
    assert only(results)["pickle_bytes"] < 5000
    mapped = results.components.query("name == 'annotations'")
    assert mapped["rss_mib"].sum() > 1.5 * mapped["pss_mib"].sum()
    assert mapped["pss_mib"].sum() == pytest.approx(20_000 * 600 / 2**20, rel=0.15)


@full
def test_a_forecast_runs_only_small_pilots_and_says_what_it_extrapolates(small):
    pilots = []

    def run(plan):
        pilots.append(plan)
        return labkit.run(plan)

    large = small.replace(ranks=64, num_workers=16, samples=400_000, dataset="dicts")
    forecast = labkit.forecast(large, run=run)
    assert all(p.samples <= 40_000 and p.num_workers <= 2 and p.ranks <= 2 for p in pilots)
    assert forecast["total_pss_mib"] > 64 * 400_000 * 2000 / 2**20
    assert "64 ranks × (" in repr(forecast)
    assert float(re.search(r"([\d.]+) s to fork a larger", forecast["time_formula"])[1]) > 0
    assert "1088 processes" in forecast["extrapolated"]


def test_a_real_run_falls_in_the_forecasts_range_and_the_pilot_does_not(small):
    job = small.replace(num_workers=3, samples=100_000, batch_size=1000, dataset="dicts")
    forecast = labkit.forecast(job)
    low, high = forecast["total_pss_low_mib"], forecast["total_pss_high_mib"]
    assert labkit.last_results().value("total_pss_mib") < low
    assert low < labkit.run(job).value("total_pss_mib") < high < 2 * low
