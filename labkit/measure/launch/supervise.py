"""Runs one job under the probe and the recorder, from its first process to its last.

A session starts a keeper, which starts the job. The run is then "running", and the session goes round
a loop: fetch the keeper's news, decide whether the job must end, and let the recorder take a step.
If labkit ends the job, `ending` says why. The keeper's last news ends the loop, and the run gets its
final status: "ok", "failed", "timeout" or "cancelled".
"""

import contextlib
import json
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil

import labkit
from labkit.errors import warn
from labkit.measure import host
from labkit.measure.host import gpu, machine
from labkit.measure.host.files import write_text
from labkit.measure.host.tree import GONE, alive, asks_to_stop, descendants, kill_all
from labkit.measure.launch import limits, warm
from labkit.measure.launch.guard import Guard
from labkit.measure.launch.mailbox import ANSWER_S, Mailbox
from labkit.measure.launch.recorder import Recorder
from labkit.measure.records import folders
from labkit.measure.records.run import Meta, Purpose, Run, Status, new_run_id
from labkit.probe import channels

BOOT = Path(labkit.__file__).with_name("probe") / "boot"
KEEPER_GONE = "the process that labkit started to hold the run ended early"
RANKS_GO_ON = "the command exited while its ranks were still running"
NO_LOADER = "The script ended before it read a batch. Does the dataset's code call sys.exit(0)?"
INTERRUPTED = "The run was interrupted."
follower: ContextVar[Callable[[Run], None]] = ContextVar("follower", default=lambda _: None)
"""A new `Control`'s `on_update`, so that a caller can follow runs that other code starts."""


@dataclass(frozen=True, kw_only=True)
class Job:
    prepare: Callable[[Path], tuple[list[str], dict[str, str]]]
    """From the scratch folder to the command and its extra environment variables."""
    purpose: Purpose
    script: str = ""
    """The text of the script that the command runs, if it is to be kept with the run."""
    timeout_s: float | None
    grace_s: float = 0
    """From SIGTERM to SIGKILL."""
    readers: int | None = None
    """How many processes reach the end of an epoch together, where that is known."""
    warm: bool = False
    steer: Callable[[Recorder], bool] | None = None
    """Is called as the job runs, and returns whether to kill it. No signal reaches such a job."""
    undo: Path | None = None
    """The folder for copies of the files that the job changes. They are put back after it."""
    announce: Callable[[Run], None] | None = None
    """Is called when the job has been silent for long, and again if it then goes on."""
    review: Callable[[Recorder, psutil.Process], None] | None = None
    """Is called with the recorder and the keeper, after each reading of memory."""


@dataclass
class Control:
    """Lets another thread, or a signal handler, follow a run and stop it."""

    cancel: threading.Event = field(default_factory=threading.Event)
    on_update: Callable[[Run], None] = field(default_factory=follower.get)
    signals: list[int] = field(default_factory=list)
    """Signals that wait to be passed on to the job."""
    interrupted: bool = False
    asked_to_stop: bool = False
    """One of the signals was such a request."""
    runs: list[Run] = field(default_factory=list)
    """Every run so far, from the moment it starts."""


def supervise(job: Job, out: Path | None, control: Control) -> Run:
    """Run the job to its end. A KeyboardInterrupt stops it and is noted in `control`."""
    limits.check_disk(out)
    if job.warm:
        warm.wait(control.cancel)
    with gpu.keep_open(), contextlib.closing(_Session(job, out, control)) as session:
        control.runs.append(session.run)
        must_start = True
        while session.run.meta["status"] == "running":
            try:
                if must_start:
                    must_start = False
                    session.start()
                session.follow()
            except KeyboardInterrupt:
                session.interrupts += 1  # The second ends the grace.
                control.interrupted = True
        return session.run


