"""A report says only what was seen."""

import os
import shutil
import sys
from pathlib import Path

import pytest
from helpers import FIXTURES, ROOT, dataset, full, only, problems, torchrun, write
from known_cases import saved_file
from matplotlib.figure import Figure

import labkit
from labkit.errors import RunWarning

TRUTHS = ROOT / "tests/truths"
GREEN, RED = "#228833", "#CC3311"
JOB = """\
import random, sys, time
from torch.utils.data import DataLoader

how, workers = sys.argv[1], int(sys.argv[2])

class Noisy:
    noise = random.Random(0) if how == "faulty" else random
    def __len__(self):
        return 400
    def __getitem__(self, index):
        assert how != "crashes"
        return self.noise.random()

method = "fork" if workers else None
for step, _ in enumerate(DataLoader(Noisy(), 10, num_workers=workers, multiprocessing_context=method)):
    if how == "breaks":
        break
    if how in ("hangs", "stopped") and step == 12:
        time.sleep(3.5 if how == "hangs" else 0)
        __import__("os").kill(int(sys.argv[3]), 2)
        time.sleep(600)
"""


@pytest.fixture(scope="module")
def ran(tmp_path_factory):
    script, done = write(tmp_path_factory.mktemp("job") / "job.py", JOB), {}

    def ran(how, workers=2):
        if (how, workers) not in done:
            done[how, workers] = labkit.watch([sys.executable, script, how, workers, os.getpid()])
        return done[how, workers]

    return ran


def first_line(shown):
    return repr(shown).splitlines()[0]


@pytest.mark.saved
def test_a_fix_that_ran_to_its_end_is_green_and_a_new_problem_is_not(ran):
    fixed, broken = (
        labkit.report(ran("faulty"), ran("healthy")),
        labkit.report(ran("healthy"), ran("faulty")),
    )
    assert first_line(fixed).endswith("after the change: no problem found. It ran to its end.")
    assert "Fixed: repeated-randomness." in repr(fixed)
    assert "New: repeated-randomness." in repr(broken)
    assert (GREEN in fixed._repr_html_(), GREEN in broken._repr_html_()) == (True, False)


@pytest.mark.saved
@pytest.mark.parametrize(
    ("how", "heading"),
    [
        ("crashes", "the run crashed (exit code 1)"),
        ("hangs", "the run may have hung"),
        ("stopped", "as asked; nothing wrong in the part that ran"),
        ("breaks", "no verdict (too few batches were read)"),
    ],
)
def test_a_second_run_that_did_not_get_through_fixes_nothing(ran, how, heading):
    report = labkit.report(ran("faulty"), ran(how))
    assert heading in first_line(report)
    assert "no problem found" not in repr(report)
    assert "Fixed" not in repr(report)
    assert "Not checked this time" in repr(report)
    assert "duplicate-samples" in ran(how).unchecked()
    assert (RED in ran(how)._repr_html_()) == (how == "crashes")


@full
@pytest.mark.parametrize(
    ("death", "words"), [("1 / 0", "ZeroDivisionError at job.py:3"), ("os.abort()", "mid-epoch")]
)
def test_a_crash_is_seen_behind_a_shell_that_exits_with_0(ran, death, words):
    source = (
        f"import os, torch\nfor n in torch.utils.data.DataLoader(range(99)):\n  n < 50 or {death}"
    )
    script = write("job.py", source)
    results = labkit.watch(["bash", "-c", f"ulimit -c 0; {sys.executable} {script} | cat"])
    assert "a rank crashed" in first_line(results)
    assert words in first_line(results)
    assert "Fixed" not in repr(labkit.report(ran("faulty"), results))


def test_a_second_run_that_could_not_show_the_fault_fixes_nothing(ran):
    assert "(it takes two workers or two epochs)" in repr(
        labkit.report(ran("faulty"), ran("healthy", 1))
    )
    one_rank = labkit.report(saved_file("same_samples"), ran("healthy", 1))
    assert "Not checked this time (the second run had only one rank)" in repr(one_rank)


def test_each_of_several_runs_gets_its_verdict(ran):
    report = labkit.report(ran("faulty"), ran("crashes"), ran("healthy"))
    for shown in (repr(report), report._repr_html_()):
        assert all(
            words in shown for words in ("repeated-randomness", "crashed", "no problem found")
        )


