"""Scripts whose right figures are known, under `watch`."""

import re
import sys
from pathlib import Path

import pytest
from helpers import ROOT, dataset, full, only, problems, torchrun, write

import labkit
from labkit.errors import RunWarning

TRUTHS = ROOT / "tests/truths"


def watch(source, *arguments, **options):
    return labkit.watch([sys.executable, write("job.py", source), *arguments], **options)


def legend(picture, results):
    from matplotlib.figure import Figure

    ax = picture(results, ax=Figure().add_subplot())
    return " | ".join(text.get_text() for text in ax.get_legend().get_texts())


@pytest.mark.alone
def test_the_peak_has_the_queued_batches_and_stands_beside_its_limit(capfd, monkeypatch):
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "4000")
    results = labkit.watch([sys.executable, TRUTHS / "queued_batches.py"], seconds=15)
    truth = float(re.search(r"peak_mib (\d+)", capfd.readouterr().out)[1])
    row = results.summary.iloc[0]
    assert row["peak_mib"] == pytest.approx(truth, rel=0.1)
    # Twelve batches wait and one is in use. For a moment the rank also holds the one before.
    assert 12 * 73.5 <= row["queued_mib"] <= 14 * 73.6
    assert row["total_pss_mib"] < 0.6 * row["peak_mib"]
    assert row["worker_uss_mib"] > 0
    assert f"is {row['peak_mib'] / 4000:.0%} of Slurm's limit of 4,000 MiB" in repr(results)
    assert "queued batches" in legend(labkit.plot.job_memory, results)
    assert "never read" not in legend(labkit.plot.samples, results)


@full
@pytest.mark.parametrize("strategy", ["file_descriptor", "file_system"])
def test_a_dataset_in_shared_memory_is_counted_once_and_is_no_batch(strategy):
    source = """
        import sys, time, torch
        torch.multiprocessing.set_sharing_strategy(sys.argv[1])
        rows = torch.empty(50, 2**20).share_memory_().fill_(1)
        for _ in torch.utils.data.DataLoader(rows, num_workers=1, multiprocessing_context="fork"):
            time.sleep(0.03)
        """
    row = only(watch(source, strategy))
    assert row["queued_mib"] <= 4 * 4.1
    assert row["peak_mib"] == pytest.approx(row["total_pss_mib"], rel=0.1)


def test_the_memory_guard_counts_queued_batches(small, monkeypatch):
    monkeypatch.setenv("LABKIT_MEMORY_MIB", "700")
    queue = "self.queue = torch.multiprocessing.Queue()"
    own = dataset("self.queue.put(torch.ones(2**22)); time.sleep(0.05); return 0", init=queue)
    with pytest.warns(RunWarning, match="grew past its limit of 700 MiB"):
        results = labkit.run(small, dataset=own, ranks=1, num_workers=0, samples=100, timeout_s=30)
    assert results.memory["pss_mib"].max() < 500


@full
def test_a_forecasts_queue_is_that_of_a_real_run(small):
    job = small.replace(
        ranks=1, dataset="flat", samples=200_000, batch_size=10_000, model_width=512
    )
    forecast = labkit.forecast(job)
    assert forecast["peak_mib"] == forecast["total_pss_mib"] + forecast["queued_mib"]
    fullest = max(sample["queued"] for sample in labkit.run(job).runs[0].memory)
    assert 0.7 < fullest / forecast["queued_mib"] < 1.3


GROWS = """
    import torch

    class Growing:
        kept = []
        def __len__(self):
            return 10
        def __getitem__(self, index):
            self.kept.append(b"x" * 2**20)
            return index

    loader = torch.utils.data.DataLoader(
        Growing(), num_workers=1, persistent_workers=True, multiprocessing_context="fork"
    )
    for _ in range(20):
        list(loader)
    left_open = iter(torch.utils.data.DataLoader(range(99), num_workers=1))
    next(left_open), next(left_open)
"""


def test_a_long_run_shows_its_latest_memory_and_iterators_may_live_until_python_exits():
    results = watch(GROWS)
    assert 200 < only(results)["worker_private_anon_mib"] < 260
    assert results.epochs["ended"].all()


def test_processes_without_a_loader_get_their_memory_table():
    child = [sys.executable, "-c", "import time; kept = b'x' * 2**27; time.sleep(1.5)"]
    results = watch(f"import subprocess; subprocess.run({child})")
    assert 128 < only(results)["total_pss_mib"] < 170
    assert results.processes["in_total"].sum() == 2
    assert "USS" in repr(results)


@pytest.mark.saved
def test_throughput_counts_the_samples_that_were_delivered():
    results = labkit.watch([sys.executable, TRUTHS / "early_break.py"])
    assert list(results.epochs["samples"]) == [len(results.samples)] == [2000]
    assert only(results)["samples_per_s"] == pytest.approx(100 * only(results)["steps_per_s"])
    assert only(results)["samples_per_s"] <= 501  # Each step sleeps for 0.2 s or more.


def test_a_look_at_one_batch_is_not_an_epoch():
    results = labkit.watch([sys.executable, TRUTHS / "peek.py"])
    assert results.epochs[["epoch", "samples"]].values.tolist() == [[n, 2048] for n in range(3)]
    assert "never read: 0" in legend(labkit.plot.samples, results)


@pytest.mark.saved
def test_loaders_from_one_line_are_told_apart():
    results = labkit.watch([*torchrun(), TRUTHS / "rebuilt_loaders.py"])
    assert list(results.table("loaders").query("rank == 0")["length"]) == [2000, 1200, 400]
    assert results.findings.empty


@full
def test_a_finding_quotes_the_worst_loader_of_a_line_and_one_rank_may_look_first():
    source = """
        import os, torch
        from torch.utils.data import DataLoader, TensorDataset
        rank = int(os.fork() == 0)
        torch.distributed.init_process_group("gloo", f"file://{os.getcwd()}/s", rank=rank, world_size=2)
        for length in (400, 2000, 1200):
            loader = DataLoader(TensorDataset(torch.arange(length)), 20)
            rank or next(iter(loader))
            list(loader)
        torch.distributed.barrier()
        """
    (message,) = problems(watch(source))["message"]
    assert message.startswith("2,000 of the 2,000 samples read in epoch 0")


IDLE_WORKER = """
    import time
    from pathlib import Path
    from torch.utils.data import DataLoader, IterableDataset, get_worker_info

    class OneShard(IterableDataset):
        def __iter__(self):
            if get_worker_info().id == 1:
                yield from range(5)

    given = [time.time() for _ in DataLoader(OneShard(), num_workers=2)]
    Path("first").write_text(str(given[0]))
"""


def test_a_reading_of_memory_before_the_first_batch_does_not_delay_it():
    results = watch(IDLE_WORKER)
    (run,) = results.runs
    latest = {event["event"]: event for event in run.events}
    held_s = latest["epoch"]["held_s"]
    with_the_reading_s = float(Path("first").read_text()) - latest["iter"]["began"]
    assert held_s > 0
    assert only(results)["first_batch_s"] <= with_the_reading_s - held_s
