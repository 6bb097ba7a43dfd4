"""The scripts in cases/ that end with a `# case: {...}` line, and their saved runs.

That line gives the `finding` (null for none) and what it `names`. It may give a `severity`, a
`launcher`, a size for `shm`, the `seconds` after which a hang is stopped, the packages that it `needs`,
and findings that the script `may_add`. With --fixed, each is healthy.
"""

import importlib.util
import json
import sys

import pytest
from helpers import CASES, FIXTURES, LABKIT, TWO_RANKS, call, isolated, torchrun

import labkit

# torchrun's own store listens on every interface, so it gets a network that has only loopback.
WITH_A_PORT = "torchrun with a port"
SAVED = FIXTURES / "cases"
EXPECTED = {
    file.stem: json.loads(line.removeprefix("# case:"))
    for file in sorted(CASES.glob("*.py"))
    for line in file.read_text().splitlines()
    if line.startswith("# case:")
}


def live(name, *arguments):
    case = EXPECTED[name]
    for package in case.get("needs", ()):
        if importlib.util.find_spec(package) is None:
            pytest.skip(f"needs {package}")
    launcher = {
        None: [sys.executable],
        "python": [sys.executable],
        "torchrun": torchrun(),
        WITH_A_PORT: TWO_RANKS,
    }[case.get("launcher")]
    command = [*launcher, CASES / f"{name}.py", *arguments]
    seconds = 120 if arguments else case.get("seconds", 120)
    watch = [*LABKIT, "watch", "--out", "run", "--seconds", seconds, "--grace", 5, "--", *command]
    if "shm" in case:
        call(isolated(f"mount -t tmpfs -o size={case['shm']} none /dev/shm", watch))
    elif case.get("launcher") == WITH_A_PORT:
        call(isolated("ip link set lo up", watch, kind="--net"))
    else:
        return labkit.watch(command, seconds=seconds)
    return labkit.load("run")


def saved_file(name, *arguments):
    return SAVED / f"{name}{''.join(arguments)}.zip"
