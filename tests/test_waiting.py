"""The wait for data, the lines behind it, the photos, and the forecast from a watched run."""

import json
import sys

import pytest
from helpers import CASES, FIXTURES, full, only, problems, write
from known_cases import saved_file
from matplotlib.figure import Figure

import labkit


@pytest.mark.quick
def test_the_resnets_that_starved_a_real_gpu_are_named_and_the_large_one_is_not():
    runs = labkit.load(FIXTURES / "gpu/photos.zip")
    for about in json.loads((FIXTURES / "gpu/photos.json").read_text()):
        named = "loader-bottleneck" in set(problems(runs.where(run_id=about["run_id"]))["code"])
        flags = about["flags"].split()
        assert named == (int(flags[1]) <= 4 and "--replay" not in flags), flags


@pytest.mark.alone
def test_wait_share_agrees_with_the_scripts_own_timer(capfd):
    results = labkit.watch([sys.executable, CASES / "slow_storage.py"])
    own = float(capfd.readouterr().out.split()[-1])
    assert only(results)["wait_share"] == pytest.approx(own, abs=0.05)
    assert results.lines["where"][0].endswith("slow_storage.py:14")


SCRIPT = """
    import gc, sys, time
    from torch.utils.data import DataLoader

    def spin(seconds):
        until = time.perf_counter() + seconds
        while time.perf_counter() < until: pass

    class Blur:
        def __call__(self, index):
            time.sleep(0.012)

    def collate(samples):
        time.sleep(0.006)

    class Data:
        def __len__(self):
            return 160 * max(1, WORKERS)  # Well over 2 s of waiting, even on a busy machine.
        def __getitem__(self, index):
            spin(0.012)
            return Blur()(index)

    usual = sys.getswitchinterval()
    for _ in DataLoader(Data(), collate_fn=collate, num_workers=WORKERS):
        pass
    time.sleep(0.1)
    assert gc.isenabled() and sys.getswitchinterval() == usual
"""


@pytest.mark.saved
@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=full)])
def test_lines_get_their_shares_and_a_loop_that_only_reads_gets_a_note(workers):
    results = labkit.watch(
        [sys.executable, write("read.py", SCRIPT.replace("WORKERS", str(workers)))]
    )
    only(results)
    shares = results.lines.groupby("function")["share"].sum()
    for function, share in {"spin": 0.4, "Blur.__call__": 0.4, "collate": 0.2}.items():
        assert shares[function] == pytest.approx(share, abs=0.15)
    (finding,) = results.findings.itertuples()
    assert (finding.code, finding.severity) == ("loader-bottleneck", "note")


def test_a_dropped_iterator_ends_its_workers_at_once():
    """The script asserts that. The probe must keep no frame of it alive."""
    only(labkit.watch([sys.executable, CASES / "new_iterators.py"]))


@pytest.mark.quick
def test_the_picture_of_steps_has_a_row_for_each_worker():
    ax = labkit.plot.steps(labkit.load(saved_file("rare_giants")), Figure().add_subplot())
    assert [name.get_text() for name in ax.get_yticklabels()] == [
        "rank 0, training",
        "worker 0",
        "worker 1",
    ]
    waits = ax.collections[0].get_paths()
    assert len(waits) == 24
    assert max(path.get_extents().width for path in waits) == pytest.approx(0.55, abs=0.1)


def test_one_producer_feeds_photos_to_two_ranks(small):
    fed = small.replace(dataset="photos", feed="producer", num_workers=0, samples=64, batch_size=8)
    run = labkit.run(fed, device="stand-in")
    assert only(run)["cuda_processes"] == 3
    assert list(run.epochs.query("role == 'rank'")["samples"]) == [32, 32]


@pytest.mark.alone
def test_the_photos_are_made_once_and_train_a_cnn_on_two_ranks(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    photos = labkit.Experiment(launcher="warm", dataset="photos", samples=64, batch_size=8)
    run = labkit.run(photos, num_workers=1)
    only(run)
    assert run.epochs["weights"].nunique() == 1
    assert sorted(run.samples["sample_id"]) == list(range(64))
    made = {file: file.stat().st_mtime_ns for file in tmp_path.rglob("*.jpg")}
    remote = labkit.run(photos, ranks=1, num_workers=0, latency_s=0.05, sleep_s=0.1, read_s=1)
    assert remote.lines["share"][0] > 0.6
    assert 0.7 < remote.value("wait_share") < 0.95
    assert remote.epochs["batches"][0] < 8
    assert remote.value("total_pss_mib") > 0
    assert len(made) == 128
    assert made == {file: file.stat().st_mtime_ns for file in tmp_path.rglob("*.jpg")}


GROWN = """
    import sys, time, torch

    class Data:
        def __len__(self):
            return 60
        def __getitem__(self, index):
            self.cache = getattr(self, "cache", None) or b"x" * 2**26
            return torch.ones(1).expand(2**22)

    workers, depth = map(int, sys.argv[1:])
    for _ in torch.utils.data.DataLoader(Data(), num_workers=workers, prefetch_factor=depth or None):
        time.sleep(0.07)
"""


@full
def test_a_watched_run_forecasts_the_peak_with_other_workers_and_prefetch():
    script = write("grown.py", GROWN)
    small, large = (labkit.watch([sys.executable, script, *given]) for given in ("21", "55"))
    forecast = labkit.forecast(small, num_workers=5, prefetch_factor=5)
    assert forecast["peak_mib"] == pytest.approx(large.value("peak_mib"), rel=0.15)
    assert large.value("peak_mib") > 2 * small.value("peak_mib")


@pytest.mark.quick
def test_a_forecast_from_a_run_says_whether_it_fits_and_what_it_cannot_know():
    watched = labkit.load(saved_file("deep_queues", "--fixed"))
    same, large = labkit.forecast(watched), labkit.forecast(watched, ranks=64, num_workers=16)
    assert same["total_pss_mib"] == pytest.approx(watched.value("total_pss_mib"), rel=0.1)
    assert large["queued_mib"] == 64 * (16 * 2 + 1) * 8
    assert "Its peak fits" in repr(same)
    assert "does not fit" in large["extrapolated"]
    with pytest.raises(ValueError, match="had no workers"):
        labkit.forecast(labkit.load(saved_file("slow_storage")), num_workers=4)
    with pytest.raises(ValueError, match="whole number"):
        labkit.forecast(watched, ranks=0)
