"""What has not run on real hardware, on records that are made up in the shape of real ones."""

import json
from pathlib import Path

import pandas as pd
import pytest
from helpers import FIXTURES

import labkit

pytestmark = pytest.mark.quick
META = json.loads(next(FIXTURES.glob("v1/*/run.json")).read_text())


def device(index, uuid, used=0, processes=(), name="A100"):
    listed = {str(pid): mib for pid, mib in dict(processes).items()}
    return {
        "index": index,
        "uuid": uuid,
        "name": name,
        "used_mib": used,
        "processes": listed,
        "reason": None,
    }


def node(folder, ranks, before=(), during=(), world=None, more=()):
    """`ranks` gives each rank's contexts: from CUDA's device to its tensors' MiB and its UUID."""
    events = list(more)
    for rank, contexts in ranks.items():
        own = {"pid": 10 + rank % 10, "t": 1.0}
        group = {"rank": rank, "world_size": world or len(ranks), "environment": {}}
        events.append({**own, "event": "rank", **group})
        for index, (mib, uuid) in contexts.items():
            events.append(
                {**own, "event": "context", "device": index, "tensor_mib": mib, "uuid": uuid}
            )
    sample = {
        "t": 2.0,
        "processes": {str(10 + rank % 10): [4, 3, 2, 1] for rank in ranks},
        "gpu": {"devices": list(during), "reason": None},
    }
    meta = {**META, "settings": {}, "run_id": folder}
    del meta["device_used"]
    meta["gpu_before"] = {"devices": list(before), "reason": None if before else "no driver"}
    Path(folder).mkdir()
    Path(folder, "run.json").write_text(json.dumps(meta))
    Path(folder, "events.jsonl").write_text("".join(json.dumps(e) + "\n" for e in events))
    Path(folder, "memory.jsonl").write_text(json.dumps(sample) + "\n")
    return folder


CHOSE_1 = {"event": "current_device", "pid": 10, "t": 1.0, "device": 1}
LOADED = {"event": "cuda_load", "pid": 10, "t": 1.0, "location": "cuda:0", "where": "train.py:9"}


@pytest.mark.parametrize(
    ("tensors", "more", "strays"),
    [
        ([{0: 900}, {0: 0, 1: 900}], [], [1]),
        ([{0: 900}, {0: 800, 1: 900}], [], [1]),
        ([{0: 800, 1: 900}], [CHOSE_1, LOADED], [0]),
        ([{0: 900}, {1: 900}], [], []),
        ([{0: 800, 1: 900}, {2: 800, 3: 900}], [LOADED], []),
        ([{0: 900, 1: 0}], [CHOSE_1], []),
    ],
    ids=[".to(rank)", "a checkpoint", "one process", "healthy", "a spread model", "trains on 0"],
)
def test_a_stray_context_is_judged_by_where_the_tensors_are(tensors, more, strays):
    ranks = {r: {d: (mib, None) for d, mib in own.items()} for r, own in enumerate(tensors)}
    results = labkit.load(node("run", ranks, more=more))
    assert list(results.gpus.query("stray")["rank"]) == strays
    assert list(results.findings["code"]) == ["stray-gpu-context"] * len(strays)


@pytest.mark.parametrize("uuid", ["GPU-part", "GPU-whole", None], ids=["part's", "card's", "none"])
def test_a_mig_device_is_matched_whichever_uuid_torch_gives(uuid):
    before = [device(0, "GPU-other"), device(1, "MIG-first"), device(1, "MIG-part")]
    during = [*before[:2], device(1, "MIG-part", 600, {10: 520})]
    results = labkit.load(node("run", {0: {0: (20, uuid)}}, before, during))
    assert results.gpus[["device", "gpu_mib", "context_mib"]].values.tolist() == [[1, 520, 500]]
    assert results.summary["machine"][0].endswith(", 2 × A100")


@pytest.mark.parametrize(
    ("second", "total"),
    [
        (([device(0, "GPU-b")], [device(0, "GPU-b", 800, {11: 700})]), 1200),
        (([device(0, "GPU-b", 100)], [device(0, "GPU-b", 850, {9999: 700})]), 1250),
        (([], []), None),
    ],
    ids=["by process", "by the device's rise", "unknown"],
)
def test_gpu_memory_is_added_up_over_every_node(second, total):
    # On the first node, a stranger has the pid that a rank has on the second.
    first = [device(0, "GPU-a", 50, {11: 50})], [device(0, "GPU-a", 600, {10: 500, 11: 50})]
    node("a", {0: {0: (2, "GPU-a")}}, *first, world=2)
    node("b", {1: {0: (2, "GPU-b")}}, *second, world=2)
    (size,) = labkit.load("a", "b").summary["gpu_mib"]
    assert size == total if total else pd.isna(size)
