import os
import shutil
import site
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from helpers import ROOT, call, full, wait_for

import labkit


def checked(command, **options):
    done = call(command, **options)
    assert done.returncode == 0, done.stderr
    return done


@full
@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=full)])
def test_an_install_outside_the_checkout_has_the_lessons_and_runs_a_sweep(source):
    pip = [sys.executable, "-m", "pip"]
    package = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        checked([*pip, "wheel", "--no-deps", ROOT])
        (package,) = Path().glob("labkit-*.whl")
    checked([sys.executable, "-m", "venv", "--without-pip", "env"])
    checked([*pip, "--python", "env/bin/python", "install", "--no-deps", package])
    # The dependencies are borrowed. A folder named in a .pth file does not bring the checkout along.
    (next(Path("env/lib").glob("*/site-packages")) / "borrowed.pth").write_text(
        site.getsitepackages()[0]
    )
    assert (
        str(ROOT / "labkit")
        not in checked(["env/bin/python", "-c", "import labkit; print(labkit)"]).stdout
    )

    checked(["env/bin/labkit", "lab", "lessons", "--copy-only"])
    assert len(list(Path("lessons").rglob("*.ipynb"))) == 28
    checked(["env/bin/labkit", "slides"])
    checked(["env/bin/labkit", "mystery", "anyone"])
    checked(["env/bin/labkit", "room", "room", "--once"])
    checked(["env/bin/python", "-c", "import labkit; labkit.lesson(0).questions()"])
    checked(["env/bin/python", "-c", "import labkit; labkit.recorded('start-methods').summary"])
    checked(
        [
            "env/bin/labkit",
            "sweep",
            "--out",
            "runs",
            "--workers",
            "0, 1",
            "--start-method",
            "fork",
            "--samples",
            "500",
        ]
    )
    assert list(labkit.load("runs").summary["status"]) == ["ok", "ok"]


BACKEND = """
import os, shutil, time
def build_editable(folder, *_, **__):
    with open("builds", "a") as log:
        log.write("x")
    while os.path.exists("stall"):
        time.sleep(0.1)
    return os.path.basename(shutil.copy("labkit-0-py3-none-any.whl", folder))
"""


@full
def test_start_recovers_from_a_killed_install_and_then_installs_no_more():
    """start.py itself, on a project that installs in a moment."""
    shutil.copy(ROOT / "start.py", ".")
    Path("requirements.txt").touch()
    Path("backend.py").write_text(BACKEND)
    Path("pyproject.toml").write_text(
        '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]'
    )
    with zipfile.ZipFile("labkit-0-py3-none-any.whl", "w") as wheel:
        wheel.writestr("labkit.py", "import sys; print(sys.argv[1:])")
        wheel.writestr(
            "labkit-0.dist-info/METADATA", "Metadata-Version: 2.1\nName: labkit\nVersion: 0"
        )
        wheel.writestr("labkit-0.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true")
        wheel.writestr("labkit-0.dist-info/RECORD", "")
    Path("stall").touch()
    with subprocess.Popen(
        [sys.executable, "start.py"],
        start_new_session=True,
        env={**os.environ, "TMPDIR": os.getcwd()},
    ) as first:
        wait_for(Path("builds").exists)
        os.killpg(first.pid, 9)
    Path("stall").unlink()
    assert checked([sys.executable, "start.py"]).stdout == "['lab']\n"
    builds = Path("builds").read_text()
    assert checked([sys.executable, "start.py", "run", "a b"]).stdout == "['run', 'a b']\n"
    assert Path("builds").read_text() == builds


@pytest.mark.quick
@pytest.mark.parametrize(
    ("system", "changes", "words"),
    [
        ("darwin", {"platform.machine": "arm64", "platform.mac_ver": ("13.6",)}, "needs macOS 14"),
        ("darwin", {"platform.machine": "x86_64"}, "needs Apple silicon"),
        ("darwin", {"platform.machine": "arm64", "platform.mac_ver": ("15.1",)}, None),
        ("win32", {"long_paths": False}, "a short path"),
        ("win32", {"long_paths": True}, None),
    ],
)
def test_start_says_before_any_download_why_it_cannot_install(monkeypatch, system, changes, words):
    monkeypatch.syspath_prepend(ROOT)
    import start

    monkeypatch.setattr(start, "VENV", Path("deep" * 20))
    for name, value in changes.items():
        monkeypatch.setattr(f"start.{name}", lambda value=value: value)
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", system)
        reason = start.obstacle()
    assert words in reason if words else reason is None
