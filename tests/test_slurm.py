"""The batch script of docs/findings.md, sent by an ordinary user to a real Slurm of one node."""

import re
import secrets
import time

import pytest
from helpers import ROOT, call, full, problems, wait_for, write
from room import FIRST_UID, USERS, Room, as_root, needs

import labkit

INSTALL = "apt-get install slurmctld slurmd slurm-client munge iproute2"
pytestmark = [
    full,
    as_root,
    needs("slurmctld", "slurmd", "sbatch", "munged", "ip", install=INSTALL),
]

CONFIG = """
    ClusterName=room
    SlurmctldHost=localhost
    AuthInfo=socket={0}/munge.socket
    StateSaveLocation={0}/state
    SlurmdSpoolDir={0}/spool
    SlurmctldPidFile={0}/slurmctld.pid
    SlurmdPidFile={0}/slurmd.pid
    MailProg=/bin/true
    ProctrackType=proctrack/linuxproc
    SelectType=select/cons_tres
    SelectTypeParameters=CR_CPU_Memory
    SlurmdParameters=config_overrides
    NodeName=localhost CPUs=2 RealMemory=4000
    PartitionName=all Nodes=ALL Default=YES
"""
DAEMONS = """
    munged -F --key-file=munge.key --socket=$PWD/munge.socket --pid-file=munge.pid --seed-file=seed &
    until [ -S munge.socket ]; do sleep 0.1; done
    slurmctld -D & slurmd -D & wait
"""
TRAIN = """
    import os, signal, sys, time
    from pathlib import Path
    import torch.distributed as dist
    from torch.utils.data import DataLoader, DistributedSampler

    rank, heard = os.environ.get("RANK", "0"), []
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
    sampler = DistributedSampler(range(200), int(os.environ.get("WORLD_SIZE", 1)), int(rank))
    loader = DataLoader(range(200), 10, sampler=sampler, num_workers=1)
    signal.signal(signal.SIGTERM, lambda *_: heard.append("SIGTERM"))
    try:
        for epoch in range(int(os.environ["EPOCHS"])):
            sampler.set_epoch(epoch)
            for batch in loader:
                time.sleep(0.1)
                if heard:
                    sys.exit()
            Path(f"ready-{rank}").touch()
    finally:  # A checkpoint that takes its time.
        time.sleep(float(os.environ["SAVING_S"]))
        Path(f"saved-{rank}").write_text(" ".join(heard))
"""


@pytest.fixture(scope="module")
def slurm():
    with Room.made() as room:
        room.environment["SLURM_CONF"] = write(
            room.folder / "slurm.conf", CONFIG.format(room.folder)
        )
        (room.folder / "munge.key").touch(0o600)
        (room.folder / "munge.key").write_bytes(secrets.token_bytes(128))
        # Slurm and torchrun listen on every interface, so loopback must be the only one.
        with room.serving(DAEMONS, own_network=True):
            assert "idle" in wait_for(lambda: ask(room, "sinfo", "-h", "-t", "idle"), 60)
            assert re.findall(r"^\d+: (\w+)", ask(room, "ip", "link", "show", "up"), re.M) == ["lo"]
            yield room


def ask(room, *command):
    enter = [
        "nsenter",
        f"--target={room.first.pid}",
        *f"-m -n -u -p -S{FIRST_UID} -G{FIRST_UID}".split(),
    ]
    there = ["env", f"--chdir={room.folder / USERS[0]}", f"HOME={room.folder / USERS[0]}"]
    done = call([*enter, *there, *command], env=room.environment)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def documented():
    page = (ROOT / "docs/findings.md").read_text()
    script = re.search(r"Slurm batch script:\s+```bash\n(.*?)```", page, re.S)[1]
    return script.replace("--nproc-per-node 4", "--nproc-per-node 2")


@pytest.mark.parametrize(
    ("launcher", "state", "saving_s"),
    [
        ("torchrun", "COMPLETED", 0),
        ("torchrun", "CANCELLED", 2),
        ("torchrun", "TIMEOUT", 2),
        ("python", "CANCELLED", 0),
        ("python", "CANCELLED", 2),
    ],
)
def test_the_script_saves_and_the_run_is_reported(slurm, launcher, state, saving_s):
    home, ranks = slurm.folder / USERS[0], 2 if launcher == "torchrun" else 1
    for file in [*home.glob("ready-*"), *home.glob("saved-*")]:
        file.unlink()
    script = documented()
    if launcher == "python":
        script = re.sub(r"torchrun .* train.py", "python train.py", script, flags=re.S)
    settings = f"export EPOCHS={2 if state == 'COMPLETED' else 1000} SAVING_S={saving_s}"
    write(home / "train.py", TRAIN)
    write(home / "job.sh", f"#!/bin/bash\n{settings}\n{script}")
    limit = f"--time={1 if state == 'TIMEOUT' else 5}"
    job = ask(slurm, "sbatch", "--parsable", "--mem=3000", "-c2", limit, "job.sh")
    wait_for(lambda: len(list(home.glob("ready-*"))) == ranks)
    if state == "CANCELLED":
        ask(slurm, "scancel", job)
    wait_for(lambda: time.sleep(1) or not ask(slurm, "squeue", "-h"), 200)

    log = (home / f"slurm-{job}.out").read_text()
    assert ask(slurm, "squeue", "-h", "-tall", "-j", job, "-o%T") == state, log
    saved = [file.read_text() for file in home.glob("saved-*")]
    assert [("SIGTERM" in text) for text in saved] == [state != "COMPLETED"] * ranks, log
    results = labkit.load(home / f"runs/{job}")
    assert list(results.summary["status"]) == ["ok" if state == "COMPLETED" else "cancelled"], log
    assert problems(results).empty, str(results)
    first_line = ask(slurm, "labkit", "report", f"runs/{job}").splitlines()[0]
    assert ("no problem found" if state == "COMPLETED" else "stopped after") in first_line
    wait_for(lambda: all(process.uids().real == 0 for process in slurm.processes()), 10)
    assert not slurm.leftovers()
