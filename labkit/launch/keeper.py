"""The parent of every job. It outlasts the job and the caller, and leaves nothing of the run.

A kernel that is killed cannot clean up, so a separate process must. The keeper and its caller talk
through files in the run's scratch folder: `keeper.json` and `exit.json` from the keeper, and `stop`
to it.
"""

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import psutil

from labkit import host
from labkit.host.files import write_text
from labkit.host.tree import alive, descendants, kind_of, passed_signals, pid_alive

Poll = Callable[[], int | None]


def end(find: Callable[[], Iterable[psutil.Process]], folder: Path) -> None:
    """Kill what `find` lists until it lists nothing alive, and remove the run's shared memory.

    Helpers get six seconds more: once the others are gone, they remove the run's semaphores and
    shared memory and exit by themselves.
    """
    began = time.time()
    killed = set()
    while (left := [p for p in find() if alive(p)]) and time.time() < began + 8:
        for process in left:
            if kind_of(process) != "helper" or time.time() > began + 6:
                with contextlib.suppress(psutil.Error):
                    process.kill()  # psutil refuses if the pid now belongs to another process.
                    killed.add(process.pid)
        time.sleep(0.005)
    logged = set()
    with contextlib.suppress(OSError):
        logged.update(re.findall(rb'"start","pid":(\d+)', (folder / "events.jsonl").read_bytes()))
    # A pid that is alive now belongs to someone else.
    host.system.remove_shared_memory({p for p in {*killed, *map(int, logged)} if not pid_alive(p)})


def keep(request: dict[str, Any], start: Callable[[], tuple[int, Poll]]) -> None:
    scratch, me = Path(request["scratch"]), psutil.Process()
    folder = Path(request["variables"]["LABKIT_RUN"])
    seen: set[psutil.Process] = set()

    def family() -> set[psutil.Process]:
        seen.update(descendants(me))
        seen.difference_update([process for process in seen if not alive(process)])
        return seen

    try:
        owner = psutil.Process(request["owner"])
        host.system.adopt_orphans()
        for number in passed_signals():
            signal.signal(number, lambda *_: None)  # Unlike SIG_IGN, the job does not inherit it.
        pid, poll = start()
        write_text(scratch / "keeper.json", json.dumps({"keeper": me.pid, "job": pid}))
        looked = time.time()
        while (code := poll()) is None and alive(owner) and not (scratch / "stop").exists():
            time.sleep(0.1 if request["watching"] else 0.01)
            if not host.system.adopts_orphans and time.time() > looked + 0.5:
                looked = time.time()
                family()  # Orphans are not adopted here, so they must be known beforehand.
        end(family, folder)
        host.system.reap_children()
        times = os.times()
        ending = {"code": code, "cpu_s": times.children_user + times.children_system}
        write_text(scratch / "exit.json", json.dumps(ending))
        while scratch.exists() and alive(owner):
            time.sleep(0.01)
    except psutil.NoSuchProcess:
        pass  # The caller died before the job began.
    finally:
        end(family, folder)
        shutil.rmtree(scratch, ignore_errors=True)


def start_command(request: dict[str, Any]) -> tuple[int, Poll]:
    environment = {**os.environ, **request["variables"]}
    job = subprocess.Popen(request["command"], env=environment, close_fds=False)
    return job.pid, job.poll


if __name__ == "__main__":
    given = json.loads(sys.argv[1])
    keep(given, lambda: start_command(given))
