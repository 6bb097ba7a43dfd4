"""Runs one job under the probe and the recorder, from its first process to its last."""

import contextlib
import errno
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil

import labkit
from labkit import host
from labkit.host import gpu, machine
from labkit.host.tree import alive, descendants
from labkit.launch import keeper, limits, warm
from labkit.launch.recorder import Recorder
from labkit.records import folders
from labkit.records.run import Meta, Purpose, Run, Status, new_run_id

BOOT = Path(labkit.__file__).with_name("probe") / "boot"
GRACE_S = 2.0  # How long a failing or interrupted job may take to end by itself.
Ending = tuple[Status, str | None]  # With the reason.


@dataclass(frozen=True, kw_only=True)
class Job:
    prepare: Callable[[Path], tuple[list[str], dict[str, str]]]
    """From the scratch folder to the command and its extra environment variables."""
    purpose: Purpose
    timeout_s: float | None
    readers: int | None = None
    """How many processes reach the end of an epoch together, where that is known."""
    warm: bool = False


@dataclass
class Control:
    """Lets another thread, or a signal handler, follow a run and stop it."""

    cancel: threading.Event = field(default_factory=threading.Event)
    on_update: Callable[[Run], None] = lambda _: None
    signals: list[int] = field(default_factory=list)
    """Signals that wait to be passed on to the job."""
    interrupted: bool = False


def supervise(job: Job, out: Path | None, control: Control) -> Run:
    """Run the job to its end. A KeyboardInterrupt stops it and is noted in `control`."""
    limits.check_disk(out)
    if job.warm:
        warm.wait(control.cancel)
    with gpu.hold(), contextlib.closing(_Session(job, out, control)) as session:
        ending: Ending | None
        try:
            session.start()
            ending = session.follow()
        except KeyboardInterrupt:
            control.interrupted = True
            ending = "cancelled", "The run was interrupted."
            session.interrupt()
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            ending = "failed", f"The disk of {session.folder} is full. Free some space."
        return session.finish(ending)


