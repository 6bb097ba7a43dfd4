"""A room's server: ordinary users, and daemons that cannot outlive their test."""

import contextlib
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest
from helpers import ROOT, isolated, running, wait_for

from labkit.measure import host

FIRST_UID = 61000
USERS = ("learner0", "learner1")
PATH = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"], "/usr/sbin"])
as_root = pytest.mark.skipif(not host.system.is_root(), reason="only root can become other users")


def needs(*programs, install):
    missing = [name for name in programs if not shutil.which(name, path=PATH)]
    return pytest.mark.skipif(bool(missing), reason=f"needs {', '.join(missing)}: {install}")


def show_python(shared):
    """Python or the checkout may lie in root's home. This shell line shows them, and nothing else."""
    hidden = {
        p for p in (Path(sys.base_prefix), Path(sys.prefix), ROOT) if Path.home() in p.parents
    }
    steps = [f"mkdir -p {shared}/visible", f"mount -t tmpfs -o mode=755 none {shared}/visible"]
    for path in hidden:
        inside = shlex.quote(f"{shared}/visible/{path.relative_to(Path.home())}")
        steps += [f"mkdir -p {inside}", f"mount --bind {shlex.quote(str(path))} {inside}"]
    return " && ".join([*steps, f"mount --rbind {shared}/visible {Path.home()}"])


class Room:
    """Has its own pids, /dev/shm and /etc/passwd, which adds `USERS`."""

    def __init__(self, folder):
        self.folder = folder
        self.environment = {"PATH": PATH, "TMPDIR": str(folder / "tmp"), "LANG": "C.UTF-8"}
        self.environment["PYTHONPATH"] = os.environ.get("PYTHONPATH", "")

    @classmethod
    @contextlib.contextmanager
    def made(cls):
        with tempfile.TemporaryDirectory() as name:
            folder, passwd = Path(name), Path("/etc/passwd").read_text()
            folder.chmod(0o755)
            (folder / "tmp").mkdir()
            (folder / "tmp").chmod(0o1777)
            for uid, user in enumerate(USERS, FIRST_UID):
                (folder / user).mkdir(mode=0o700)
                (folder / user / ".profile").write_text(
                    f"PATH={shlex.quote(PATH)}"
                )  # For terminals.
                os.chown(folder / user, uid, uid)
                passwd += f"{user}:x:{uid}:{uid}::{folder / user}:/bin/sh\n"
            (folder / "passwd").write_text(passwd)
            yield cls(folder)

    @contextlib.contextmanager
    def serving(self, script, own_network=False):
        """Run a shell script as process 1. When that ends, the kernel kills all the others."""
        steps = [show_python(self.folder), f"mount --bind {self.folder}/passwd /etc/passwd"]
        steps += ["mount -t tmpfs -o size=1g none /dev/shm"]
        if own_network:  # With 127.0.0.1 alone, getaddrinfo takes IPv4 to be missing.
            steps += ["ip link set lo up", "ip address add 127.0.0.2/8 dev lo"]
            steps += ["hostname localhost"]
        pids = ["unshare", "--pid", "--kill-child", "--mount-proc", "sh", "-c", script]
        command = isolated(" && ".join(steps), pids, "-mnu" if own_network else "-m")
        command = ["setpriv", "--pdeathsig=KILL", *command]  # Even if pytest is killed.
        with subprocess.Popen(command, cwd=self.folder, env=self.environment) as top:
            try:
                self.first = wait_for(lambda: _process_one(top), 20)
                yield self
            finally:
                everyone = psutil.Process(top.pid).children(recursive=True)
                top.kill()
                wait_for(lambda: not running(everyone), 20)

    def processes(self):
        return running(self.first.children(recursive=True))

    def leftovers(self):
        shared_memory = Path(f"/proc/{self.first.pid}/root/dev/shm")
        return [*shared_memory.iterdir(), *(self.folder / "tmp").glob("labkit-*")]

    def listening(self):
        found = set()
        for process in self.processes():
            with contextlib.suppress(psutil.Error):
                found |= {c.laddr for c in process.net_connections() if c.status == "LISTEN"}
        return found


def _process_one(top):
    for child in psutil.Process(top.pid).children():
        with contextlib.suppress(psutil.Error):
            if child.cmdline()[:2] == ["sh", "-c"]:
                return child
