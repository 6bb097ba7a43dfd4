"""Runs Python on Linux under the conditions of macOS or Windows, in it and in every process below it.

python tools/imitate.py macOS -m labkit doctor

It makes a temporary environment that borrows this one's packages, and whose every Python begins with
`imitation.py`. That file lists the conditions. The kernel is still Linux's.
"""

import contextlib
import site
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

TOOLS = Path(__file__).resolve().parent
SYSTEMS = ("macOS", "Windows")


@contextlib.contextmanager
def python_of(system):
    with tempfile.TemporaryDirectory() as folder:
        venv.create(folder, symlinks=True)
        Path(folder, "share").symlink_to(Path(sys.prefix, "share"))  # Jupyter's kernel and files.
        (packages,) = Path(folder).glob("lib/*/site-packages")
        (packages / "imitation.py").symlink_to(TOOLS / "imitation.py")
        begin = f"import imitation; imitation.begin({system!r})"
        (packages / "imitation.pth").write_text(
            "\n".join([str(TOOLS.parent), *site.getsitepackages(), begin])
        )
        yield f"{folder}/bin/python"


if __name__ == "__main__":
    if len(sys.argv) < 2 or sys.argv[1] not in SYSTEMS:
        sys.exit(f"Give one of {', '.join(SYSTEMS)}, and then Python's arguments.")
    with python_of(sys.argv[1]) as python:
        sys.exit(subprocess.call([python, *sys.argv[2:]]))