@pytest.mark.saved
def test_an_extra_pass_on_one_rank_and_a_large_validation_set_mislead_nothing():
    source = """\
        import os, random, torch
        from torch.utils.data import DataLoader, DistributedSampler

        class Noisy(list):
            noise = random.Random(0)
            def __getitem__(self, index):
                return self.noise.random()

        rank = int(os.fork() == 0)
        torch.distributed.init_process_group("gloo", f"file://{os.getcwd()}/s", rank=rank, world_size=2)
        training = DataLoader(range(200), 10, sampler=DistributedSampler(range(200)))
        validation = DataLoader(Noisy(range(900)), 90, num_workers=2, multiprocessing_context="fork")
        weight = torch.ones(1, requires_grad=True)
        rank or list(training)
        for epoch in range(2):
            training.sampler.set_epoch(epoch)
            for batch in training:
                (batch * weight).sum().backward()
            for batch in validation:
                with torch.no_grad():
                    batch * weight
        torch.distributed.barrier()
        """
    results = labkit.watch([sys.executable, write("job.py", source)])
    assert set(results.findings["severity"]) == {"note"}
    assert only(results)["num_workers"] == 0
    assert "those of the loader at job.py:11." in repr(results)
    assert "missing-samples" in results.unchecked()


def test_an_error_in_a_worker_is_placed_at_the_workers_line(ran):
    assert ran("crashes").summary["error"][0].endswith("job.py:11")


def test_the_latest_of_several_runs_are_compared(ran):
    (ran("faulty") + ran("crashes")).save("before")
    (ran("faulty") + ran("crashes") + ran("healthy")).save("all")
    ran("breaks").save("after")
    for folders, words in ((["before", "after"], "Of 2 and 1 runs"), (["all"], "Of 3 runs")):
        report = labkit.report(*folders)
        assert words in repr(report)
        assert report.latest.runs[0].id == labkit.load(folders[-1]).runs[-1].id


def test_runs_that_differ_in_their_workers_form_one_curve(ran):
    for workers in (0, 1, 2):
        ran("healthy", workers).save(f"with-{workers}")
    ax = labkit.plot.startup_time(labkit.load(Path().glob("with-*")), Figure().add_subplot())
    assert [list(curve.lines[0].get_xdata()) for curve in ax.containers] == [[0, 1, 2]]


@pytest.mark.quick
def test_before_and_after_are_not_repeats():
    after, before = (labkit.load(saved_file("restart_cost")) for _ in "ab")
    before.runs[0].meta["run_id"] = "run-before"
    for event in before.runs[0].events:
        if event["event"] == "iter":
            event["began"] -= 60
    assert "too wide" not in repr(labkit.report(before, after)) + " ".join((before + after).notes)


@pytest.mark.quick
def test_a_recording_beside_a_live_run_warns_against_comparing_times():
    recording = labkit.load(FIXTURES / "three_faults/before.zip")
    live = labkit.load(FIXTURES / "v1")[0]
    assert "do not compare their times" in repr(labkit.report(recording, live))
    assert "do not compare their times" not in repr(labkit.report(recording, recording))


