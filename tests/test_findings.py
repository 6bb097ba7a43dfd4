import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
from helpers import (
    CASES,
    LABKIT,
    ROOT,
    full,
    only,
    problems,
    torchrun,
    wait_for,
    write,
)
from known_cases import EXPECTED, SAVED, live, saved_file

import labkit
from labkit.course.names import LESSONS
from labkit.diagnose.diagnosis import CHECKS

# Every case is judged on its saved run. These are also run live, and with --full all are.
LIVE = (
    "growing_workers",
    "local_collate",
    "worker_segfault",
    "stale_global",
    "kept_alive",
    "split_by_hand",
)
# These findings rest on times, which other tests would disturb.
TIMED = (
    "loader-bottleneck",
    "slow-rank",
    "slow-worker-start",
    "threads-oversubscribed",
    "too-many-workers",
    "workers-on-one-core",
)


def sources(*names, live=()):
    """Each name with its saved run, and with a live one."""
    found = []
    for name in names:
        found.append(pytest.param(name, False, id=f"{name}-saved", marks=pytest.mark.quick))
        marks = [] if name in live else [full]
        if name in EXPECTED and EXPECTED[name]["finding"] in TIMED:
            marks.append(pytest.mark.alone)
        found.append(pytest.param(name, True, id=f"{name}-live", marks=marks))
    return found


def run_of(name, is_live, *arguments):
    if not is_live:
        return labkit.load(saved_file(name, *arguments))
    if name in EXPECTED:
        return live(name, *arguments)
    launcher = "torchrun" if name == "many_across_ranks" else "python"
    return watch(CASES / f"{name}.py", *arguments, launcher=launcher)


def watch(script, *arguments, launcher="python", seconds=120):
    prefix = torchrun() if launcher == "torchrun" else [sys.executable]
    return labkit.watch([*prefix, script, *arguments], seconds=seconds)


def words(finding):
    return f"{finding.message} {finding.where} {finding.fix}"


@pytest.mark.parametrize(
    ("name", "is_live"), sources(*(n for n, case in EXPECTED.items() if case["finding"]), live=LIVE)
)
def test_each_fault_is_named(name, is_live):
    case, results = EXPECTED[name], run_of(name, is_live)
    found = results.findings if case.get("severity") == "note" else problems(results)
    assert set(found["code"]) - set(case.get("may_add", [])) == {case["finding"]}
    named = found[found["code"] == case["finding"]]
    assert set(named["severity"]) == {case.get("severity", "problem")}
    assert any(case["names"] in words(finding) for finding in named.itertuples())


@pytest.mark.parametrize(
    ("name", "is_live"),
    sources(*EXPECTED, "many_in_one_process", "many_across_ranks", live=["many_across_ranks"]),
)
def test_a_healthy_script_ends_well_and_has_no_problem(name, is_live):
    results = run_of(name, is_live, "--fixed")
    only(results)
    assert problems(results).empty
    assert "Checked, and not found" in repr(results)


@pytest.mark.quick
def test_every_finding_has_a_saved_run_a_lesson_and_a_row_in_the_docs():
    saved = labkit.load(SAVED.glob("*.zip")).findings
    assert set(saved["code"]) == CHECKS.keys()
    page = (ROOT / "docs/findings.md").read_text()
    for code, check in CHECKS.items():
        assert check.lesson in LESSONS.values()
        assert re.search(rf"^\| `{code}` \|.*\| {int(check.lesson[:2])} \|$", page, re.M), code


@pytest.mark.parametrize(
    ("name", "is_live"), sources("many_in_one_process", live=["many_in_one_process"])
)
def test_faults_are_found_in_nested_and_wrapped_objects(name, is_live):
    results = run_of(name, is_live)
    only(results)
    found = sorted(
        (f.code, "line" if ".py:" in f.where else f.where) for f in problems(results).itertuples()
    )
    expected = [
        ("dataset-copied-per-worker", "dataset.dataset.tables['boxes']"),
        ("duplicate-samples", "line"),
        ("repeated-randomness", "GLOBAL_NOISE"),
        ("repeated-randomness", "dataset.dataset.datasets[0].pipeline['steps'][1].source"),
        ("repeated-randomness", "the global generator of numpy.random"),
        ("same-order-every-epoch", "line"),
        ("shared-file-offset", "dataset.pipeline['steps'][0].zip.fp"),
    ]
    if is_live:  # The saved run is from a release that stored the keys of dicts.
        expected = [(code, re.sub(r"\['\w+'\]", "[#0]", where)) for code, where in expected]
    assert found == expected