class _Session:
    def __init__(self, job: Job, out: Path | None, control: Control) -> None:
        self.job = job
        self.control = control
        self.watching = job.purpose["mode"] == "watch"
        self.guard = Guard()
        gpus = gpu.read()
        self.meta: Meta = {
            "run_id": new_run_id(),
            "labkit": labkit.__version__,
            "status": "running",
            "began": time.time(),
            "owner": os.getpid(),
            "machine": machine.describe(),
            "memory_gaps": host.system.memory_gaps(),
            "memory_limit": machine.memory_limit(),
            "gpu_before": gpu.keeping_only(set(), gpus),
            "cpus": host.system.cpus(),
            **job.purpose,
        }
        self.run = Run(self.meta, script=job.script, salt=secrets.token_hex(16).encode())
        self.scratch = Path(tempfile.mkdtemp(prefix="labkit-")).resolve()
        self.folder = (out or self.scratch) / self.run.id
        self.mailbox = Mailbox(self.scratch, create=True)
        self.recorder = Recorder(self.run, self.folder, self.mailbox, job.readers)
        self.recorder.strangers = gpu.pids_in(gpus)
        if job.steer:
            self.recorder.rest_ratio = 40
            self.recorder.listens = False
        if announce := job.announce:
            self.recorder.listener.announce = lambda: announce(self.run)
        self.popen: subprocess.Popen[bytes] | None = None
        self.keeper: psutil.Process | None = None
        self.process: psutil.Process | None = None
        self.started = self.said_left = False
        self.interrupts = 0
        self.ending: tuple[Status, str | None] | None = None  # Why labkit stops the job.
        self.stop_asked: float | None = None
        self.cpu_before = machine.others_cpu_s()

    def start(self) -> None:
        """Make the run's folder, and start the keeper or have the warm server fork one."""
        self.folder.mkdir(mode=0o700)
        folders.write_meta(self.folder, self.meta)
        if self.run.script:
            write_text(self.folder / folders.SCRIPT, self.run.script)
        if self.control.cancel.is_set():
            return
        (self.scratch / channels.SALT).write_bytes(self.run.salt)
        command, variables = self.job.prepare(self.scratch)
        variables |= {
            channels.RUN_FOLDER: str(self.folder),
            channels.SCRATCH_FOLDER: str(self.scratch),
            channels.CLOCK_ZERO: repr(time.time() - time.perf_counter()),
            channels.MODE: self.meta["mode"],
            channels.REPORTS_OWN_MEMORY: "" if host.system.shows_others_uss else "1",
            "PYTHONPATH": os.pathsep.join(filter(None, [str(BOOT), os.environ.get("PYTHONPATH")])),
        }
        log = self.folder / "output.log"
        request = {
            "command": command,
            "variables": variables,
            "scratch": str(self.scratch),
            "owner": os.getpid(),
            "watching": self.watching and not self.job.steer,
            "undo": self.job.undo and str(self.job.undo),
            "grace_s": self.job.grace_s,
            "log": str(log),
        }
        argv = [sys.executable, "-P", "-m", "labkit.measure.launch.keeper", json.dumps(request)]
        if self.job.warm:
            warm.submit(request)
        elif self.watching:  # The script keeps the caller's terminal, streams and descriptors.
            hears_ctrl_c = host.system.in_foreground() and not self.job.steer
            session: Mapping[str, Any] = {} if hears_ctrl_c else host.system.own_session
            self.popen = subprocess.Popen(argv, close_fds=False, **session)
        else:
            with log.open("ab") as output:
                self.popen = subprocess.Popen(
                    argv,
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    **host.system.own_session,
                )
        self.started = True

    def follow(self) -> None:
        """Record until no process is left. After an interrupt it is simply called again."""
        shown = len(self.run.memory)
        while True:
            gone = self._keeper_gone()
            news = self.mailbox.fetch_news()
            if "cpu_s" in news:
                break
            self._meet_keeper()
            self._decide()
            late = self.ending and time.time() > (self.stop_asked or 0) + 2 * self.job.grace_s + 15
            if (gone or late) and not self._goes_on_alone():
                break
            if self.keeper is not None and (self.watching or self.ending is None):
                self.recorder.step(self.keeper)
            self._report_leftovers()
            is_ending = self.stop_asked or "code" in news
            runs_freely = self.watching and not self.job.steer and not is_ending
            if len(self.run.memory) > shown:
                shown = len(self.run.memory)
                if self.job.review and self.keeper and runs_freely:
                    self.job.review(self.recorder, self.keeper)
                self.control.on_update(self.run)
            self._pause(long=runs_freely and self.recorder.may_rest())
        self._finish()

    def _pause(self, long: bool) -> None:
        """Wait until the next round. Beside a watched script, whose cores it takes, that is long."""
        for _ in range(5 if long else 1):  # A signal must be passed on promptly.
            rung = self.mailbox.wait(0.05 if self.watching else 0.01)
            if rung or self.control.signals or self.control.cancel.is_set():
                return

    def close(self) -> None:
        """Let the keeper go, and remove the scratch folder. After an error, it gets time to stop the job."""
        over = "cpu_s" in self.mailbox.news or not self.started
        self.mailbox.orders.setdefault("end", "gently")
        self.mailbox.orders["done"] = True
        self.mailbox.send_orders()
        self.mailbox.close()
        deadline = time.time() + (3 if over else 2 * self.job.grace_s + 9)
        while not self._keeper_gone() and time.time() < deadline:
            time.sleep(0.002)
        shutil.rmtree(self.scratch, ignore_errors=True)
        if self.popen is not None:
            self.popen.kill()
            self.popen.wait()

    def _decide(self) -> None:
        """Pass signals on, and have the job ended if there is a reason to."""
        orders = self.mailbox.orders
        timeout_s = self.job.timeout_s
        if self.job.steer:
            return self._steer(self.job.steer)
        while self.control.signals:
            number = self.control.signals.pop(0)
            orders["signals"] = [*orders.get("signals", [])[-30:], (time.time(), number)]
            self.mailbox.send_orders()
            if asks_to_stop(number):
                self.control.asked_to_stop = True
                self._note_stop()
        if self.interrupts:
            self._end("cancelled", INTERRUPTED, now=self.interrupts > 1)
        elif self.ending is not None or "code" in self.mailbox.news:
            return
        elif self.control.cancel.is_set():
            self._end("cancelled", "The run was cancelled.")
        elif timeout_s is not None and time.time() > self.meta["began"] + timeout_s:
            advice = "" if self.watching else " Raise timeout_s if it needs longer."
            self._end("timeout", f"The run was stopped after {timeout_s:g} s.{advice}")
        elif not self.watching and (trouble := self.guard.trouble(self.recorder)):
            self._end("failed", trouble.message)

    def _steer(self, steer: Callable[[Recorder], bool]) -> None:
        """Leave the moment to stop to `steer`, until the user asks a second time."""
        while self.control.signals:
            if asks_to_stop(self.control.signals.pop(0)):
                self.control.asked_to_stop = True
                self.interrupts += 1
        running = self.ending is None and "code" not in self.mailbox.news
        if running and (self.interrupts > 1 or steer(self.recorder)):
            self._end("cancelled", "The run was stopped.", now=True)

    def _end(self, status: Status, reason: str | None, now: bool = False) -> None:
        if self.ending is None and "code" not in self.mailbox.news:
            self._note_stop()
            self.ending = status, reason
        if self.mailbox.orders.get("end") != "now":
            self.mailbox.orders["end"] = "now" if now else "gently"
        self.mailbox.send_orders()

    def _note_stop(self) -> None:
        """Note when the job was asked to stop, and take a last reading of it as it was running."""
        if "code" not in self.mailbox.news:
            self.stop_asked = time.time()
            if self.keeper is not None:
                self.recorder.before_stop(self.keeper)
        else:
            self.stop_asked = self.stop_asked or time.time()

    def _report_leftovers(self) -> None:
        """Tell the user what the command left running. Workers without a rank are ended instead."""
        left = self.mailbox.news.get("left")
        if not left or self.said_left:
            return
        self.said_left = True
        if all(pid in self.recorder.workers for pid, _ in left):  # Their rank is gone.
            self.mailbox.orders.update({"end": "now", "only_workers_left": True})
            self.mailbox.send_orders()
        else:
            self.meta["left_running"] = [name for _, name in left]
            names = ", ".join(f"{name} ({pid})" for pid, name in left)
            warn(f"The command has exited. Waiting up to {self.job.grace_s:g} s for {names}.")

    def _goes_on_alone(self) -> bool:
        """Return whether a watched script goes on though its keeper is gone. Any other job is ended here."""
        spared = self.watching and not self.job.steer
        if self.started and spared and self.process and alive(self.process):
            self.recorder.stop(KEEPER_GONE)
            with contextlib.suppress(*GONE):
                for _, number in self.mailbox.orders.pop("signals", ()):
                    self.process.send_signal(number)
                if self.ending is None:
                    return True
                self.process.terminate()
                self.process.wait(self.job.grace_s)
        if self.started and self.ending is None:
            self.ending = "failed", f"{KEEPER_GONE.capitalize()}, so the exit code is unknown."
            if spared:
                return False
        known = {*self.recorder.processes.values(), *filter(None, [self.process])}

        def family() -> set[psutil.Process]:
            known.update([child for process in known for child in descendants(process)])
            return known

        kill_all(family)
        return False

    def _finish(self) -> None:
        """Complete the run's metadata from the keeper's last news, and save it."""
        meta = self.meta
        news = self.mailbox.news
        meta.pop("so_far", None)
        meta["wall_s"] = time.time() - meta["began"]
        meta["exit_code"] = code = news.get("code")
        if self.watching:
            meta["killed"] = news.get("killed", False)
        if "cpu_s" in news and host.system.adopts_orphans:
            others = machine.others_cpu_s() - self.cpu_before - news["cpu_s"]
            meta["load_cores"] = round(news["cpu_s"] / meta["wall_s"], 2)
            meta["other_load_cores"] = round(max(0.0, others / meta["wall_s"]), 2)
        if self.stop_asked is not None:
            took_s = news.get("exited", time.time()) - self.stop_asked
            if self.ending is not None or -1 < took_s < ANSWER_S:
                meta["stopped_s"] = self.stop_asked - meta["began"]
        self.recorder.finish()
        if going_on := news.get("going_on"):
            meta["going_on"] = [f"{name} ({pid})" for pid, name in going_on]
            if self.recorder.a_rank_is_alive():
                meta.setdefault("incomplete", RANKS_GO_ON)
        with contextlib.suppress(OSError):
            self.run.output = (self.folder / "output.log").read_text(errors="replace")
        ended_by_signal = self.watching and code is not None and asks_to_stop(-code)
        status: Status = "failed"
        if code == 0:
            status = "ok"
        elif "stopped_s" in meta or ended_by_signal:
            status = "cancelled"
        reason = news.get("error") and f"The command could not be started: {news['error']}."
        if status == "ok" and self.job.readers and self.recorder.saw_no_loader():
            status, reason = "failed", NO_LOADER
        meta["status"], meta["error"] = self.ending or (status, reason)
        with contextlib.suppress(OSError):  # On a full disk the caller still gets the run.
            folders.write_meta(self.folder, meta)

    def _meet_keeper(self) -> None:
        news = self.mailbox.news
        if self.keeper is None and "job" in news:
            with contextlib.suppress(*GONE):
                self.keeper = psutil.Process(news["keeper"])
                self.process = psutil.Process(news["job"])

    def _keeper_gone(self) -> bool:
        if self.popen is not None:
            return self.popen.poll() is not None
        if self.keeper is None and "keeper" in self.mailbox.news:
            return not psutil.pid_exists(self.mailbox.news["keeper"])
        return not self.started or (self.keeper is not None and not alive(self.keeper))
