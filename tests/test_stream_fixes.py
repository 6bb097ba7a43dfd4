"""A stream's fixes are in its library's terms, and a job that follows them reads the right samples."""

import json
import sys
from pathlib import Path

import pytest
from helpers import CASES, full, problems, watch_with_a_port, write

import labkit

SHARDS = {
    "plain": "Give each reader a shard",
    "datasets": "to_iterable_dataset(num_shards=",
    "webdataset": "wds.ShardWriter",
}
SPLIT = {
    "plain": "Pass rank and world_size",
    "datasets": "split_dataset_by_node",
    "webdataset": "wds.split_by_node",
}
ORDER = {"ddp": "set_epoch(epoch) before each epoch", "lightning": "In on_train_epoch_start"}


@full
@pytest.mark.parametrize("framework", ["ddp", "lightning", "accelerate"])
@pytest.mark.parametrize("library", SHARDS)
def test_a_stream_that_follows_its_fixes_gives_each_sample_once_and_reshuffles(library, framework):
    needs = {library, framework} - {"plain", "ddp"}
    job = CASES / "streamed.py", library, framework
    fixes = dict(problems(watch_with_a_port(needs, *job, out="before"))[["code", "fix"]].to_numpy())
    expected = {"idle-workers": SHARDS[library]}
    if framework != "accelerate":
        expected["duplicate-samples"] = SPLIT[library]
    if library == "webdataset":
        expected["same-order-every-epoch"] = "persistent_workers=True"
    elif framework != "accelerate":
        expected["same-order-every-epoch"] = ORDER[framework]
    elif library == "plain":
        expected["same-order-every-epoch"] = "seed + epoch"
    assert fixes.keys() == expected.keys()
    assert [code for code in fixes if expected[code] not in fixes[code]] == [], fixes

    after = watch_with_a_port(needs, *job, "--advised", out="after")
    assert problems(after).empty, repr(after)
    first, second = (json.loads(Path(f"given-{rank}.json").read_text()) for rank in (0, 1))
    for of_first, of_second in zip(first, second, strict=True):
        assert sorted(of_first + of_second) == list(range(320))
        assert len(of_first) == len(of_second)
    assert first[0] != first[1]


AUGMENTED = """
    import random, sys, torch

    class Photos(torch.utils.data.IterableDataset):
        def __init__(self, shuffle: bool) -> None:
            self.shuffle = shuffle
        def __iter__(self):
            keys = list(range(100))
            if self.shuffle:
                random.Random(0).shuffle(keys)
            return ((torch.rand(4), key % 10) for key in keys)

    loader = torch.utils.data.DataLoader(Photos(sys.argv[1] == "shuffle"), 10)
    for _ in range(2):
        for images, labels in loader:
            pass
"""


@pytest.mark.saved
@pytest.mark.parametrize(("way", "found"), [("shuffle", ["same-order-every-epoch"]), ("keep", [])])
def test_a_repeated_order_shows_through_augmentation_if_the_stream_is_meant_to_shuffle(way, found):
    results = labkit.watch([sys.executable, write("job.py", AUGMENTED), way])
    assert list(results.findings["code"]) == found


@full
def test_webdatasets_own_error_for_a_worker_without_a_shard_is_explained():
    pytest.importorskip("webdataset")
    source = """
        import torch, webdataset as wds

        with wds.TarWriter("only.tar") as sink:
            for key in range(100):
                sink.write({"__key__": str(key), "cls": key})
        stream = wds.WebDataset("only.tar", shardshuffle=False).decode().to_tuple("cls")
        list(torch.utils.data.DataLoader(stream, 10, num_workers=2))
        """
    results = labkit.watch([sys.executable, write("job.py", source)])
    assert list(problems(results)["code"]) == ["idle-workers"]
    assert "Make the fix for idle-workers" in repr(results)


FRAMES = """
    import torch
    from torch.utils.data import DataLoader, IterableDataset, get_worker_info

    class Frames(IterableDataset):
        def __iter__(self):
            video = get_worker_info().id
            return ((video + torch.rand(4), number) for number in range(100))

    for frames, numbers in DataLoader(Frames(), 10, num_workers=2):
        pass
"""


def test_workers_that_each_count_their_own_samples_from_zero_have_no_duplicates():
    results = labkit.watch([sys.executable, write("job.py", FRAMES)])
    assert results.findings.empty
    assert "a stream draws random numbers" in repr(results)
