import ast
import builtins
import json
import shutil
import sys
from pathlib import Path

import pytest
from helpers import FIXTURES, ROOT, call, write

import labkit
from labkit.analysis.tables import loading

pytestmark = pytest.mark.quick


@pytest.mark.parametrize(
    ("attempt", "built_in"),
    [
        (lambda: labkit.Experiment(ranks=0), ValueError),
        (lambda: labkit.Experiment(rank=1), TypeError),
        (lambda: labkit.run(dataset="gone.py:Own"), FileNotFoundError),
        (lambda: labkit.run(dataset=write("own.py", "class Own(") + ":Own"), SyntaxError),
        (lambda: labkit.watch("python 'train.py"), ValueError),
        (lambda: labkit.load(write("summary.csv", "a,b")), ValueError),
        (lambda: labkit.run(out=write("file", "")), FileExistsError),
        (lambda: labkit.Results()[0], IndexError),
        (lambda: labkit.SharedList([1])[1], IndexError),
        (lambda: labkit.SharedList.open("gone"), FileNotFoundError),
        (lambda: labkit.SharedList.open(write("other", "text")), OSError),
    ],
)
def test_bad_input_raises_a_labkit_error_that_is_also_the_built_in_one(attempt, built_in):
    with pytest.raises(built_in) as caught:
        attempt()
    assert isinstance(caught.value, labkit.LabkitError)


def test_no_message_is_raised_as_a_bare_built_in_exception():
    """The job is a training script like any other. Python needs the two that are left out."""
    found = [
        f"{file.name}:{node.lineno}"
        for file in (ROOT / "labkit").rglob("*.py")
        for node in ast.walk(ast.parse(file.read_text()))
        if isinstance(node, ast.Raise) and isinstance(node.exc, ast.Call)
        if (name := getattr(node.exc.func, "id", "")) in dir(builtins)
        and name not in ("AttributeError", "KeyboardInterrupt")
        and not isinstance(node.exc.args[0], ast.Name)
        and file.parent.name != "job"
    ]
    assert found == []


def test_the_command_shows_a_bugs_traceback_and_only_a_line_for_bad_input():
    broken = "import labkit.cli, labkit; labkit.doctor = lambda: len(1); labkit.cli.main()"
    bug = call([sys.executable, "-c", broken, "doctor"])
    assert (bug.returncode, "Traceback" in bug.stderr) == (1, True)
    bad = call([sys.executable, "-c", broken, "run", "--ranks", "none"])
    assert (bad.returncode, len(bad.stderr.splitlines())) == (2, 1)


def test_a_bug_in_a_table_is_not_called_a_damaged_run(monkeypatch):
    monkeypatch.setattr(loading, "median", lambda _: {}["bug"])
    with pytest.raises(KeyError, match="bug"):
        labkit.load(FIXTURES / "v1").table("startup")


@pytest.mark.parametrize(
    ("name", "key"), [("events.jsonl", "worker_pid"), ("memory.jsonl", "processes")]
)
def test_a_record_with_a_wrong_field_is_damage_and_the_field_is_named(name, key):
    file = next(Path(shutil.copytree(FIXTURES / "v1", "runs")).glob(f"*/{name}"))
    records = [json.loads(line) for line in file.read_text().splitlines()]
    next(record for record in records if key in record)[key] = "text"
    file.write_text("\n".join(map(json.dumps, records)))
    with pytest.raises(labkit.LabkitError, match=f"is damaged.*{key}"):
        labkit.load("runs").table("workers")