@pytest.mark.parametrize("name", ["events.jsonl", "memory.jsonl"])
@pytest.mark.parametrize("cut", ["within a line", "between lines"])
@pytest.mark.parametrize("age", ["new", "first release"])
def test_a_folder_cut_to_a_tenth_is_incomplete(ran, name, cut, age):
    ran("healthy").save("run") if age == "new" else shutil.copytree(FIXTURES / "v1", "run")
    file = next(Path("run").glob(f"*/{name}"))
    text = file.read_text()[: file.stat().st_size // 10]
    file.write_text(text if cut == "within a line" else text[: text.rfind("\n") + 1])
    report = repr(labkit.report("run"))
    assert "the record is incomplete" in report.splitlines()[0]
    assert "not found" not in report


@pytest.mark.saved
def test_a_sampler_that_never_ends_is_no_fault():
    results = labkit.watch([*torchrun(), TRUTHS / "endless_sampler.py"])
    assert (only(results)["ranks"], list(results.findings["code"])) == (2, [])


@pytest.mark.saved
def test_a_loader_that_wraps_its_iterator_is_seen():
    results = labkit.watch([*torchrun(), TRUTHS / "wrapped_iterator.py"])
    assert list(problems(results)["code"]) == ["duplicate-samples"]
    assert list(results.epochs["samples"]) == [400, 400]


@pytest.mark.saved
def test_ranks_that_only_prefetch_and_validation_through_a_thread_are_no_faults():
    source = """\
        import os, queue, threading, time, torch
        from torch.utils.data import DataLoader, IterableDataset

        class Stream(IterableDataset):
            def __iter__(self):
                return iter(range(400))

        def threaded(loader):
            batches = queue.Queue(1)
            threading.Thread(target=lambda: [*map(batches.put, loader), batches.put(None)]).start()
            while (batch := batches.get()) is not None:
                yield batch

        rank = int(os.fork() == 0)
        torch.distributed.init_process_group("gloo", f"file://{os.getcwd()}/s", rank=rank, world_size=2)
        dealt = iter(DataLoader(Stream(), 10, num_workers=1, multiprocessing_context="fork"))
        rank or list(dealt)
        torch.distributed.barrier()
        weight = torch.ones(1, requires_grad=True)
        for batch in threaded(DataLoader(range(200), 10)):
            (batch * weight).sum().backward()
        with torch.no_grad():
            list(threaded(DataLoader(range(200), 10)))
        torch.distributed.barrier()
        """
    found = labkit.watch([sys.executable, write("job.py", source)]).findings
    assert found[["severity", "where"]].values.tolist()[:2] == [
        ["problem", "job.py:20"],
        ["note", "job.py:23"],
    ]
    assert list(found["code"]).count("duplicate-samples") == 2


def test_a_loader_that_cannot_be_followed_is_not_covered_by_another():
    source = """\
        from torch.utils.data import DataLoader

        class Own(DataLoader):
            def __iter__(self):
                yield from self.dataset

        class Lazy(DataLoader):
            def __iter__(self):
                yield from super().__iter__()

        rows = range(100)
        list(Lazy(rows))
        list(Own(rows))
        """
    results = labkit.watch([sys.executable, write("job.py", source)])
    assert "no verdict (the Own at job.py:13 could not be followed)" in first_line(results)
    assert "not found" not in repr(results)


@full
def test_running_out_of_descriptors_in_a_pickle_is_one_problem():
    source = """\
        import resource, torch
        if __name__ == "__main__":
            resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
            rows = [torch.ones(1) for _ in range(500)]
            list(torch.utils.data.DataLoader(rows, num_workers=1, multiprocessing_context="spawn"))
        """
    results = labkit.watch([sys.executable, write("job.py", source)])
    assert list(problems(results)["code"]) == ["too-many-open-files"]


@full
def test_a_framework_in_a_folder_of_its_own_is_not_the_users_code(monkeypatch):
    os.makedirs("target/frame-1.dist-info")
    write("target/frame-1.dist-info/RECORD", "")
    write("target/frame.py", "import torch\ndef fit(rows): list(torch.utils.data.DataLoader(rows))")
    monkeypatch.setenv("PYTHONPATH", os.path.abspath("target"))
    results = labkit.watch([sys.executable, write("job.py", "import frame\nframe.fit(range(9))")])
    assert list(results.table("loaders")["where"]) == ["job.py:2"]


@pytest.mark.parametrize(
    ("parts", "workers", "message"),
    [
        ({"top": "raise SystemExit('no data here')"}, 0, "no data here"),
        ({"init": "raise SystemExit(0)"}, 0, r"sys.exit\(0\)"),
        ({"getitem": "raise SystemExit('no data here')"}, 1, "no data here"),
    ],
)
def test_a_dataset_that_calls_sys_exit_is_a_failed_run(small, parts, workers, message):
    with pytest.warns(RunWarning, match=f"'failed'.*{message}"):
        labkit.run(small, dataset=dataset(**parts), num_workers=workers, ranks=1)


@pytest.mark.quick
def test_join_comes_with_its_caveat():
    assert "Adam" in problems(labkit.load(saved_file("uneven_batches")))["fix"].iloc[0]


@pytest.mark.linux("the CPU time of each thread")
def test_labkits_own_threads_are_not_taken_for_a_librarys_pool():
    script = """
        import os, sys, time
        from torch.utils.data import DataLoader

        # Without its pauses, the probe's thread is as busy as one in a pool.
        Responder = sys.modules["_labkit_probe.core.responder"].Responder
        wait = Responder._wait
        Responder._wait = lambda self, _: wait(self, 0)

        class Slow:
            def __len__(self):
                return 40
            def __getitem__(self, index):
                time.sleep(0.05)
                return index

        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
        list(DataLoader(Slow(), num_workers=2, multiprocessing_context="fork"))
    """
    results = labkit.watch([sys.executable, write("job.py", script)])
    assert list(results.summary["status"]) == ["ok"]
    assert "threads-oversubscribed" not in set(results.findings["code"])
