"""The check of a learner's loader, as it tidies up after that loader."""

from pathlib import Path

from labkit.course.launchers import run_program

LEAVES_ITS_WORKER = """
import multiprocessing
import time

from labkit.course.checks.programs.loaders import observe
from labkit.measure.launch.guard import FAILING_S


def load(dataset, batches, num_workers, prefetch_factor):
    multiprocessing.Process(target=time.sleep, args=[60], daemon=True).start()
    time.sleep(2)
    yield [0]


if __name__ == "__main__":
    print(observe(load, "order", 1, 1)["ending"])
    time.sleep(FAILING_S + 2)  # As long as the rest of the check takes on a busy machine.
"""


def test_ending_the_workers_that_a_loader_left_is_not_taken_for_a_crash():
    Path("leaves.py").write_text(LEAVES_ITS_WORKER)
    results = run_program("leaves.py")
    assert results.summary["status"].tolist() == ["ok"], results.summary["error"].tolist()
    assert results.runs[0].output.strip() == "the end"