class _Session:
    def __init__(self, job: Job, out: Path | None, control: Control) -> None:
        self.job, self.control, self.watching = job, control, job.purpose["mode"] == "watch"
        self.budget = limits.budget()
        meta: Meta = {
            "run_id": new_run_id(),
            "labkit": labkit.__version__,
            "status": "running",
            "began": time.time(),
            "machine": machine.describe(),
            "memory_gaps": host.system.memory_gaps(),
            "gpu_before": gpu.read(),
            **job.purpose,
        }
        self.run = Run(meta)
        self.scratch = Path(tempfile.mkdtemp(prefix="labkit-"))
        self.folder = (out or self.scratch) / meta["run_id"]
        self.recorder = Recorder(self.run, self.folder, self.scratch, job.readers)
        self.popen: subprocess.Popen[bytes] | None = None
        self.keeper: psutil.Process | None = None
        self.process: psutil.Process | None = None
        self.started = False
        self.killed: tuple[float, str] | None = None
        self.cpu_before = _others_cpu_s()

    def start(self) -> None:
        self.folder.mkdir(mode=0o700)
        folders.write_meta(self.folder, self.run.meta)
        if self.control.cancel.is_set():
            return
        command, variables = self.job.prepare(self.scratch)
        variables |= {
            "LABKIT_RUN": str(self.folder),
            "LABKIT_SCRATCH": str(self.scratch),
            "LABKIT_MODE": "watch" if self.watching else "experiment",
            "LABKIT_SELF_REPORT": "1" if not host.system.shows_others_uss else "",
            "PYTHONPATH": os.pathsep.join(filter(None, [str(BOOT), os.environ.get("PYTHONPATH")])),
        }
        log = self.folder / "output.log"
        request = {
            "command": command,
            "variables": variables,
            "scratch": str(self.scratch),
            "owner": os.getpid(),
            "watching": self.watching,
            "log": str(log),
        }
        self.started = True
        if self.job.warm:
            return warm.submit(request)
        argv = [sys.executable, "-P", "-m", "labkit.launch.keeper", json.dumps(request)]
        if self.watching:  # The script keeps the caller's terminal, input, output and descriptors.
            session: Mapping[str, Any] = (
                {} if host.system.in_foreground() else host.system.own_session
            )
            self.popen = subprocess.Popen(argv, close_fds=False, **session)
            return
        with log.open("ab") as output:
            self.popen = subprocess.Popen(
                argv,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                **host.system.own_session,
            )

    def follow(self) -> Ending | None:
        """Watch until the job exits (None), or until it must be stopped (status and reason)."""
        shown = guarded = 0.0
        while not (self.scratch / "exit.json").exists():
            if self.control.cancel.is_set():
                return "cancelled", "The run was cancelled."
            timeout_s = self.job.timeout_s
            if timeout_s is not None and time.time() > self.run.meta["began"] + timeout_s:
                advice = "" if self.watching else " Raise timeout_s if it needs longer."
                return "timeout", f"The run was stopped after {timeout_s:g} s.{advice}"
            if self._meet_keeper():
                assert self.keeper
                self.recorder.step(self.keeper)
                self._pass_signals()
            if time.time() > guarded + (1 if self.watching else 0.1):
                guarded = time.time()
                if trouble := self._trouble():
                    return "failed", trouble[0]
            if len(self.run.memory) > shown:
                shown = len(self.run.memory)
                self.control.on_update(self.run)
            time.sleep(0.05 if self.watching else 0.01)
        return None

    def interrupt(self) -> None:
        """Give a watched script the Ctrl-C that it would have had, and a moment to act on it."""
        if self.watching and self.process is not None:
            if not host.system.in_foreground():
                self.control.signals.append(signal.SIGINT)
                self._pass_signals()
            with contextlib.suppress(KeyboardInterrupt):
                self._wait_for_exit(GRACE_S)

    def finish(self, ending: Ending | None) -> Run:
        if ending is not None and self.keeper is not None:
            with contextlib.suppress(OSError):
                self.recorder.sample(self.keeper)
        exited = self._stop()
        meta = self.run.meta
        meta["wall_s"] = time.time() - meta["began"]
        meta["exit_code"] = code = exited.get("code")
        if ending is None:
            stopped = code in (-signal.SIGINT, -signal.SIGTERM) and self.watching
            status: Status = "ok" if code == 0 else "cancelled" if stopped else "failed"
            ending = status, None
        meta["status"], meta["error"] = ending
        if "cpu_s" in exited and host.system.adopts_orphans:
            others = _others_cpu_s() - self.cpu_before - exited["cpu_s"]
            meta["other_load_cores"] = round(max(0.0, others / meta["wall_s"]), 2)
        with contextlib.suppress(OSError):  # On a full disk the caller still gets the run.
            self.recorder.finish()
            folders.write_meta(self.folder, meta)
        with contextlib.suppress(OSError):
            self.run.output = (self.folder / "output.log").read_text(errors="replace")
        return self.run

    def close(self) -> None:
        self._stop()
        shutil.rmtree(self.scratch, ignore_errors=True)
        if self.popen is not None:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.popen.wait(3)
            self.popen.kill()
            self.popen.wait()
        elif self.keeper is not None:
            deadline = time.time() + 3
            while alive(self.keeper) and time.time() < deadline:
                time.sleep(0.002)

    def _meet_keeper(self) -> bool:
        if self.keeper is None and (file := self.scratch / "keeper.json").exists():
            pids = json.loads(file.read_text())
            with contextlib.suppress(psutil.Error):
                self.keeper = psutil.Process(pids["keeper"])
                self.process = psutil.Process(pids["job"])
        return self.keeper is not None

    def _keeper_gone(self) -> bool:
        if self.popen is not None:
            return self.popen.poll() is not None
        return not self.started or (self.keeper is not None and not alive(self.keeper))

    def _pass_signals(self) -> None:
        while self.control.signals and self.process is not None:
            with contextlib.suppress(psutil.Error, ValueError):
                self.process.send_signal(self.control.signals.pop(0))

    def _trouble(self) -> tuple[str | None] | None:
        """Why the job must be stopped now. `(None,)` leaves the telling to its own traceback."""
        if self._keeper_gone():
            return ("The process that labkit started to hold the run ended early.",)
        if self.watching:
            return None
        allowed, source = self.budget
        free, limit = machine.free_memory()
        if self.recorder.total_mib > allowed or free < limits.RESERVE_MIB:
            over = f"its limit of {allowed:,.0f} MiB ({source})"
            over = over if self.recorder.total_mib > allowed else f"what is free of {limit}"
            return (f"The run was stopped as it grew past {over}. Lower num_workers or samples.",)
        # A rank can wait for ever on a worker that died while it was starting.
        for pid in self.recorder.family if not self.killed else ():
            if (name := host.system.killed_by(pid)) and name != "SIGTERM":
                self.killed = time.time(), f"Process {pid} was killed by {name}."
        first_error = self.recorder.first_error
        if first_error is not None and time.time() > first_error + GRACE_S:
            return (None,)
        if self.killed and time.time() > self.killed[0] + GRACE_S:
            return (self.killed[1],)
        return None

    def _wait_for_exit(self, seconds: float) -> None:
        deadline = time.time() + seconds
        while not (self.scratch / "exit.json").exists() and time.time() < deadline:
            self._meet_keeper()
            if self._keeper_gone():
                return
            time.sleep(0.005)

    def _stop(self) -> dict[str, Any]:
        """Have the keeper end the job. If the keeper is gone, end what was seen of it."""
        file = self.scratch / "exit.json"
        with contextlib.suppress(OSError):
            (self.scratch / "stop").touch()
            self._wait_for_exit(9)
            return json.loads(file.read_text())
        self.started = False
        known = {*self.recorder.processes.values(), *filter(None, [self.process])}

        def family() -> set[psutil.Process]:
            known.update([child for process in known for child in descendants(process)])
            return known

        keeper.end(family, self.folder)
        return {}


def _others_cpu_s() -> float:
    """CPU seconds that this machine has spent so far, on anything but this process."""
    times = psutil.cpu_times()
    return times.user + times.system + getattr(times, "nice", 0) - time.process_time()
