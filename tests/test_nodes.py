"""Runs of one job's nodes are joined into one."""

import copy
import shutil
import subprocess
from pathlib import Path

import pytest
from helpers import CASES, LABKIT, problems, torchrun, wait_for, write
from known_cases import saved_file

import labkit
from labkit.measure.records import nodes, saved


@pytest.fixture
def parts(tmp_path):
    shutil.unpack_archive(saved_file("two_nodes"), tmp_path)
    return [saved.read(folder) for folder in saved.find(tmp_path)]


@pytest.mark.quick
def test_nodes_whose_ranks_join_twice_are_merged(parts):
    for part in parts:
        part.events += [copy.copy(event) for event in part.events if event["event"] == "rank"]
    assert len(nodes.merge(parts)) == 1


@pytest.mark.quick
@pytest.mark.parametrize(("cpus", "cores"), [([[0, 1], [2, 3]], 4), ([[0, 1], [0, 1]], 2)])
def test_tasks_with_cores_of_their_own_add_them_up(parts, cpus, cores):
    for part, own in zip(parts, cpus, strict=True):
        part.meta["cpus"], part.meta["machine"]["cores"] = own, 2
    assert set(labkit.Results(nodes.merge(parts)).table("loaders")["cores"]) == {cores}


ENDLESS = """
    import sys, time
    sys.path.insert(0, sys.argv[1])
    import group, torch
    rank = group.join()
    options = dict(num_workers=1, multiprocessing_context="fork")
    for step, _ in enumerate(torch.utils.data.DataLoader(range(10**4), 2, **options)):
        torch.distributed.barrier()
        time.sleep(0.05)
        if step == 60:
            open(f"ready-{rank}", "w").close()
"""


def test_nodes_that_are_stopped_in_their_first_epoch_give_the_memory_of_both():
    launcher = torchrun("--nnodes=2", "--nproc-per-node=1", "--rdzv-id=job")
    command = [*launcher, write("job.py", ENDLESS), CASES]
    watchers = [
        subprocess.Popen([*LABKIT, "watch", "--out", name, "--", *command]) for name in "ab"
    ]
    try:
        wait_for(lambda: Path("ready-0").exists() and Path("ready-1").exists())
    finally:
        for watcher in watchers:
            watcher.terminate()
        for watcher in watchers:
            watcher.wait()
    both = labkit.load("a", "b")
    each = [labkit.load(name).summary["total_pss_mib"][0] for name in "ab"]
    assert both.summary["total_pss_mib"][0] == pytest.approx(sum(each), rel=0.02)
    assert list(problems(both)["code"]) == ["duplicate-samples"]  # So the nodes agreed on a salt.