@pytest.mark.parametrize(("name", "is_live"), sources("many_across_ranks"))
def test_faults_across_ranks_are_found_and_their_look_alikes_are_not(name, is_live):
    script, results = CASES / f"{name}.py", run_of(name, is_live)
    only(results)
    lines = enumerate(script.read_text().splitlines(), 1)
    expected = {
        (code, n) for n, line in lines if "read(" in line for code in line.partition("#")[2].split()
    }
    found = problems(results)
    assert list(found.query("code == 'dataset-copied-per-rank'")["where"]) == [
        "dataset.parts[#0]" if is_live else "dataset.parts['weights']"
    ]
    placed = {
        (f.code, int(f.where.rpartition(":")[2].rstrip(")")))
        for f in found.itertuples()
        if ".py:" in f.where
    }
    assert placed == {pair for pair in expected if pair[0] != "dataset-copied-per-rank"}


SCRIPT = """
import multiprocessing, resource, threading, time, types
import torch
from torch.utils.data import DataLoader

class Own:
    def __len__(self):
        return 600
    def __getitem__(self, index):
        return {item}

own = Own()
{top}
if __name__ == "__main__":
    {main}
"""


@full
@pytest.mark.parametrize(
    ("parts", "code", "named"),
    [
        (
            {
                "main": "own.cache = [types.SimpleNamespace(guard=threading.Lock())]; "
                "list(DataLoader(own, num_workers=1, multiprocessing_context='forkserver'))"
            },
            "unpicklable",
            "dataset.cache[0].guard",
        ),
        ({"top": "torch.multiprocessing.spawn(print)"}, "missing-main-guard", "script.py:13"),
        (
            {
                "item": "torch.zeros(1, device='cuda')",
                "main": "next(iter(DataLoader(own, num_workers=1)))",
            },
            "cuda-in-worker",
            "script.py:10",
        ),
        (
            {
                "main": "multiprocessing.set_start_method('spawn'); "
                "[list(DataLoader(own, 300, num_workers=1)) for _ in 'ab']"
            },
            "slow-worker-start",
            "set_start_method('spawn') at script.py:15",
        ),
        (
            {
                "item": "[torch.ones(1) for _ in range(200)]",
                "main": "resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128)); "
                "list(DataLoader(own, num_workers=1, timeout=3))",
            },
            "too-many-open-files",
            "128",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_ways_to_fail(parts, code, named):
    script = write(
        "script.py", SCRIPT.format(**{"item": "index", "top": "", "main": "pass", **parts})
    )
    (finding,) = problems(watch(script)).itertuples()
    assert finding.code == code
    assert named in words(finding)


def test_a_hung_job_with_uneven_streams_still_gets_its_finding():
    script = write(
        "script.py",
        """
        import os, time, torch
        import torch.distributed as dist
        from torch.utils.data import DataLoader, IterableDataset

        class Shard(IterableDataset):
            def __iter__(self):
                return iter(range(1000 * rank, 1000 * rank + 130 + 40 * rank))

        rank = int(os.fork() == 0)
        dist.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=rank, world_size=2)
        for batch in DataLoader(Shard(), 10):
            dist.all_reduce(batch)
        open("hanging", "w").close()
        time.sleep(600)
        """,
    )
    watcher = subprocess.Popen(
        [*LABKIT, "watch", "--", sys.executable, script],
        stderr=-1,
        text=True,
        start_new_session=True,
    )
    wait_for(lambda: Path("hanging").exists())
    time.sleep(0.5)
    watcher.terminate()
    report = watcher.communicate(timeout=60)[1]
    assert "PROBLEM uneven-batches" in report
    assert "after 13 batches while rank 1 reached batch 14" in report


def watch_two_nodes():
    command = [
        *torchrun("--nnodes=2", "--nproc-per-node=1", "--rdzv-id=job"),
        CASES / "same_samples.py",
    ]
    nodes = [
        subprocess.Popen([*LABKIT, "watch", "--out", name, "--seconds", "120", "--", *command])
        for name in "ab"
    ]
    assert [node.wait() for node in nodes] == [0, 0]


@pytest.mark.parametrize(("name", "is_live"), sources("two_nodes"))
def test_two_nodes_merge_and_show_a_fault_that_neither_shows_alone(name, is_live):
    if is_live:
        watch_two_nodes()
    else:
        shutil.unpack_archive(saved_file(name), "both")
        for node, folder in zip("ab", sorted(Path("both").rglob("run.json")), strict=True):
            shutil.copytree(folder.parent, Path(node, folder.parent.name))
    alone, merged = labkit.load("a"), labkit.load("a", "b")
    assert problems(alone).empty
    assert "only 1 of 2 ranks were seen" in repr(alone)
    assert only(merged)["ranks"] == 2
    assert only(merged)["total_pss_mib"] == pytest.approx(
        alone.value("total_pss_mib") + labkit.load("b").value("total_pss_mib")
    )
    assert list(problems(merged)["code"]) == ["duplicate-samples"]
    assert "PROBLEM duplicate-samples" in repr(labkit.report("a", "b"))
