"""Several ordinary users, each with a real kernel, run experiments on one machine at once."""

import os
import stat
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest
from helpers import LABKIT, call, dataset, full, isolated, wait_for
from room import FIRST_UID, as_root, show_python

import labkit

KERNEL = """
import sys
from jupyter_client.manager import run_kernel
with run_kernel(startup_timeout=300) as client:
    sys.exit(client.execute_interactive(sys.argv[1])["content"]["status"] != "ok")
"""


@pytest.fixture
def shared(monkeypatch):
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o1777)
        monkeypatch.chdir(folder)
        yield Path(folder)


def as_user(number, shared, *command):
    uid = FIRST_UID + number
    switch = ["setpriv", f"--reuid={uid}", f"--regid={uid}", "--clear-groups"]
    home = ["env", f"HOME={shared}/home-{number}", f"USER=learner{number}", f"TMPDIR={shared}"]
    return isolated(show_python(shared), [*switch, *home, *command])


def listening(learner):
    family = {child.pid for child in psutil.Process(learner.pid).children(recursive=True)}
    return {c.laddr for c in psutil.net_connections() if c.pid in family and c.status == "LISTEN"}


@as_root
@pytest.mark.parametrize("users", [2, pytest.param(8, marks=full)])
def test_they_share_nothing_and_cannot_read_each_others_runs(shared, users):
    wait = "[time.sleep(0.1) for _ in range(3000) if not os.path.exists('go')]"
    own = dataset(init=f"open(f'waiting-{{os.getpid()}}', 'w').close(); {wait}")
    settings = {"launcher": "warm", "dataset": own, "samples": 2000}
    learners = []
    try:
        for n in range(users):
            cell = f"import labkit; labkit.run(**{settings!r}, out='runs-{n}')"
            learners.append(
                subprocess.Popen(as_user(n, shared, sys.executable, "-c", KERNEL, cell))
            )
        wait_for(lambda: len(list(shared.glob("waiting-*"))) == 2 * users, 280)

        addresses = [address for learner in learners for address in listening(learner)]
        assert len(set(addresses)) == len(addresses) >= 2 * users
        assert {address.ip for address in addresses} == {"127.0.0.1"}
        for pattern in ("labkit-*", "runs-*"):
            folders = [folder.stat() for folder in shared.glob(pattern)]
            assert sorted(folder.st_uid - FIRST_UID for folder in folders) == list(range(users))
            assert {stat.S_IMODE(folder.st_mode) for folder in folders} == {0o700}
    finally:
        Path("go").touch()
        codes = [learner.wait() for learner in learners]
    assert codes == [0] * users
    assert not list(shared.glob("labkit-*"))
    assert "is not readable" in call(as_user(1, shared, *LABKIT, "report", "runs-0")).stderr
    Path("locked").mkdir(0o555)
    refused = call(as_user(1, shared, *LABKIT, "run", "--out", "locked/runs")).stderr
    assert "locked is read-only for you. Give a folder" in refused
    summary = labkit.load(sorted(shared.glob("runs-*"))).summary
    assert (summary["source"].nunique(), set(summary["status"])) == (users, {"ok"})
