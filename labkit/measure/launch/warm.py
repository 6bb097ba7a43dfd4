"""The caller's side of the warm server: one per calling process, started when first needed."""

import atexit
import contextlib
import json
import os
import select
import subprocess
import sys
import threading
from typing import Any

from labkit.errors import LaunchError
from labkit.measure import host

_lock = threading.RLock()
_server: subprocess.Popen[bytes] | None = None
_ready = False


def start() -> subprocess.Popen[bytes]:
    """Start the server if it is not running, without waiting for it to import torch."""
    global _server, _ready
    with _lock:
        if _server is None or _server.poll() is not None:
            stop()
            idle_s = os.environ.get("LABKIT_WARM_IDLE_S", "900")
            _server = subprocess.Popen(
                [
                    sys.executable,
                    "-P",
                    "-m",
                    "labkit.measure.launch.warm_server",
                    str(os.getpid()),
                    idle_s,
                ],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                bufsize=0,
                **host.system.own_session,
            )
            _ready = False
        return _server


def wait(cancel: threading.Event) -> None:
    """Return once the server is ready, or on cancel. One that dies is started a second time."""
    global _ready
    for _ in range(2):
        with _lock:
            server = start()
            assert server.stdout
            while not _ready and not select.select([server.stdout], [], [], 0.1)[0]:
                if cancel.is_set():
                    return
            _ready = _ready or bool(server.stdout.read(1))
            if _ready:
                return
            stop()
    raise LaunchError(
        'The warm server ended while it imported torch. Run with launcher="spawn" to see why.'
    )


def submit(request: dict[str, Any]) -> None:
    """Hand a job over. If the server has just ended, a new one takes it."""
    line = json.dumps({**request, "cwd": os.getcwd(), "environment": dict(os.environ)}) + "\n"
    with _lock:
        for _ in range(2):
            wait(threading.Event())
            assert _server and _server.stdin and _server.stdout
            with contextlib.suppress(BrokenPipeError):
                _server.stdin.write(line.encode())
                if _server.stdout.read(1):
                    return
            stop()
    raise LaunchError('The warm server keeps ending. Run with launcher="spawn" instead.')


@atexit.register
def stop() -> None:
    """End the server. Runs that it has started go on."""
    global _server
    if _server is not None:
        with _server:
            if not _ready:  # It has a temporary folder while it imports, and SIGINT removes that.
                _server.send_signal(2)
            with contextlib.suppress(subprocess.TimeoutExpired):
                _server.wait(0 if _ready else 2)
            _server.kill()
        _server = None
