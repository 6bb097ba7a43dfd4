"""Sets labkit up in .venv, then starts it. It needs only the standard library.

python3 start.py            open JupyterLab on the first lesson
python3 start.py test ...   run the tests; further arguments go to pytest
python3 start.py ...        any other arguments go to the labkit command
"""

import hashlib
import os
import platform
import shutil
import signal
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
VENV = ROOT / ".venv"
PYTHON = VENV / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
BUSY = VENV / "installing"
CPU_INDEX = "https://download.pytorch.org/whl/cpu"
NEWEST_PYTHON = (3, 15)
# Windows's limit, less torch's longest path.
ROOM_IN_A_PATH = 259 - len("/Lib/site-packages/") - 167


def obstacle() -> "str | None":
    """Why the install cannot succeed here, and what to do instead."""
    if sys.version_info[:2] > NEWEST_PYTHON:
        return f"These versions have no wheels for this Python. Use Python 3.11 to 3.{NEWEST_PYTHON[1]}."
    if sys.maxsize < 2**32:
        return "torch needs a 64-bit Python. Install one, and run this with it."
    if sys.platform == "darwin" and platform.machine() != "arm64":
        return "torch needs Apple silicon, and this Python is for Intel. Use an arm64 Python, or Colab."
    if sys.platform == "darwin" and int(platform.mac_ver()[0].partition(".")[0]) < 14:
        return (
            "This torch needs macOS 14. Update macOS, or in an environment of your own with Python 3.11 "
            'to 3.14, run: pip install torch==2.11.0 ".[lab]"'
        )
    if sys.platform == "win32" and len(str(VENV)) > ROOM_IN_A_PATH and not long_paths():
        return (
            f"Windows would refuse torch's longest path in {ROOT}. Move this folder to a short path such "
            "as C:\\labkit, or turn on LongPathsEnabled."
        )
    return None


def long_paths() -> bool:
    if sys.platform != "win32":
        return True
    import ctypes

    return bool(ctypes.windll.ntdll.RtlAreLongPathsEnabled() & 0xFF)


def wants_cpu_torch() -> bool:
    """Only on Linux does torch bring CUDA along."""
    if sys.platform != "linux" or "LABKIT_CPU_TORCH" in os.environ:
        return sys.platform == "linux" and os.environ["LABKIT_CPU_TORCH"] not in ("", "0")
    if shutil.which("nvidia-smi") or any(VENV.glob("*.stamp")):
        return False
    print(
        "No NVIDIA driver was found. torch's usual build has several GB of CUDA.", file=sys.stderr
    )
    if sys.stdin.isatty():
        return input("Take the much smaller CPU build? [Y/n] ").strip().lower() not in ("n", "no")
    print("Set LABKIT_CPU_TORCH=1 for the much smaller CPU build.", file=sys.stderr)
    return False


def pip(*arguments: str) -> None:
    command = [str(PYTHON), "-m", "pip", "install", *arguments]
    code = subprocess.call(command, cwd=ROOT, stdout=sys.stderr)
    if code > 0:  # pip gave up in good order, as without a network, so what it installed is whole.
        BUSY.unlink()
    if code:
        sys.exit("The install failed; pip's message is above. Run this again to continue it.")


def set_up(requirements: str) -> None:
    """A stamp is written last, so an install that was interrupted is simply done again."""
    files = ("pyproject.toml", "requirements.txt", requirements)
    wanted = hashlib.sha256(
        bytes(ROOT) + b"".join((ROOT / f).read_bytes() for f in files)
    ).hexdigest()
    stamp = VENV / f"{requirements}.stamp"
    if PYTHON.exists() and not BUSY.exists() and stamp.exists() and stamp.read_text() == wanted:
        return
    if reason := obstacle():
        sys.exit(reason)
    cpu = wants_cpu_torch()
    print(f"Setting up {VENV}. This happens once, and takes a few minutes.", file=sys.stderr)
    # pip takes a half-unpacked package for a whole one, so a killed install starts afresh.
    if BUSY.exists():
        shutil.rmtree(VENV)
    VENV.mkdir(exist_ok=True)
    BUSY.touch()
    if not PYTHON.exists() or not any(VENV.glob("*.stamp")):
        try:
            venv.create(VENV, with_pip=True, symlinks=os.name != "nt")
        except (subprocess.CalledProcessError, SystemExit):
            sys.exit(
                "Python could not make a virtual environment. On Debian: apt install python3-venv"
            )
    if cpu:
        pins = (ROOT / "requirements.txt").read_text().splitlines()
        # Of these, pip takes the one for this Python.
        torch = [pin for pin in pins if pin.startswith("torch==")]
        pip(*torch, "--no-deps", "--index-url", CPU_INDEX)  # The rest comes from the usual index.
    pip("-r", requirements, "-e", ".")
    stamp.write_text(wanted)
    BUSY.unlink()


def main(arguments: list[str]) -> None:
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit(f"labkit needs Python 3.11 or newer, and this is {sys.version.split()[0]}.")
    if arguments[:1] == ["test"]:
        set_up("requirements-dev.txt")
        os.chdir(ROOT)
        command = [str(PYTHON), "-m", "pytest"]
        if sys.platform == "linux":  # Elsewhere the tests in a browser are skipped.
            subprocess.call([str(PYTHON), "tools/browser.py"])
            if "--full" not in arguments:  # Those tests judge speeds, so they take turns.
                command += ["-n", "3"]
        command += arguments[1:]
    else:
        set_up("requirements.txt")
        command = [str(PYTHON), "-P", "-m", "labkit", *(arguments or ["lab"])]
    if os.name == "nt":
        # Ctrl-C reaches the child too, which answers it.
        signal.signal(signal.SIGINT, lambda *_: None)
        code = subprocess.call(command)
        sys.exit(code - 2**32 if code >= 2**31 else code)  # Python exits with a signed number.
    os.execv(command[0], command)


if __name__ == "__main__":
    main(sys.argv[1:])
