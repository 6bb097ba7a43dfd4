"""A run folder holds nothing of the user's data, and nobody else can read it."""

import os
import pickle
import stat
import sys
from pathlib import Path

import pytest
from helpers import LABKIT, call, only, write

import labkit
from labkit.diagnose.watch import job_for
from labkit.probe.loader.survey import fingerprint

JOB = """
    import random
    from torch.utils.data import DataLoader

    class Attributes(dict):
        def __init__(self, **items):
            super().__init__(items)
            self.__dict__ = self

    class Patients:
        def __init__(self):
            self.notes = {"secret_one": [str(n) * 9 for n in range(10**5)]}
            self.noise = Attributes(secret_two=random.Random(0))
        def __len__(self):
            return 40
        def __getitem__(self, index):
            next(iter(self.noise.values())).random()
            return f"diagnosis {index}"

    list(DataLoader(Patients(), 4, num_workers=2, multiprocessing_context="fork"))
"""


def test_no_key_or_argument_is_stored_and_a_sample_cannot_be_guessed_from_its_digest():
    command = [sys.executable, write("job.py", JOB), "-m", "secret_three"]
    first, second = (labkit.watch(command, out="runs") for _ in range(2))
    assert only(first)["command"].endswith(" job.py")
    assert list(first.findings["where"]) == ["dataset.noise[#0]"]
    labkit.report(first).save("runs/report.html")
    stored = b"".join(file.read_bytes() for file in Path("runs").rglob("*.*"))
    salt = first.runs[0].salt
    assert b"secret" not in stored
    assert salt not in stored + pickle.dumps(first)
    assert fingerprint("diagnosis 0", salt=salt).encode() in stored
    assert fingerprint("diagnosis 0").encode() not in stored
    marks = [set(one.table("readers")["prints"].sum()) for one in (first, second)]
    assert marks[0].isdisjoint(marks[1])


@pytest.mark.quick
@pytest.mark.linux("it names sh and env")
@pytest.mark.parametrize(
    ("words", "name"),
    [
        ("python -m package.train -m secret", "python package.train"),
        ("python -u job.py -m secret other.py", "python job.py"),
        (
            "python -m torch.distributed.run -m train -m secret",
            "python torch.distributed.run train",
        ),
        ("python -m torch.distributed.run job.py -m secret", "python torch.distributed.run job.py"),
        ("python -c pass -m secret", "python"),
        ("python missing.py -m secret", "python"),
        ("python tool -m secret", "python"),
        ("sh tool -m secret", "sh"),
        ("env -m secret python -m train", "env train"),
    ],
)
def test_only_the_program_its_launchers_and_its_script_are_stored(words, name):
    for file in ("job.py", "other.py", "tool"):
        Path(file).touch()
    assert job_for(words, None, 30).purpose["command"] == name


def modes(folder):
    paths = (path for path in Path(folder).rglob("*") if not path.parent.name.startswith("run-"))
    return {
        path.name[:4] if path.name.startswith("run-") else path.name: mode(path) for path in paths
    }


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.first_case_only
@pytest.mark.parametrize(
    ("own", "above", "file"),
    [(0o755, 0o700, 0o600), (0o2770, 0o3730, 0o640), (0o1777, 0o1733, 0o644)],
)
def test_runs_are_private_and_a_shared_folder_stays_usable(own, above, file):
    os.mkdir("class")
    os.chmod("class", own)
    call([*LABKIT, "watch", "--out", "class/week/mine", "--", "true"], umask=0o022)
    call([*LABKIT, "report", "class/week/mine"], umask=0o022)
    call([*LABKIT, "report", "class/week/mine", "--html", "class/handed-in.html"], umask=0o022)
    folder = 0o700 | own & stat.S_ISGID
    assert modes("class") == {
        "week": above,
        "handed-in.html": file,
        **dict.fromkeys(["mine", "run-"], folder),
        **dict.fromkeys(["labkit.json", "summary.csv", "report.html"], 0o600),
    }
