import subprocess
import sys
import time
from pathlib import Path

import known_cases
import pytest
from helpers import CASES, LABKIT, call, full, isolated, only, problems, torchrun, wait_for, write

import labkit

EXPECTED = [
    {"script": f"{name}.py", "launcher": "python", **case}
    for name, case in known_cases.EXPECTED.items()
    if not {"shm", "severity"} & case.keys()
]
# The healthy twins of these are covered, more quickly, by the scripts with many loaders.
COVERED = (
    "copy_per_rank",
    "same_samples",
    "split_twice",
    "frozen_order",
    "growing_workers",
    "no_guard",
)


def watch(script, *arguments, launcher="python", seconds=120):
    prefix = torchrun() if launcher == "torchrun" else [sys.executable]
    return labkit.watch([*prefix, script, *arguments], seconds=seconds)


def words(finding):
    return f"{finding.message} {finding.where} {finding.fix}"


@pytest.mark.parametrize("case", [c for c in EXPECTED if c["finding"]], ids=lambda c: c["script"])
def test_each_fault_is_named(case):
    found = problems(watch(CASES / case["script"], launcher=case["launcher"]))
    assert set(found["code"]) - set(case.get("may_add", [])) == {case["finding"]}
    assert any(case["names"] in words(f) for f in found.itertuples() if f.code == case["finding"])


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(c, id=c["script"], marks=[full] if c["script"][:-3] in COVERED else [])
        for c in EXPECTED
    ],
)
def test_a_healthy_script_has_no_problem(case):
    results = watch(CASES / case["script"], "--fixed", launcher=case["launcher"])
    only(results)
    assert problems(results).empty
    assert "Checked, and not found" in repr(results)


def test_faults_are_found_in_nested_and_wrapped_objects():
    results = watch(CASES / "many_in_one_process.py")
    only(results)
    found = sorted(
        (f.code, "line" if ".py:" in f.where else f.where) for f in problems(results).itertuples()
    )
    assert found == [
        ("dataset-copied-per-worker", "dataset.dataset.tables['boxes']"),
        ("duplicate-samples", "line"),
        ("repeated-randomness", "GLOBAL_NOISE"),
        ("repeated-randomness", "dataset.dataset.datasets[0].pipeline['steps'][1].source"),
        ("repeated-randomness", "the global generator of numpy.random"),
        ("same-order-every-epoch", "line"),
        ("shared-file-offset", "dataset.pipeline['steps'][0].zip.fp"),
    ]
    assert problems(watch(CASES / "many_in_one_process.py", "--fixed")).empty


def test_faults_across_ranks_are_found_and_their_look_alikes_are_not():
    script = CASES / "many_across_ranks.py"
    results = watch(script, launcher="torchrun")
    only(results)
    lines = enumerate(script.read_text().splitlines(), 1)
    expected = {
        (code, n) for n, line in lines if "read(" in line for code in line.partition("#")[2].split()
    }
    found = problems(results)
    assert list(found.query("code == 'dataset-copied-per-rank'")["where"]) == [
        "dataset.parts['weights']"
    ]
    placed = {
        (f.code, int(f.where.rpartition(":")[2].rstrip(")")))
        for f in found.itertuples()
        if ".py:" in f.where
    }
    assert placed == {pair for pair in expected if pair[0] != "dataset-copied-per-rank"}


def test_the_healthy_twins_across_ranks_have_no_problem():
    results = watch(CASES / "many_across_ranks.py", "--fixed", launcher="torchrun")
    only(results)
    assert problems(results).empty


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


def test_full_shared_memory_is_named_with_its_size():
    main = "list(DataLoader(own, 4, num_workers=1, timeout=10))"
    script = write("script.py", SCRIPT.format(item="torch.ones(2**20)", top="", main=main))
    done = call(
        isolated(
            "mount -t tmpfs -o size=8m none /dev/shm",
            [*LABKIT, "watch", "--", sys.executable, script],
        )
    )
    assert "PROBLEM shared-memory-full" in done.stderr
    assert "8 MiB of shared memory" in done.stderr


def test_too_many_threads_are_a_note():
    script = write(
        "script.py",
        SCRIPT.format(item="index", top="torch.set_num_threads(500)", main="list(DataLoader(own))"),
    )
    assert watch(script).findings[["code", "severity"]].values.tolist() == [
        ["threads-oversubscribed", "note"]
    ]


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


def test_two_nodes_merge_and_show_a_fault_that_neither_shows_alone():
    command = [
        *torchrun("--nnodes=2", "--nproc-per-node=1", "--rdzv-id=job"),
        CASES / "same_samples.py",
    ]
    nodes = [
        subprocess.Popen([*LABKIT, "watch", "--out", name, "--seconds", "120", "--", *command])
        for name in "ab"
    ]
    assert [node.wait() for node in nodes] == [0, 0]
    alone, merged = labkit.load("a"), labkit.load("a", "b")
    assert problems(alone).empty
    assert "only 1 of 2 ranks were seen" in repr(alone)
    assert only(merged)["ranks"] == 2
    assert only(merged)["total_pss_mib"] == pytest.approx(
        alone.value("total_pss_mib") + labkit.load("b").value("total_pss_mib")
    )
    assert list(problems(merged)["code"]) == ["duplicate-samples"]
    assert "PROBLEM duplicate-samples" in repr(labkit.report("a", "b"))


@full
@pytest.mark.parametrize("framework", ["lightning", "accelerate"])
@pytest.mark.parametrize(("arguments", "codes"), [([], ["repeated-randomness"]), (["--fixed"], [])])
def test_frameworks(framework, arguments, codes):
    pytest.importorskip(framework)
    launcher = (
        [] if framework == "lightning" else ["-m", "torch.distributed.run", "--nproc-per-node=2"]
    )
    command = [
        *LABKIT,
        "watch",
        "--out",
        "run",
        "--",
        sys.executable,
        *launcher,
        CASES / "frameworks.py",
        framework,
        *arguments,
    ]
    # Their stores listen on every interface, so they get a network that has only loopback.
    done = call(isolated("ip link set lo up", command, kind="--net"))
    assert done.returncode == 0, done.stderr
    results = labkit.load("run")
    assert only(results)["ranks"] == 2
    assert list(problems(results)["code"]) == codes
