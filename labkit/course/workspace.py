"""The course as files: a learner's own copy of the notebooks, and the handout."""

import importlib.util
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

from labkit import host
from labkit.course import LESSONS
from labkit.errors import (
    AlreadyExists,
    MissingPackage,
)
from labkit.views import html

_HERE = Path(__file__).parent
# In a wheel the notebooks are inside the package. In a checkout they are beside it.
NOTEBOOKS = (
    _HERE / "notebooks" if (_HERE / "notebooks").is_dir() else _HERE.parents[1] / "notebooks"
)


def copy_lessons(folder: Path) -> None:
    """Copy what is not there yet. A learner's files are never overwritten."""
    patterns = ("*.ipynb", "*.md", "solutions/*.ipynb")
    for source in (file for pattern in patterns for file in NOTEBOOKS.glob(pattern)):
        target = folder / source.relative_to(NOTEBOOKS)
        if not os.path.lexists(target):
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, target)


def open_lab(folder: Path, options: list[str]) -> None:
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
        signal.signal(
            signal.SIGINT, lambda *_: None
        )  # Ctrl-C reaches JupyterLab too, which answers it.
        sys.exit(subprocess.call(command))
    os.execv(command[0], command)


def write_handout(file: Path) -> None:
    _need("nbconvert")
    from nbconvert import HTMLExporter
    from nbconvert.filters import markdown2html
    from pygments.formatters import HtmlFormatter

    if file.exists() and b"<title>labkit handout" not in file.read_bytes()[:200]:
        raise AlreadyExists(f"{file} exists and is not a labkit handout. Give another name.")
    exporter = HTMLExporter(template_name="basic")
    pages = {"summary": markdown2html((NOTEBOOKS / "summary.md").read_text(encoding="utf-8"))}
    for stem in LESSONS.values():
        pages[stem] = exporter.from_filename(str(NOTEBOOKS / "solutions" / f"{stem}.ipynb"))[0]
    titles = {name: re.findall(r"<h1[^>]*>(.*?)<a", text)[0] for name, text in pages.items()}
    link = re.compile(r'href="(?:\.\./)?(\w+)\.(?:ipynb|md)"')
    page = html.render(
        "handout",
        code_style=HtmlFormatter().get_style_defs(".highlight"),
        titles=titles,
        pages={name: link.sub(r'href="#\1"', text) for name, text in pages.items()},
    )
    file.write_text(page, encoding="utf-8")


def _need(module: str) -> None:
    if importlib.util.find_spec(module) is None:
        raise MissingPackage("This needs Jupyter. Run `pip install jupyterlab ipywidgets`.")
