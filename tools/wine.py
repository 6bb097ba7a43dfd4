"""Runs the Windows builds of Python and torch under Wine, on Debian. Wine is not Windows.

python tools/wine.py [PYTEST OPTIONS]    the tests, with --full: those that need Linux are skipped
python tools/wine.py python ARGUMENTS    any other command

The first call sets up a folder in the user's cache. It needs micromamba, and Debian's wine and wine64.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import platformdirs

ROOT = Path(__file__).parents[1]
HOME = platformdirs.user_cache_path("labkit-wine")
PYTHON = HOME / "python"
VENV = HOME / "venv"  # As under start.py: its python.exe starts the real one as a child.
NOT_NEEDED = ("-r", "torch", "typer", "jupyterlab", "mypy", "ruff", "types-")
# pip reads markers for the system that it runs on, so what Windows alone needs is named here.
# Wine 8 cannot load the DLLs of pydantic and rpds, which later typer and jsonschema import.
OTHERS = (
    "typer==0.16.0 jsonschema==4.17.3 colorama tzdata nbconvert sympy networkx fsspec setuptools "
    "requests websocket-client"
)


def windows_path(path: Path) -> str:
    return "Z:" + str(path).replace("/", "\\")


def environment() -> dict[str, str]:
    return {
        **os.environ,
        "WINEPREFIX": str(HOME / "prefix"),
        "WINEDEBUG": "-all",
        "WINEDLLOVERRIDES": "ucrtbase=n,b;winedbg.exe=d",
        "WINEPATH": ";".join(map(windows_path, [PYTHON, PYTHON / "Library/bin"])),
        "KMP_AFFINITY": "disabled",
        "PYTHONPATH": windows_path(ROOT),
    }


def call(*command: object) -> None:
    """Under Wine, Python fails to start if its output is a file, so a pipe lies between."""
    piped = ["bash", "-o", "pipefail", "-c", '"$@" 2>&1 | cat', "-", *map(str, command)]
    if code := subprocess.call(piped, env=environment(), stdin=subprocess.DEVNULL):
        sys.exit(code)


def set_up() -> None:
    for program in ("wine", "micromamba"):
        if not shutil.which(program):
            sys.exit(f"{program} is missing. Install micromamba, and run: apt install wine wine64")
    lines = [
        line for file in ROOT.glob("requirements*.txt") for line in file.read_text().splitlines()
    ]
    pins = [line.partition(";")[0] for line in lines if line[0] != "#" and ">=" not in line]
    pip = [sys.executable, "-m", "pip", "install", "-q", "--only-binary=:all:", "--upgrade"]
    pip += ["--platform=win_amd64", "--python-version=3.11", f"--target={PYTHON}/Lib/site-packages"]
    pip += ["--no-warn-conflicts"]  # They would be with this Python's own packages.
    create = ["micromamba", "create", "-qy", "--platform=win-64", "--channel=conda-forge"]
    venv = ["-m", "venv", "--without-pip", "--system-site-packages", windows_path(VENV)]
    call(*create, f"--prefix={PYTHON}", "python=3.11")
    call(*pip, *(pin for pin in pins if not pin.startswith(NOT_NEEDED)), *OTHERS.split())
    call(*pip, "--no-deps", next(pin for pin in pins if pin.startswith("torch")))
    call("wine", "winecfg", "-v", "win10")
    call("wine", PYTHON / "python.exe", *venv)


if __name__ == "__main__":
    if not VENV.exists():  # It is made last.
        HOME.mkdir(parents=True, exist_ok=True)
        set_up()
    given = sys.argv[1:]
    tests = ["-m", "pytest", "--full", "-p", "no:cacheprovider", *given]
    call("wine", VENV / "Scripts/python.exe", *(given[1:] if given[:1] == ["python"] else tests))
