"""The scripts in cases/ that end with a `# case: {...}` line, and their saved runs.

That line gives the `finding` (null for none) and what it `names`. It may give a `severity`, a
`launcher`, a size for `shm`, the `seconds` after which a hang is stopped, and findings that the
script `may_add`. With --fixed, each is healthy.
"""

import json
import sys

from helpers import CASES, FIXTURES, LABKIT, call, isolated, torchrun

import labkit

SAVED = FIXTURES / "cases"
EXPECTED = {
    file.stem: json.loads(line.removeprefix("# case:"))
    for file in sorted(CASES.glob("*.py"))
    for line in file.read_text().splitlines()
    if line.startswith("# case:")
}


def live(name, *arguments):
    case = EXPECTED[name]
    launcher = torchrun() if case.get("launcher") == "torchrun" else [sys.executable]
    command = [*launcher, CASES / f"{name}.py", *arguments]
    if "shm" not in case:
        return labkit.watch(command, seconds=120 if arguments else case.get("seconds", 120))
    mount = f"mount -t tmpfs -o size={case['shm']} none /dev/shm"
    call(isolated(mount, [*LABKIT, "watch", "--out", "run", "--", *command]))
    return labkit.load("run")


def saved_file(name, *arguments):
    return SAVED / f"{name}{''.join(arguments)}.zip"
