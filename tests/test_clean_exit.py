"""The DDP scripts that labkit hands out leave no thread of gloo's to abort Python's exit."""

import re
from pathlib import Path

import pytest
from helpers import only
from lesson_source import make

from labkit import Experiment
from labkit.course.launchers import run_program
from labkit.course.mystery.case import case_for

PRINT_THREADS = (
    "import pathlib; "
    "names = [file.read_text().strip() for file in pathlib.Path('/proc/self/task').glob('*/comm')]; "
    "print(f'threads: {names}\\n', end='')"
)


def threads_after_the_group(script, ranks=None):
    """The names of each rank's threads, just after `destroy_process_group`."""
    destroy = "dist.destroy_process_group()"
    Path("train.py").write_text(script.replace(destroy, f"{destroy}; {PRINT_THREADS}"))
    results = run_program("train.py", ranks=ranks)
    only(results)
    return re.findall(r"threads: (.*)", results.runs[0].output)


@pytest.mark.first_case_only
@pytest.mark.parametrize(
    "script",
    [
        Experiment(samples=100).script(),
        Experiment(samples=41, split="slice", batch_size=5).script(),
        case_for("anyone").script([]),
    ],
    ids=["experiment", "experiment with join", "mystery"],
)
def test_a_generated_script_ends_the_threads_of_gloo(script):
    first, second = threads_after_the_group(script)
    assert "gloo" not in first + second


@pytest.mark.first_case_only
@pytest.mark.parametrize(
    ("stem", "file"),
    [
        ("04_splitting_data", "lesson_join.py"),
        ("03_first_ddp_script", "hello.py"),
        ("03_first_ddp_script", "my_ddp.py"),
        ("09_producer_and_throughput", "lesson_upload.py"),
    ],
)
def test_a_lessons_script_ends_the_threads_of_gloo(stem, file):
    header = f"%%writefile {file}\n"
    (cell,) = (cell for cell in make(stem, "solution").cells if cell.source.startswith(header))
    first, second = threads_after_the_group(cell.source.removeprefix(header), ranks=2)
    assert "gloo" not in first + second
