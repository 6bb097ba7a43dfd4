"""A digest of the files behind a user's dataset, so that a sweep can tell when they have changed.

It covers the user's own modules, all of the user's modules that those import, and the data files
that it is given. Installed libraries are left out.
"""

import ast
import hashlib
import os
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from labkit.probe.core.places import is_users


def digest(modules: Iterable[Path], data_files: Iterable[str] = ()) -> str:
    """Return a digest of these modules' text and imports, and of each data file's size and time."""
    parts = sorted(file.read_bytes() for file in _with_imports(modules))
    for file in sorted(data_files):
        status = os.stat(file)
        parts.append(f"{status.st_size} {status.st_mtime_ns}".encode())
    return hashlib.sha256(b"".join(parts)).hexdigest()[:16]


def _with_imports(modules: Iterable[Path]) -> set[Path]:
    """Return the modules, and the user's files that they import, directly or through others."""
    found = set()
    waiting = [file.absolute() for file in modules]
    # A package that is installed for editing may be on no path, so the folders above count too.
    roots = {Path(entry).absolute() for entry in sys.path}
    roots.update(folder for file in waiting for folder in file.parents)
    roots = {root for root in roots if is_users(str(root / "module.py"))}
    while waiting:
        file = waiting.pop()
        if file not in found and file.is_file() and is_users(str(file)):
            found.add(file)
            waiting += _imported_by(file, roots)
    return found


def _imported_by(file: Path, roots: set[Path]) -> Iterator[Path]:
    """Yield each file that an import statement could mean, also one inside a function."""
    try:
        tree = ast.parse(file.read_bytes())
    except (SyntaxError, ValueError):
        return  # The run itself will report that.
    for node in ast.walk(tree):
        if not isinstance(node, ast.Import | ast.ImportFrom):
            continue
        package = ""
        starts = roots
        if isinstance(node, ast.ImportFrom):
            package = node.module or ""
            if node.level:
                starts = set(file.parents[node.level - 1 : node.level])
        for alias in node.names:
            for folder in starts:
                for step in f"{package}.{alias.name}".strip(".").split("."):
                    folder /= step
                    yield from (folder.with_name(f"{step}.py"), folder / "__init__.py")
