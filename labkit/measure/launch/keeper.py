"""The parent of every job. It outlasts the job and the caller, and leaves nothing of an experiment.

A kernel that is killed cannot clean up, so a separate process must. An experiment is killed at
once. A watched script is asked first, and has a grace period to save its work. If it ends by itself,
whatever it left running goes on.

The keeper goes through these states: `start` the job; `follow` it until it exits or is to be ended;
for a watched script, either `linger` for what it left running or `wind_down` what is to be stopped;
and `finish`, which kills the rest, cleans up and sends the last news.
"""

import contextlib
import functools
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil

from labkit.measure import host
from labkit.measure.host import seccomp, shared_memory
from labkit.measure.host.tree import (
    GONE,
    alive,
    asks_to_stop,
    descendants,
    kill_all,
    passed_signals,
    serves_others,
)
from labkit.measure.launch.mailbox import ANSWER_S, Mailbox
from labkit.probe.tuning import copies

Poll = Callable[[], int | None]
SAME_SIGNAL_S = 0.25  # A sender that signals every process gets round to all of them in this time.
LEFT_AFTER_S = 0.5  # What ends this soon after the job was only tidying up.


class _Keeper:
    def __init__(self, request: dict[str, Any]) -> None:
        self.grace_s: float = request["grace_s"]
        self.watching: bool = request["watching"]
        self.pause_s = 0.1 if self.watching else 0.01
        self.copies = Path(request["undo"]) if request["undo"] else None
        self.segments: set[shared_memory.Segment] = set()
        self.owner = psutil.Process(request["owner"])
        self.mailbox = Mailbox(Path(request["scratch"]))
        self.news = self.mailbox.news
        self.me = psutil.Process()
        self.seen: set[psutil.Process] = set()
        self.heard: dict[int, float] = {}  # When each signal last reached this process.
        self.passed: dict[int, float] = {}  # When this process last sent it to the job.
        self.handled = 0.0
        self.winding_down = False
        self.poll: Poll = lambda: None

    def family(self) -> set[psutil.Process]:
        self.seen.update(descendants(self.me))
        self.seen = {process for process in self.seen if alive(process)}
        return self.seen

    def start(self, start: Callable[[], tuple[int, Poll]]) -> None:
        """Start the job, and tell the caller its pid or why it could not start."""
        host.system.adopt_orphans()
        for number in passed_signals():  # Unlike SIG_IGN, a handler is not inherited by the job.
            signal.signal(number, lambda heard, _: self.heard.update({heard: time.time()}))
        self.news["keeper"] = self.me.pid
        try:
            self.news["job"], self.poll = start()
        except OSError as error:
            self.news["error"] = error.strerror or str(error)
            self.news["code"] = 126
        self.mailbox.send_news()

    def follow(self) -> None:
        """Return when the job has exited, or is to be ended."""
        looked = time.time()
        while "code" not in self.news and "end" not in self.mailbox.orders and self._has_owner():
            self._pause()
            if not self.watching:
                self.segments |= shared_memory.made_by(self._is_descendant)
            if not host.system.adopts_orphans and time.time() > looked + 0.5:
                looked = time.time()
                self.family()  # Orphans are not adopted here, so they must be known beforehand.

    def _has_owner(self) -> bool:
        """Return whether the caller lives. While it is the parent, that is quick to tell."""
        return (host.system.posix and os.getppid() == self.owner.pid) or alive(self.owner)

    def ended_by_itself(self) -> bool:
        """Return whether the job has exited, with nobody having asked it to stop."""
        self._pause()  # A signal that was sent to every process may still be on its way here.
        return "code" in self.news and not self._asked_to_stop()

    def _asked_to_stop(self) -> bool:
        signals = [*self.heard.items(), *self.passed.items()]
        lately = [number for number, when in signals if time.time() < when + ANSWER_S]
        return "end" in self.mailbox.orders or any(map(asks_to_stop, lately))

    def linger(self) -> None:
        """Wait up to the grace for what the job left running, so that it is recorded too."""
        began = time.time()
        while (left := self._left()) and alive(self.owner):
            if time.time() > began + LEFT_AFTER_S:
                self._name(left)
                if time.time() > began + self.grace_s or self._asked_to_stop():
                    break
            self._pause()
        if not self.mailbox.orders.get("only_workers_left"):
            self.news["going_on"] = _named(self._tops(self._left()))

    def wind_down(self) -> None:
        """Give what is still running its grace. No process gets SIGTERM twice.

        Only processes without a parent in the job are signalled: a launcher tells its own ranks,
        and a rank whose workers are killed cannot finish its checkpoint.
        """

        def lately(times: dict[int, float], number: int) -> bool:
            return time.time() - times.get(number, 0) < self.grace_s

        self.winding_down = True
        told = set(self.family()) if lately(self.heard, signal.SIGTERM) else set()
        if lately(self.passed, signal.SIGTERM):
            told |= {process for process in self.family() if process.pid == self.news["job"]}
        # After Ctrl-C the job is stopping already, and SIGTERM would cut that short.
        stopping = "code" not in self.news or lately(self.passed, signal.SIGTERM)
        stopping = stopping and not lately(self.heard, signal.SIGINT)
        for last in (False, True):
            began = time.time()
            while (left := self._left()) and time.time() < began + self.grace_s:
                if stopping or last:
                    for process in self._tops(left) - told:
                        # What reads another's output ends with it, and must not lose the last lines.
                        job = process.pid == self.news["job"]
                        if last or job or not host.system.reads_a_pipe_of_the_job(process.pid):
                            told.add(process)
                            self.news["terminated"] = True
                            with contextlib.suppress(*GONE):
                                process.terminate()
                if "terminated" not in self.news and time.time() > began + LEFT_AFTER_S:
                    self._name(left)
                if self.mailbox.orders.get("end") == "now":
                    return
                self._pause()
            if self._tops(left) <= told:
                return

    def finish(self) -> None:
        """Kill what is left, clean up, send the last news, and wait until the caller has read it."""
        if not self.news.get("going_on"):
            self.news["killed"] = bool(self.grace_s and self._left())
            kill_all(self.family)
        shared_memory.remove(self.segments)
        if self.copies is not None:  # Here, since the caller may have been killed.
            failures = copies.undo(self.copies).failures
            if not failures and not alive(self.owner):
                copies.discard(self.copies)
        # A killed process takes a moment to go, and until then its CPU time looks like a stranger's.
        codes = host.system.reap_children(wait_s=0 if self.news.get("going_on") else 3)
        if self.grace_s and self.news.get("job") in codes:
            self.news["code"] = codes[self.news["job"]]
        times = os.times()
        self.news["cpu_s"] = times.children_user + times.children_system
        self.mailbox.send_news()
        while "done" not in self.mailbox.fetch_orders() and alive(self.owner):
            time.sleep(0.01)

    def _pause(self) -> None:
        """Wait a moment, collect the job and any orphans that have ended, and pass signals on."""
        time.sleep(self.pause_s)
        code = None if "code" in self.news else self.poll()
        code = host.system.reap_children().get(self.news.get("job", 0), code)
        if code is not None and "code" not in self.news:
            self.news["code"] = code
            self.news["exited"] = time.time()
            self.mailbox.send_news()
        for when, number in self.mailbox.fetch_orders().get("signals", ()):
            if self.handled < when < time.time() - SAME_SIGNAL_S:
                self.handled = when
                # A terminal or a scheduler that reached this process has reached the job too.
                if self.heard.get(number, 0) < when - SAME_SIGNAL_S:
                    self._pass_on(number)

    def _pass_on(self, number: int) -> None:
        self.passed[number] = time.time()
        for process in self._tops(self._left()):
            if self.winding_down or process.pid == self.news["job"]:
                with contextlib.suppress(*GONE, ValueError):
                    process.send_signal(number)

    def _left(self) -> set[psutil.Process]:
        return {process for process in self.family() if not serves_others(process)}

    def _tops(self, left: set[psutil.Process]) -> set[psutil.Process]:
        tops = set()
        for process in left:
            with contextlib.suppress(*GONE):
                if left.isdisjoint(process.parents()):
                    tops.add(process)
        return tops

    def _name(self, left: set[psutil.Process]) -> None:
        if "code" in self.news and "left" not in self.news:
            self.news["left"] = _named(self._tops(left))
            self.mailbox.send_news()

    def _is_descendant(self, pid: int) -> bool:
        with contextlib.suppress(*GONE):
            return self.me in psutil.Process(pid).parents()
        return False


