"""Answers beyond each lesson's own solution and wrong answer, which a check could misjudge."""

import resource

import numpy as np
import pytest
from helpers import dataset, full, write
from lesson_source import make

from labkit.course.checks import check

pytestmark = full
LOAD = "np.load('features.npy')"


@pytest.mark.parametrize(
    ("features", "passes"),
    [
        (f"torch.from_numpy({LOAD}).share_memory_()", False),
        (f"labkit.SharedList({LOAD})", False),
        (f"labkit.SharedList.cached('cache', lambda: {LOAD})", True),
    ],
)
def test_something_shareable_that_each_rank_makes_is_still_a_copy_per_rank(features, passes):
    np.save("features.npy", np.arange(20_000 * 1000, dtype=np.float32).reshape(20_000, 1000))
    own = dataset("return self.rows[index]", init=f"self.rows = {features}", top="import labkit")
    verdict = check("no-copy-per-rank", own)
    assert verdict.passed == passes, verdict
    assert passes or "a copy of its own" in verdict.message


@pytest.mark.parametrize(
    ("layout", "passes"), [("[np.array(row) for row in {}]", False), ("np.array(list({}))", True)]
)
def test_an_array_per_record_is_still_copied(layout, passes):
    rows = layout.format("([i + k / 7 for k in range(60)] for i in range(samples))")
    verdict = check("no-copy-per-worker", dataset("return self.rows[index]", f"self.rows = {rows}"))
    assert verdict.passed == passes, verdict


def test_a_stream_split_that_needs_as_many_workers_as_ranks_fails():
    source = """
        import torch.distributed as dist
        from torch.utils.data import IterableDataset, get_worker_info

        class Events(IterableDataset):
            def __init__(self, samples):
                self.samples, self.rank = samples, dist.get_rank()

            def __iter__(self):
                worker = get_worker_info()
                return iter(range(self.rank * 2 + worker.id, self.samples, 2 * worker.num_workers))
        """
    verdict = check("split-a-stream", f"{write('events.py', source)}:Events")
    assert "needs its own `first`" in verdict.message


def solved(stem, number, old, new):
    """An exercise's solution with one change, less its first line, which is a cell magic."""
    cells = [c for c in make(stem, "solution").cells if c.metadata.get("tags") == ["solution"]]
    assert old in cells[number - 1].source
    return cells[number - 1].source.replace(old, new).partition("\n")[2]


@pytest.mark.parametrize("move", [".cpu()", ".to('cpu')"])
def test_moving_the_tensor_back_to_the_cpu_passes(move):
    kept = f"self.window, self.weights = trainer.window, trainer.class_weights{move}"
    source = solved("05_workers_on_the_gpu", 2, "self.window = trainer.window", kept)
    verdict = check("cpu-attribute", f"{write('windows.py', source)}:Windows")
    assert verdict.passed, verdict


def test_seeding_from_the_workers_number_repeats_across_ranks():
    stem = "08_your_own_script"
    train = next(c.source for c in make(stem, "learner").cells if "def train(" in c.source)
    write("lesson_train.py", train.partition("\n")[2])
    write("lesson_data.py", solved(stem, 2, "worker.seed", "worker_id"))
    assert "repeats on every rank" in check("script-all-clear", "lesson_train.py").message


def test_a_tensor_per_row_is_told_of_open_files_and_of_a_limit_that_is_higher():
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    own = dataset(
        "return self.rows[index]",
        init="self.rows = [torch.ones(3) for _ in range(samples)]",
        top=f"import resource; resource.setrlimit(resource.RLIMIT_NOFILE, (4096, {hard}))",
    )
    message = check("small-pickle", own).message
    assert "Keep one large tensor" in message
    assert "ulimit -n 16384" in message
    assert "Traceback" not in message


def test_a_fork_that_is_timed_to_miss_the_lock_fails():
    stem = "10_when_workers_go_wrong"
    library = next(c.source for c in make(stem, "learner").cells if "def refresh(" in c.source)
    write("lesson_catalogue.py", library.partition("\n")[2])
    timed = "import time; time.sleep(1.03)\n    for batch"
    write("answer.py", solved(stem, 1, '"spawn"', '"fork"').replace("for batch", timed))
    assert "It still hangs" in check("end-the-deadlock", "answer.py").message
