"""The course as files: a learner's own copy of the notebooks, and the handout."""

import importlib.util
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

from labkit.course.names import LESSONS
from labkit.diagnose.lessons import NOTEBOOKS
from labkit.errors import MissingPackage
from labkit.measure import host
from labkit.measure.host.files import check_writable

_HERE = Path(__file__).parent


def copy_lessons(folder: Path) -> None:
    """Copy what is not there yet. A learner's files are never overwritten."""
    check_writable(folder)
    patterns = ("*.ipynb", "*.md", "drawings/*.svg", "solutions/*.ipynb")
    for source in (file for pattern in patterns for file in NOTEBOOKS.glob(pattern)):
        target = folder / source.relative_to(NOTEBOOKS)
        if not os.path.lexists(target):
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, target)


def open_lab(folder: Path, options: list[str]) -> None:
    """Copy the lessons to a folder, and become JupyterLab there."""
    _need("jupyterlab")
    folder = folder.expanduser().absolute()
    copy_lessons(folder)
    # The lessons must run on this Python, whatever other kernels the user has installed.
    os.environ["PATH"] = os.pathsep.join(
        [os.path.dirname(sys.executable), os.environ.get("PATH", "")]
    )
    os.environ["JUPYTER_PREFER_ENV_PATH"] = "1"
    # Unless told otherwise, JupyterLab 4.7 holds clicks back while a cell runs, Cancel included.
    configs = [str(_HERE / "jupyter"), os.environ.get("JUPYTER_CONFIG_PATH")]
    os.environ["JUPYTER_CONFIG_PATH"] = os.pathsep.join(filter(None, configs))
    defaults = {
        "--ServerApp.root_dir": str(folder),
        "--LabApp.default_url": f"/lab/tree/{LESSONS['start-here']}.ipynb",
        "--ip": "127.0.0.1",
    }
    chosen = {option.partition("=")[0] for option in options}
    command = [sys.executable, "-P", "-m", "jupyterlab", *options]
    command += [f"{flag}={value}" for flag, value in defaults.items() if flag not in chosen]
    if host.system.is_root() and "--allow-root" not in chosen:
        command.append("--allow-root")
    print(f"Your lessons are in {folder}. Stop JupyterLab with Ctrl-C.", flush=True)
    if not host.system.posix:
        # Ctrl-C reaches JupyterLab too, which answers it.
        signal.signal(signal.SIGINT, lambda *_: None)
        sys.exit(subprocess.call(command))
    os.execv(command[0], command)


def write_handout(file: Path) -> None:
    _need("nbconvert")
    from labkit.course import handout

    handout.write(file)


def write_slides(folder: Path) -> list[Path]:
    _need("nbconvert")
    from labkit.course import slides

    return slides.write(folder)


def _need(module: str) -> None:
    if importlib.util.find_spec(module) is None:
        raise MissingPackage("This needs Jupyter. Run `pip install jupyterlab ipywidgets`.")
