import multiprocessing
import warnings

import pandas as pd
import pytest
from helpers import dataset, full, listening_addresses, only, problems, python

import labkit
from labkit.errors import RunWarning
from labkit.measure.tables.columns import PHASES

DEFAULT = multiprocessing.get_all_start_methods()[0]


@pytest.mark.parametrize(
    ("launcher", "ranks", "method"),
    [("spawn", 2, "spawn"), ("torchrun", 2, DEFAULT), ("python", 1, DEFAULT), ("warm", 2, "fork")],
)
def test_each_launcher_trains_on_loopback_with_its_own_default_method(
    small, launcher, ranks, method
):
    with listening_addresses() as addresses:
        results = labkit.run(small, launcher=launcher, num_workers=1, batch_size=10)
    row = only(results)
    assert (row["ranks"], row["start_method_used"]) == (ranks, method)
    assert addresses == (set() if launcher == "python" else {"127.0.0.1"})
    roles = results.processes["role"].value_counts()
    assert (roles["rank"], roles["worker"], roles.get("launcher", 0)) == (ranks, ranks, ranks - 1)
    assert sorted(results.workers["rank"]) == list(range(ranks))
    assert 0 < row["iter_s"] <= row["first_batch_s"]
    assert 0 < row["worker_private_anon_mib"] <= row["worker_uss_mib"] < row["worker_pss_mib"]
    assert row["worker_pss_mib"] < row["worker_rss_mib"]
    assert ("Warm launcher" in row["notes"]) == (launcher == "warm")
    assert results.epochs["weights"].nunique() == 1
    assert results.epochs["loss"].nunique() == ranks


@full
def test_a_worker_without_a_batch_is_measured_only_after_its_imports(small):
    results = labkit.run(small, ranks=1, num_workers=2, start_method="spawn", samples=5)
    workers = results.processes.query("role == 'worker'")
    assert list(workers["measured"]) == ["end of epoch"] * 2
    assert workers["uss_mib"].min() > 0.9 * workers["uss_mib"].max() > 50
    assert results.workers["first_fetch_s"].isna().sum() == 1


@full
def test_a_large_pickle_starts_workers_one_by_one_and_the_phases_add_up(small):
    results = labkit.run(small, ranks=1, num_workers=2, start_method="spawn", samples=5000)
    first, second = results.workers.to_dict("records")
    assert first["pickle_bytes"] > 5000 * 10 * 8
    assert second["began_s"] > first["import_s"] > 0
    fetched = first["began_s"] + sum(first[phase] for phase in PHASES)
    assert second["began_s"] + second["import_s"] < fetched <= only(results)["first_batch_s"] + 0.5
    assert only(results)["shutdown_s"] > 0


@full
def test_preloading_moves_torch_into_the_forkserver(small):
    base = small.replace(ranks=1, num_workers=1, start_method="forkserver")
    plain, preloaded = labkit.sweep(base, preload_torch=[False, True], progress=False)
    assert only(preloaded)["worker_uss_mib"] < only(plain)["worker_uss_mib"] / 2
    processes = preloaded.processes.set_index("role")
    assert processes.loc["worker", "parent_pid"] == processes.loc["forkserver", "pid"]
    assert "└─ worker 0" in repr(preloaded)


@pytest.mark.parametrize(("persistent", "started"), [(False, [2, 2, 2]), (True, [2, 0, 0])])
def test_persistent_workers_start_once(small, persistent, started):
    results = labkit.run(small, epochs=3, persistent_workers=persistent)
    assert list(results.startup.query("rank == 1")["workers_started"]) == started
    assert results.processes.query("role == 'worker'")["in_total"].sum() == 4
    assert only(results)["later_first_batch_s"] > 0


def test_what_cannot_be_measured_is_missing_with_a_reason(small):
    results = labkit.run(small, num_workers=0, persistent_workers=True, start_method="spawn")
    assert pd.isna(only(results)["worker_uss_mib"])
    assert results.why_missing("worker_uss_mib") == "there are no workers"
    with pytest.raises(ValueError, match="the run used no GPU"):
        results.value("gpu_mib")


@pytest.mark.parametrize("method", ["fork", "spawn", pytest.param("forkserver", marks=full)])
def test_an_own_dataset_may_return_anything(small, method):
    own = dataset(
        "return [{'a': 'é' * index, 'b': None}, object(), np.ones((2, index)), 1e99, b''][index % 5]"
    )
    results = labkit.run(
        small, dataset=own, ranks=1, num_workers=1, samples=50, start_method=method
    )
    assert only(results)["start_method_used"] == method
    assert sorted(results.samples["sample_id"]) == list(range(50))


def test_the_warm_server_never_serves_a_stale_module(small):
    losses = [
        labkit.run(small, dataset=dataset(f"return {n}000")).epochs["loss"][0] for n in (1, 9, 1)
    ]
    assert losses[0] == losses[2] != losses[1]


