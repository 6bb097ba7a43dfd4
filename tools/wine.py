"""Runs the Windows builds of Python and torch under Wine, on Debian. Wine is not Windows.

python tools/wine.py [PYTEST OPTIONS]    the tests marked `portable`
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
NOT_NEEDED = ("torch", "typer", "jupyterlab", "ipykernel", "ipywidgets")
# pip reads markers for the system that it runs on, so what Windows alone needs is named here.
# Wine 8 cannot load the DLL of pydantic, which later versions of typer import.
OTHERS = "typer==0.16.0 colorama tzdata pytest hypothesis sympy networkx fsspec typing-extensions setuptools"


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


def set_up() -> None:
    for program in ("wine", "micromamba"):
        if not shutil.which(program):
            sys.exit(f"{program} is missing. Install micromamba, and run: apt install wine wine64")
    lines = (ROOT / "requirements.txt").read_text().splitlines()
    pins = [line.partition(";")[0] for line in lines if line[0] != "#" and ">=" not in line]
    pip = [sys.executable, "-m", "pip", "install", "-q", "--only-binary=:all:", "--upgrade"]
    pip += ["--platform=win_amd64", "--python-version=3.11", f"--target={PYTHON}/Lib/site-packages"]
    create = ["micromamba", "create", "-qy", "--platform=win-64", "--channel=conda-forge"]
    for command in (
        [*create, f"--prefix={PYTHON}", "python=3.11"],
        [*pip, *(pin for pin in pins if not pin.startswith(NOT_NEEDED)), *OTHERS.split()],
        [*pip, "--no-deps", next(pin for pin in pins if pin.startswith("torch"))],
        ["wine", "winecfg", "-v", "win10"],
    ):
        subprocess.run(
            list(map(str, command)), env=environment(), stdin=subprocess.DEVNULL, check=True
        )
    (HOME / "ready").touch()


if __name__ == "__main__":
    if not (HOME / "ready").exists():
        HOME.mkdir(parents=True, exist_ok=True)
        set_up()
    given = sys.argv[1:]
    tests = ["-m", "pytest", "-m", "portable", "-p", "no:cacheprovider", *given]
    command = [
        "wine",
        str(PYTHON / "python.exe"),
        *(given[1:] if given[:1] == ["python"] else tests),
    ]
    sys.exit(subprocess.call(command, env=environment(), stdin=subprocess.DEVNULL))
