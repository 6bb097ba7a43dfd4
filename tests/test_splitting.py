import pytest
from helpers import full, only, problems

import labkit
from labkit.measure.tables.syncing import syncing
from labkit.measure.tables.trace import Trace
from labkit.probe.loader.samples import MAX_IDS, SampleLog


@pytest.mark.parametrize("dataset", ["arrays", "stream"])
def test_without_a_split_every_rank_reads_everything_and_has_the_same_loss(small, dataset):
    results = labkit.run(small, split="none", samples=60, batch_size=10, dataset=dataset)
    assert set(results.samples["sample_id"].value_counts()) == {4 if dataset == "stream" else 2}
    assert results.epochs["loss"].nunique() == 1
    assert list(problems(results)["code"]) == ["duplicate-samples"]


@pytest.mark.first_case_only
@pytest.mark.parametrize(
    ("split", "dataset", "samples"),
    [
        ("sampler", "arrays", 60),
        ("slice", "arrays", 61),
        ("scatter", "dicts", 61),
        ("sampler", "stream", 81),
    ],
)
def test_each_split_reads_every_sample_once(small, split, dataset, samples):
    results = labkit.run(
        small, split=split, samples=samples, batch_size=10, dataset=dataset, epochs=2
    )
    assert only(results)["worker_uss_mib"] > 0
    for _, read in results.samples.groupby("epoch"):
        assert sorted(read["sample_id"]) == list(range(samples))
        assert len(read.groupby(["rank", "worker"])) == 4
    assert results.findings.empty
    assert results.epochs.query("epoch == 1")["weights"].nunique() == 1


def test_a_hold_is_taken_off_a_step_whose_collectives_are_not_timed(small):
    """With `join`, a step has three collectives. Those of step 746 fall in a gap in the timing."""
    results = labkit.run(small, split="slice", samples=1491, batch_size=1, num_workers=0)
    (run,) = results.runs
    first, second = [event["t"] for event in run.events if event["event"] == "hold"]
    began = min(event["began"] for event in run.events if event["event"] == "iter")
    assert second - first > 1.5
    assert results.epochs["seconds"].max() < second - began - 1.5


@pytest.mark.parametrize("settings", [{"split": "slice"}, {"dataset": "stream"}], ids=str)
def test_a_wait_for_a_rank_that_labkit_holds_is_in_no_figure(small, settings):
    """Rank 1 runs out first, and is held for 2 s. Rank 0 cannot finish its last step without it."""
    results = labkit.run(small, samples=81, batch_size=10, epochs=3, **settings)
    (run,) = results.runs
    holds = [event for event in run.events if event["event"] == "hold"]
    stalled_s = sum(
        abs(one["t"] - other["t"]) for one, other in zip(holds[::2], holds[1::2], strict=True)
    )
    elapsed_s = holds[-1]["t"] - min(e["t"] for e in run.events if e["event"] == "loader")
    assert stalled_s > 3
    timed_s = results.epochs.groupby("rank")["seconds"].sum().max()
    assert timed_s < elapsed_s - stalled_s / 2
    assert results.findings.empty
    timed = syncing(Trace(run))
    assert timed.seconds < timed_s * 1.1
    assert max(map(timed.wait_s, timed.meetings[0].calls)) < timed.seconds


@pytest.mark.parametrize("launcher", ["warm", pytest.param("spawn", marks=full)])
def test_steps_are_not_paired_across_the_point_at_which_a_rank_ran_out(small, launcher):
    """Rank 1 has three batches and rank 0 has four, so their fourth backward passes never meet."""
    settings = {"samples": 61, "batch_size": 10, "epochs": 2, "num_workers": 0}
    (run,) = labkit.run(small, launcher=launcher, split="slice", **settings).runs
    names = [call.name for m in syncing(Trace(run)).meetings for call in m.calls.values()]
    assert names.count("backward") == 3 * 2


def test_padding_is_a_note_and_a_frozen_order_a_problem(small):
    results = labkit.run(small, samples=61, epochs=2, set_epoch=False)
    found = dict(results.findings[["code", "severity"]].values)
    assert found == {"same-order-every-epoch": "problem", "padded-samples": "note"}


def test_a_large_epoch_is_thinned_and_overlap_still_shows(small):
    results = labkit.run(small, split="none", samples=70_000, batch_size=5000, dataset="flat")
    assert set(results.samples["stride"]) == {7}
    assert "About 70,000 of the 70,000" in problems(results)["message"][0]


@pytest.mark.quick
def test_the_sample_log_stays_bounded():
    log = SampleLog(keep_ids=True)
    for start in range(0, 10_000_000, 10_000):
        log.add([range(start, start + 10_000)], workers=[1])
    assert MAX_IDS / 7 < len(log.rows) / 2 <= MAX_IDS
    assert list(log.rows[:4]) == [0, 1, log.stride, 1]
