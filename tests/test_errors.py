import ast
import builtins
import json
import shutil
import sys
from pathlib import Path

import pytest
from helpers import FIXTURES, ROOT, call, write

import labkit
from labkit.diagnose.watch import job_for
from labkit.experiment import parse_several
from labkit.measure.tables import loading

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


def some():
    return labkit.load(FIXTURES / "v1")


def loader():
    import torch

    return torch.utils.data.DataLoader(range(3))


@pytest.mark.parametrize(
    ("attempt", "words"),
    [
        (lambda: labkit.sweep(samples="2,500"), "could be one number or several"),
        (lambda: labkit.sweep(batch_size="1,024"), "could be one number or several"),
        (lambda: labkit.run(samples="2,500"), "without a comma"),
        (lambda: labkit.run(device="gpu"), 'For an NVIDIA GPU, use "cuda"'),
        (lambda: labkit.run(feed="producer", read_s=1), "Lower samples"),
        (lambda: labkit.watch(loader()), "use labkit.run(loader)"),
        (lambda: labkit.watch(7), "is no command"),
        (lambda: some().medians("first_batch"), "Did you mean 'first_batch_s'?"),
        (lambda: some().medians("status"), "no figure 'status'"),
        (lambda: some().why_missing("uss"), "no column 'uss'"),
        (lambda: labkit.plot.compare(some(), "speed"), "no figure 'speed'"),
        (lambda: labkit.plot.compare(some(), by="worker"), "Did you mean 'num_workers'?"),
        (lambda: labkit.plot.speed(some(), x="sample"), "Did you mean 'samples'?"),
        (lambda: labkit.lesson(99), "from 0 to 13"),
        (lambda: some().to_csv("absent/summary.csv"), "absent does not exist"),
        (lambda: some().report().save("absent/report.html"), "absent does not exist"),
        (lambda: some().save(write("file", "") + "/runs"), "is a file"),
    ],
)
def test_a_plain_error_names_the_cause_or_the_fix(attempt, words):
    with pytest.raises(labkit.LabkitError) as caught:
        attempt()
    assert words in str(caught.value)


def test_what_a_user_would_try_just_works(monkeypatch, tmp_path):
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path))
    runs = labkit.recorded("start-here")
    assert runs[0:2].runs == runs.runs[:2]
    assert labkit.lesson(7).name == labkit.lesson("07").name == "one-copy"
    assert parse_several("batch_size", "64,128") == [64, 128]
    assert parse_several("samples", "100, 200") == [100, 200]
    runs[0].report().save("~/report.html")
    runs.to_csv("~/summary.csv")
    assert Path("report.html").exists()
    write("upper.csv", "run_id,status,num_workers\na,OK,2")
    assert labkit.load("~/upper.csv").summary["status"][0] == "ok"
    script = Path(write("train.py", "")).absolute()
    for command in (script, "~/train.py", [sys.executable, "~/train.py"]):
        assert Path(job_for(command, None, 1).prepare(Path())[0][1]) == script


def test_no_message_is_raised_as_a_bare_built_in_exception():
    """The job and the checks' programs are scripts like any other. Python needs the two that are
    left out. An OSError with a number stands for the answer of a system call, and is no message.
    """
    found = [
        f"{file.name}:{node.lineno}"
        for file in (ROOT / "labkit").rglob("*.py")
        for node in ast.walk(ast.parse(file.read_text("utf-8")))
        if isinstance(node, ast.Raise) and isinstance(node.exc, ast.Call)
        if (name := getattr(node.exc.func, "id", "")) in dir(builtins)
        and name not in ("AttributeError", "KeyboardInterrupt")
        and not isinstance(node.exc.args[0], ast.Name)
        and not (name == "OSError" and len(node.exc.args) == 2)
        and file.parent.name not in ("job", "programs")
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


@pytest.mark.linux("it connects to a worker's own Unix socket")
def test_a_rank_that_is_killed_while_it_takes_a_batch_is_not_blamed_on_its_worker():
    source = """
        import os, socket, time
        from multiprocessing import resource_sharer

        class Fatal:
            def __init__(self, samples):
                self.samples = samples
            def __len__(self):
                return self.samples
            def __getitem__(self, index):
                address, _ = resource_sharer.DupFd(0)._id
                with socket.socket(socket.AF_UNIX) as rank:  # It hangs up, as a killed rank does.
                    rank.connect(address)
                time.sleep(0.3)
                os.kill(os.getppid(), 9)
                time.sleep(60)
        """
    dataset = f"{write('fatal.py', source)}:Fatal"
    job = labkit.Experiment(launcher="python", dataset=dataset, num_workers=1, start_method="fork")
    with pytest.warns(labkit.errors.RunWarning):
        results = labkit.run(job, samples=100)
    assert "killed by" in results.summary["error"][0]
    assert results.table("errors").empty
