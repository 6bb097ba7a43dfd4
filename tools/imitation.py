"""The conditions that `imitate.py` puts a process under.

Both systems: labkit and its probe see that system's `sys.platform`, and find no /proc. Processes
start by spawn, torch shares tensors by file name, and psutil gives no PSS.
macOS: psutil refuses the USS of other processes.
Windows: there is no fork and no forkserver, and a worker's pipes close when it exits.
"""

import collections
import contextlib
import os
import subprocess
import sys
import types

LABKIT = os.path.join(os.path.dirname(os.path.dirname(os.path.realpath(__file__))), "labkit", "")


def begin(system):
    def platform(_):
        file = sys._getframe(1).f_code.co_filename
        if file.startswith(LABKIT):
            return {"macOS": "darwin", "Windows": "win32"}[system]
        return "darwin" if file.endswith("torch/multiprocessing/__init__.py") else "linux"

    def hide_proc(event, arguments):
        if event in ("open", "os.listdir", "os.scandir") and str(arguments[0]).startswith("/proc"):
            frame = sys._getframe(1)
            while "pathlib" in frame.f_code.co_filename:
                frame = frame.f_back
            if frame.f_code.co_filename.startswith(LABKIT):
                raise FileNotFoundError(2, "No such file or directory", arguments[0])

    class Sys(types.ModuleType):
        def __new__(cls, *arguments):
            return types.ModuleType(*arguments)  # Python makes every module with `type(sys)`.

    Sys.platform = property(platform)
    sys.__class__ = Sys
    sys.addaudithook(hide_proc)
    sys.addaudithook(_keep_on_loopback)
    _limit_start_methods(system)
    _limit_psutil(system)
    _take_creation_flags()
    if system == "Windows" and "--multiprocessing-fork" in sys.orig_argv:
        _keep_pipes_private()


def _keep_pipes_private():
    """Keep a spawned worker's pipes from torch_shm_manager, a helper that Windows does not have.

    The helper outlives the worker. If it holds the pipe that tells of the worker's exit, the
    DataLoader waits 5 s for that worker. macOS has the helper, so its imitation keeps the wait.
    """
    for descriptor in map(int, os.listdir("/dev/fd")):
        if descriptor > 2:
            with contextlib.suppress(OSError):  # The listing's own descriptor is closed by now.
                os.set_inheritable(descriptor, False)


def _keep_on_loopback(event, _):
    """macOS calls the interface lo0, and Windows names none."""
    if event == "import" and os.environ.get("GLOO_SOCKET_IFNAME") != "lo":
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"


def _limit_start_methods(system):
    import multiprocessing
    from multiprocessing import context

    methods = ["spawn"] if system == "Windows" else ["spawn", "fork", "forkserver"]
    context._concrete_contexts = {name: context._concrete_contexts[name] for name in methods}
    context._default_context._default_context = context._concrete_contexts["spawn"]
    multiprocessing.get_all_start_methods = lambda: list(methods)


def _limit_psutil(system):
    import psutil

    full, figures = psutil.Process.memory_full_info, collections.namedtuple("figures", "rss uss")

    def memory_full_info(process):
        if system == "macOS" and process.pid != os.getpid():
            raise psutil.AccessDenied(process.pid)
        found = full(process)
        return figures(found.rss, found.uss)

    psutil.Process.memory_full_info = memory_full_info


def _take_creation_flags():
    """A new process group on Windows is much like a new session here."""
    start = subprocess.Popen.__init__

    def __init__(self, *arguments, creationflags=0, **options):
        start(self, *arguments, **({"start_new_session": True} if creationflags else {}), **options)

    subprocess.Popen.__init__ = __init__
