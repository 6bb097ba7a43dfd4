"""Each fix that could spoil a training is applied to a real job, and its samples are checked."""

import json
import sys
from collections import Counter
from pathlib import Path

import pytest
from helpers import CASES, full, problems, watch_with_a_port, write

import labkit

BY_HAND = {
    "seeds": "generator=torch.Generator().manual_seed(seed + rank)",
    "own generator": "get_worker_info().seed % 2**32",
    "stream": "Pass rank and world_size to the dataset's __init__",
    "shuffled": "sampler=DistributedSampler(dataset), and call sampler.set_epoch(epoch)",
    "evaluation": "DistributedSampler(dataset, shuffle=False). For an exact score",
    "weighted": "divide its num_samples",
    "chosen": "yield list[rank::world_size]",
}
ACCELERATE = {
    "seeds": "set_seed(seed, device_specific=True) once the data has been split",
    "own generator": BY_HAND["own generator"],
    "stream": "Do not split the stream by rank",
}
# What advised.py does for each of its trainings, in the words of the fix.
SAYS = {
    **dict.fromkeys(["ddp", "fsdp", "torchdata", "timm", "monai"], BY_HAND),
    "accelerate": ACCELERATE,
    "transformers": ACCELERATE,
    "lightning": {
        "seeds": "seed_everything(seed, workers=True)",
        "own generator": BY_HAND["own generator"],
        "stream": BY_HAND["stream"],
        "shuffled": "use_distributed_sampler=True",
        "evaluation": "Keep the sampler, so that every rank takes equally many steps",
    },
}
FRAMEWORKS = [pytest.param(name, marks=full) for name in SAYS]


def watch(package, *script):
    return watch_with_a_port({package} - {"ddp", "fsdp"}, *script)


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_each_fault_gets_the_fix_that_fits_its_framework(framework):
    results = watch(framework, CASES / "advised.py", framework)
    fixes = "\n".join(results.findings["fix"])
    assert [name for name, words in SAYS[framework].items() if words not in fixes] == [], fixes
    assert ("Pass rank" in fixes) == (SAYS[framework] is not ACCELERATE)


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_with_its_fixes_a_job_reads_the_right_samples(framework):
    results = watch(framework, CASES / "advised.py", framework, "--advised")
    assert problems(results).empty, repr(results)
    ranks = [json.loads(Path(f"given-{rank}.json").read_text()) for rank in (0, 1)]

    def keys(name):
        return [[key for key, _ in rank[name]] for rank in ranks]

    def times_read(name):
        return Counter(sum(keys(name), []))

    for name in SAYS[framework]:
        assert len(keys(name)[0]) == len(keys(name)[1]), name
    assert ranks[0]["held out"] == ranks[1]["held out"]
    assert times_read("seeds") == dict.fromkeys(set(range(200)) - set(ranks[0]["held out"]), 3)
    noise = [number for rank in ranks for _, number in rank["seeds"]]
    assert len(set(noise)) == len(noise)
    assert times_read("own generator") == dict.fromkeys(range(120), 3)
    for rank in ranks:
        assert len({number for _, number in rank["own generator"]}) == 180
    # Accelerate fills the last step, of one sample, with repeats.
    assert set(range(160)) <= times_read("stream").keys()
    assert times_read("stream").total() <= 3 * (168 if SAYS[framework] is ACCELERATE else 160)
    if "shuffled" in SAYS[framework]:
        assert (len(times_read("shuffled")), times_read("shuffled").total()) == (101, 3 * 102)
        assert keys("shuffled")[0][:51] != keys("shuffled")[0][-51:]
        assert keys("evaluation") == [list(range(0, 101, 2)), [*range(1, 101, 2), 0]]
    if "weighted" in SAYS[framework]:
        assert (max(times_read("weighted")), times_read("weighted").total()) == (49, 300)
        assert keys("weighted")[0] != keys("weighted")[1]
        assert {key % 3 for key in times_read("chosen")} == {0}
        assert len({*keys("chosen")[0][:16], *keys("chosen")[1][:16]}) == 32


@full
def test_a_stream_that_is_split_by_rank_under_accelerate_misses_samples():
    source = """
        import accelerate, torch

        class Share(torch.utils.data.IterableDataset):
            def __init__(self, rank):
                self.rank = rank
            def __iter__(self):
                return iter(torch.arange(200.0).view(-1, 1)[self.rank :: 2])

        accelerator = accelerate.Accelerator(cpu=True)
        loader = torch.utils.data.DataLoader(Share(accelerator.process_index), 5, num_workers=1)
        model, loader = accelerator.prepare(torch.nn.Linear(1, 1), loader)
        for batch in loader:
            accelerator.backward(model(batch).mean())
        accelerator.end_training()
        """
    (found,) = problems(watch("accelerate", write("job.py", source))).itertuples()
    assert (found.code, "Do not split the stream by rank" in found.fix) == ("missing-samples", True)


@pytest.mark.saved
def test_a_slow_stream_is_told_what_more_workers_and_new_seeds_would_do_to_it():
    source = """
        import random, time, torch

        class Shuffled(torch.utils.data.IterableDataset):
            order = random.Random(0)
            def __iter__(self):
                keys = list(range(30))
                self.order.shuffle(keys)
                for key in keys:
                    time.sleep(0.05)
                    yield key

        loader = torch.utils.data.DataLoader(Shuffled(), num_workers=1, multiprocessing_context="fork")
        for _ in range(2):
            for batch in loader:
                time.sleep(0.005)
        """
    fixes = labkit.watch([sys.executable, write("job.py", source)]).findings.set_index("code")[
        "fix"
    ]
    assert "First see that the stream splits itself" in fixes["loader-bottleneck"]
    assert "Each worker would get dataset.order" in fixes["loader-bottleneck"]
    assert fixes["repeated-randomness"].startswith("If the stream's order or shares depend on this")


MAPPED = """
    import sys
    import numpy as np, torch

    class Mapped:
        def __init__(self, late):
            self.rows = None if late else np.load("rows.npy", mmap_mode="r")
        def __len__(self):
            return 100
        def __getitem__(self, index):
            if self.rows is None:
                self.rows = np.load("rows.npy", mmap_mode="r")
            return float(self.rows[index])

    if __name__ == "__main__":
        np.save("rows.npy", np.arange(10**7))
        data = Mapped(late=bool(sys.argv[1:]))
        loader = torch.utils.data.DataLoader(data, 10, num_workers=1, multiprocessing_context="spawn")
        assert sum(loader).sum() == 4950
"""


@pytest.mark.saved
def test_a_mapped_array_that_is_pickled_is_a_copy_until_each_worker_maps_it():
    before = labkit.watch([sys.executable, write("job.py", MAPPED)])
    (found,) = problems(before).itertuples()
    assert (found.code, found.where) == ("dataset-copied-per-worker", "dataset.rows")
    assert "on first use in each worker" in found.fix
    after = labkit.watch([sys.executable, "job.py", "late"])
    assert "Fixed: dataset-copied-per-worker" in repr(labkit.report(before, after))


@pytest.mark.quick
def test_a_fix_that_names_shared_list_says_how_to_get_it():
    fixes = labkit.load(Path(CASES.parent, "fixtures/cases").glob("*.zip")).findings["fix"]
    naming = fixes[fixes.str.contains("SharedList")]
    assert len(naming) > 2
    assert naming.str.contains("pip install --no-deps").all()
