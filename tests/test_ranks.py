"""Ranks that wait for each other: the figure, the findings and the picture."""

import json
import sys
import types
from pathlib import Path

import pytest
from helpers import CASES, busy_machine, call, full, only, problems, torchrun
from known_cases import saved_file

import labkit
from labkit.diagnose.findings import Evidence, bottleneck
from labkit.measure.tables import contexts
from labkit.plot import alt_text, style
from labkit.probe.detectors.ranks import timing


def watch(way):
    return labkit.watch([*torchrun(), CASES / "lockstep.py", way], seconds=120)


@pytest.mark.alone
@pytest.mark.parametrize(
    "way",
    [
        "returns at once",
        *(pytest.param(way, marks=full) for way in ("ddp", "buffers", "no_sync", "runs ahead")),
    ],
)
def test_the_wait_for_a_slow_rank_is_what_the_scripts_own_timer_says(way):
    results = watch(way)
    own = max(json.loads(file.read_text()) for file in Path().glob("share-*"))
    print(way, only(results)["sync_share"], own)
    assert only(results)["sync_share"] == pytest.approx(own, abs=0.05)
    assert own > 0.5
    (found,) = problems(results).itertuples()
    assert found.code == "slow-rank"
    assert "waited for rank 0" in found.message
    assert "(write_a_summary)" in found.message


@pytest.mark.saved
@pytest.mark.parametrize(
    ("way", "words", "others"),
    [
        ("slow disk", "waited for rank 1", ["loader-bottleneck"]),
        ("by turns", "whichever has the largest batch", []),
    ],
)
def test_a_slow_loader_and_larger_batches_are_named(way, words, others):
    found = problems(watch(way)).set_index("code")
    assert sorted(found.index) == [*others, "slow-rank"]
    assert words in found.loc["slow-rank", "message"]
    assert ("waits for its loader" in found.loc["slow-rank", "message"]) == (way == "slow disk")


@full
def test_balanced_ranks_are_not_blamed_on_a_busy_machine():
    with busy_machine():
        results = watch("balanced")
    assert only(results)["busy"]
    assert "slow-rank" not in set(results.findings["code"])


@full
def test_compiled_ranks_get_the_same_graphs_and_losses_as_without_labkit():
    assert call([*torchrun(), CASES / "compiled.py"]).returncode == 0
    alone = Path("result-0").read_text()
    for name in ("result-0", "store", "rendezvous"):
        Path(name).unlink(missing_ok=True)
    results = labkit.watch([*torchrun(), CASES / "compiled.py"], seconds=120)
    assert (only(results)["status"], Path("result-0").read_text()) == ("ok", alone)


def test_a_spinning_hang_is_still_found_after_the_watchdog_has_aborted_the_job():
    results = watch("aborted")
    (found,) = problems(results).itertuples()
    line = (CASES / "lockstep.py").read_text().splitlines()[int(found.where.rpartition(":")[2]) - 1]
    assert (found.code, "group=metrics" in line) == ("hang", True)
    assert found.message.count("at step 21.") == 2  # Rank 1 takes more steps once rank 0 has died.
    assert "the run hung, and then failed" in repr(results)


@pytest.mark.quick
def test_larger_batches_promise_only_what_sharing_them_out_would_give():
    before, after = (
        labkit.load(saved_file("long_answers_on_one_rank", *x)) for x in ([], ["--fixed"])
    )
    promised = float(problems(before)["message"].str.extract(r"up to ([\d.]+) times").iloc[0, 0])
    real = after.value("samples_per_s") / before.value("samples_per_s")
    assert promised == pytest.approx(real, rel=0.15)


@pytest.mark.quick
def test_a_gpu_that_waits_in_nccl_does_not_excuse_a_starved_job(monkeypatch):
    evidence = Evidence(labkit.load(saved_file("stalls_in_turn"))._runs[0].trace)
    monkeypatch.setattr(contexts, "least_busy_share", lambda _: 0.95)
    (found,) = bottleneck.loader_bottleneck(evidence)
    assert found.problem


@pytest.mark.quick
def test_the_calls_that_are_timed_stand_for_all_and_stay_few():
    for calls in (2**11, 2**15, 2**20):
        weights = list(map(timing.stands_for, range(calls)))
        assert sum(weights) == calls
    assert sum(map(bool, weights)) < 12_000


@pytest.mark.quick
def test_on_a_gpu_a_collective_is_timed_by_events_that_are_never_waited_for(monkeypatch):
    """The stand-in has no `synchronize`, and its GPU runs behind the host."""
    gpu = types.SimpleNamespace(reached=0, times=iter([0.0, 30.0, 50.0, 51.0]))

    class Event:
        def __init__(self, enable_timing):
            self.at = None

        def record(self, stream):
            self.at = next(gpu.times)

        def query(self):
            return self.at <= gpu.reached

        def elapsed_time(self, later):
            assert later.query()
            return later.at - self.at

    cuda = types.SimpleNamespace(
        Event=Event,
        current_stream=lambda device: "stream",
        is_initialized=lambda: True,
        is_current_stream_capturing=lambda: False,
    )
    emitted = []
    monkeypatch.setitem(sys.modules, "torch", types.SimpleNamespace(cuda=cuda))
    monkeypatch.setattr(timing, "emit", emitted.append)
    monkeypatch.setattr(timing.sampler, "start", lambda: None)
    monkeypatch.setattr(timing.atexit, "register", lambda _: None)
    timer = timing.Timer()
    for _ in range(2):
        timer.end(timer.begin("backward", types.SimpleNamespace(type="cuda")))
    assert emitted == []
    for gpu.reached in (40, 60):
        timer.report()
    assert [(e.first, [call.seconds for call in e.calls]) for e in emitted] == [
        (0, [0.03]),
        (1, [0.001]),
    ]
    cuda.is_current_stream_capturing = lambda: True
    assert timer.begin("backward", types.SimpleNamespace(type="cuda")) is None


@pytest.mark.quick
def test_the_picture_gives_each_ranks_shares():
    results = labkit.load(saved_file("slow_rank"))
    words = alt_text.words(style.private_figure(labkit.plot.ranks, results, style.SIZE))
    assert f"rank 1: for data: 0% for ranks: {results.value('sync_share'):.0%}" in words
    assert "rank 0: for data: 0% for ranks: 0%" in words


@pytest.mark.quick
def test_one_rank_and_an_older_run_say_why_they_have_no_figure():
    assert (
        labkit.load(saved_file("hf_one_shard")).why_missing("sync_share")
        == "there is only one rank"
    )
    older = labkit.load(saved_file("same_samples"))
    assert "before labkit measured it" in older.why_missing("sync_share")
    assert {"slow-rank", "validation-leak"} <= older.unchecked().keys()