def _named(processes: set[psutil.Process]) -> list[tuple[int, str]]:
    named = []
    for process in processes:
        with contextlib.suppress(*GONE):
            named.append((process.pid, process.name()[:24]))
    return sorted(named)[:20]


def keep(request: dict[str, Any], start: Callable[[], tuple[int, Poll]]) -> None:
    """Take a job through all its states. `start` starts it, and returns its pid and a way to poll it."""
    try:
        keeper = _Keeper(request)
    except (psutil.NoSuchProcess, FileNotFoundError):  # The caller left before the job began.
        return shutil.rmtree(request["scratch"], ignore_errors=True)
    try:
        keeper.start(start)
        keeper.follow()
        if keeper.watching and "job" in keeper.news:
            if keeper.ended_by_itself():
                keeper.linger()
            elif keeper.grace_s:
                keeper.wind_down()
        keeper.finish()
    finally:
        keeper.mailbox.close()
        shutil.rmtree(request["scratch"], ignore_errors=True)


def start_command(request: dict[str, Any]) -> tuple[int, Poll]:
    """Start the job. If its files are to be put back, each is copied aside before it changes."""
    environment = {**os.environ, **request["variables"]}
    launch = functools.partial(
        subprocess.Popen, request["command"], env=environment, close_fds=False
    )
    if request["undo"] and seccomp.works():
        keep_a_copy = functools.partial(copies.before_change, request["undo"], request["scratch"])
        job = seccomp.start(launch, keep_a_copy)
    else:
        job = launch()
    return job.pid, job.poll


if __name__ == "__main__":
    given = json.loads(sys.argv[1])
    keep(given, lambda: start_command(given))