@pytest.mark.parametrize(
    ("launcher", "where"),
    [
        ("warm", "getitem"),
        ("warm", "init"),
        pytest.param("spawn", "init", marks=full),
        pytest.param("torchrun", "init", marks=full),
    ],
)
def test_a_failure_gives_its_own_traceback(small, launcher, where):
    fault = "assert torch.distributed.get_rank() == 0, 'no such label'"
    with pytest.warns(RunWarning, match="no such label"):
        results = labkit.run(
            small, launcher=launcher, start_method="fork", dataset=dataset(**{where: fault})
        )
    assert results.summary["status"][0] == "failed"
    assert 'own.py", line' in results.summary["error"][0]


@full
def test_a_worker_that_dies_while_importing_does_not_hang_the_rank(small):
    own = dataset(
        init="self.big = bytes(2**20)", top="assert torch.distributed.is_initialized(), 'needs DDP'"
    )
    with pytest.warns(RunWarning, match="needs DDP"):
        results = labkit.run(small, dataset=own, ranks=1, start_method="spawn")
    assert results.summary["status"][0] == "failed"


@full
@pytest.mark.parametrize("samples", [100, 1], ids=["with a batch", "without a batch"])
def test_a_worker_that_dies_before_it_is_ready_is_not_waited_for(small, samples):
    second = "__import__('multiprocessing').current_process().name.endswith(':2') and os._exit(0)"
    own = dataset(
        top=f"'inheriting' in str(vars(torch.multiprocessing.current_process())) and {second}"
    )
    with warnings.catch_warnings(action="ignore"):
        results = labkit.run(
            small, dataset=own, ranks=1, samples=samples, batch_size=10, start_method="spawn"
        )
    assert results.summary["status"][0] == ("failed" if samples > 1 else "ok")
    assert results.memory["epoch_end"].notna().any() == (samples == 1)


def test_a_worker_that_is_gone_when_its_tensor_is_fetched_is_named(small):
    hang_up = "__import__('multiprocessing.resource_sharer').resource_sharer._ResourceSharer"
    hang_up += "._serve = lambda self: [self._listener.accept().close() for _ in range(9)]"
    with pytest.warns(RunWarning, match="A worker ended without an error of its own"):
        labkit.run(small, ranks=1, num_workers=1, dataset=dataset(top=hang_up))


def test_a_sweep_interleaves_goes_past_a_failure_and_shows_progress(small, capsys):
    with pytest.warns(RunWarning, match="ZeroDivisionError"):
        results = labkit.sweep(small, dataset=[dataset("1 / 0"), "flat"], repeats=2, out="runs")
    assert list(results.summary["status"]) == ["failed", "ok"] * 2
    assert list(results.summary["repeat"]) == [0, 0, 1, 1]
    assert "4/4 runs" in capsys.readouterr().err
    loaded = labkit.load("runs")
    for name in ("summary", "startup", "processes", "memory", "samples", "findings"):
        pd.testing.assert_frame_equal(loaded.table(name), results.table(name))


def test_jobs_run_together_overlap_in_time(small):
    results = labkit.run_together([small.replace(ranks=1, threads=n, epochs=3) for n in (1, 64)])
    assert list(results.summary["status"]) == ["ok", "ok"]
    first, second = (run.meta for run in results.runs)
    assert abs(first["began"] - second["began"]) < min(first["wall_s"], second["wall_s"])
    assert list(results.table("loaders")["threads"]) == [1, 64]
    assert problems(results).empty


def test_the_same_work_is_done_wherever_augmentation_runs(small):
    places = labkit.sweep(small, augment=["worker", "precomputed", "device", None], progress=False)
    losses = list(places.epochs.query("rank == 0")["loss"])
    assert losses[0] == losses[1] == losses[2] != losses[3]


def test_a_sweep_and_its_two_plots_load_a_small_lab_and_no_diagnosis_or_tuning():
    printed = python(
        """
        import sys, labkit
        small = labkit.Experiment(launcher="spawn", samples=100)
        results = labkit.sweep(small, num_workers=[1], progress=False)
        labkit.plot.png(labkit.plot.memory_per_worker, results)
        labkit.plot.png(labkit.plot.startup_time, results)
        loaded = [module for name, module in sys.modules.items() if name.startswith("labkit")]
        print(sum(len(open(module.__file__, "rb").readlines()) for module in loaded))
        print(results, labkit.explorer(small), file=sys.stderr)
        print(*(name for name in sys.modules if name.startswith("labkit")))
        """
    )
    lines, *modules = printed.split()
    assert int(lines) <= 7000
    assert "labkit.widgets.explorer" in modules
    assert not [name for name in modules if "diagnose" in name or "tuning" in name]
