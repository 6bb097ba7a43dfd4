"""Saves a run of each script in tests/cases that has none, so that the usual tests need not run it."""

import contextlib
import os
import sys
import tempfile
from pathlib import Path

import write_recording

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from known_cases import EXPECTED, live, saved_file

os.environ["GLOO_SOCKET_IFNAME"] = "lo"
for name, case in EXPECTED.items():
    for arguments in ([], ["--fixed"]) if case["finding"] else (["--fixed"],):
        if not (file := saved_file(name, *arguments)).exists():
            with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
                write_recording.record(live(name, *arguments), file)
            print(f"Wrote {file}")
