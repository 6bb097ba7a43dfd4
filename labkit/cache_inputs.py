"""What a cached SharedList was built from, so that `SharedList.cached` can tell when it is stale.

There are two kinds of input. The builder's code, with the plain values that it refers to, is read
without running it. The files that it opens are seen by an audit hook while it runs. Files that
native code or another process opens are not seen, unless the code names them.
"""

import argparse
import contextlib
import enum
import functools
import hashlib
import itertools
import json
import os
import pickle
import stat
import sys
import time
import types
from collections.abc import Callable, Iterable
from pathlib import Path, PurePath
from typing import Any

MAX_ITEMS = 10_000  # Of a longer container, only the length and this many items count.
CLOCK_TICK_S = 0.02  # Two writes within this time can leave a file with the same timestamp.
_PLAIN = str | bytes | int | float | complex | range | PurePath | enum.Enum | None
_STANDARD_LIBRARY = os.path.dirname(os.__file__)
_recordings: list["_Files"] = []


class Inputs:
    """The inputs of one cache. What they were at the last build is kept in `PATH.inputs`."""

    def __init__(self, cache: Path, build: Callable[[], Any], depends_on: Iterable[Any]) -> None:
        self.cache = cache
        self.build = build
        self.file = cache.with_name(f"{cache.name}.inputs")
        self.declared = _declared(depends_on, cache)
        self.code = _Code(build)
        self.files = _Files(cache)

    def match(self, identity: tuple[int, ...]) -> bool:
        """Return whether the list with this identity was built from the inputs as they are now."""
        try:
            then = json.loads(self.file.read_bytes())
        except (FileNotFoundError, ValueError):
            return False
        return (
            then["list"] == list(identity)
            and then["declared"] == self.declared
            and self.code.digest in then["code"]
            and all(_stamp(path, self.cache) == stamp for path, stamp in then["files"].items())
        )

    def as_json(self, identity: tuple[int, ...]) -> bytes:
        """Return the record of a build that has just run inside `with self.files`."""
        after = _Code(self.build)  # A builder may change what it refers to, such as a counter.
        named = [path for path in self.code.paths if os.path.isfile(path)]
        for path in named + after.imported_files():
            self.files.note(path)
        record = {
            "list": identity,
            "declared": self.declared,
            "code": [self.code.digest, after.digest],
            "files": self.files.inputs(),
        }
        return json.dumps(record).encode()


def _is_installed(file: str) -> bool:
    """Return whether a file belongs to Python, to a library or to the kernel, and so is no input."""
    in_library = "site-packages" in file or "dist-packages" in file
    return in_library or file.startswith(
        (_STANDARD_LIBRARY, "<frozen", "/proc/", "/sys/", "/dev/fd/")
    )


def _is_users(module: str | None) -> bool:
    file = getattr(sys.modules.get(module or ""), "__file__", None)
    return module == "__main__" or (file is not None and not _is_installed(file))


class _Code:
    """A digest of a builder: its code, the user's code that it calls, and the values that they use.

    Of an object, only the attributes that this code mentions count. So `args.data` does, and
    `args.local_rank` does not make the ranks disagree.
    """

    def __init__(self, build: Any) -> None:
        self.names = {"__call__", "__init__", "__iter__", "__next__", "__getitem__", "__wrapped__"}
        self.paths: set[str] = set()  # Every text, since it may name a file.
        known = 0
        while known < len(self.names):  # Code that was met late may mention an earlier attribute.
            known = len(self.names)
            self._seen: dict[int, Any] = {}
            description = self._describe(build)
        self.digest = hashlib.sha256(ascii(description).encode()).hexdigest()

    def _describe(self, value: Any) -> Any:
        """Return plain data that stands for a value, and is the same in every process."""
        if isinstance(value, str | PurePath):
            self.paths.add(str(value))
        if isinstance(value, _PLAIN):
            return repr(value)
        if id(value) in self._seen:
            return "seen before"
        self._seen[id(value)] = value
        if isinstance(value, set | frozenset):
            return sorted(repr(item) for item in value if isinstance(item, _PLAIN))
        return [self._describe(part) for part in self._parts(value)]

    def _parts(self, value: Any) -> list[Any]:
        if isinstance(value, dict):
            return [len(value), *itertools.islice(dict.items(value), MAX_ITEMS)]
        if isinstance(value, list | tuple):
            return [len(value), *value[:MAX_ITEMS]]
        if isinstance(value, types.CodeType):
            self.names.update(value.co_names)
            return [value.co_code, *value.co_names, *value.co_consts]
        if isinstance(value, types.FunctionType):
            return self._parts_of_function(value)
        if isinstance(value, types.MethodType):
            return [value.__func__, value.__self__]
        if isinstance(value, types.BuiltinMethodType):
            return [value.__name__, value.__self__]
        if isinstance(value, functools.partial):
            return [value.func, value.args, value.keywords]
        if isinstance(value, property):
            return [value.fget]
        if isinstance(value, functools.cached_property):
            return [value.func]
        if isinstance(value, classmethod | staticmethod):
            return [value.__func__]
        if isinstance(value, type):
            own = [owner for owner in value.__mro__ if _is_users(owner.__module__)]
            return [value.__name__, *map(self._mentioned, own)]
        if isinstance(value, types.ModuleType):
            return self._mentioned(value) if _is_users(value.__name__) else [value.__name__]
        holds_settings = isinstance(value, argparse.Namespace | types.SimpleNamespace)
        if holds_settings or _is_users(type(value).__module__):
            return [type(value), *self._mentioned(value)]
        return [type(value), getattr(value, "__dict__", {}).get("__wrapped__")]

    def _parts_of_function(self, function: types.FunctionType) -> list[Any]:
        if _is_installed(function.__code__.co_filename):
            return [function.__qualname__, getattr(function, "__wrapped__", None)]
        parts = [function.__code__, function.__defaults__, function.__kwdefaults__]
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):  # The variable has no value yet.
                parts.append(cell.cell_contents)
        used = _names_in(function.__code__) & function.__globals__.keys()
        return parts + [function.__globals__[name] for name in sorted(used - {"__name__"})]

    def _mentioned(self, owner: Any) -> list[Any]:
        fields = dict(getattr(owner, "__dict__", {}))
        for name in getattr(type(owner), "__slots__", ()):
            fields[name] = getattr(owner, name, None)
        return [(name, fields[name]) for name in sorted(self.names & fields.keys())]

    def imported_files(self) -> list[str]:
        """Return the files of the user's modules that the code may import inside a function."""
        modules = [sys.modules[name] for name in self.names - {"__main__"} if _is_users(name)]
        return [module.__file__ for module in modules if module.__file__]


def _names_in(code: types.CodeType) -> set[str]:
    inner = (
        _names_in(constant) for constant in code.co_consts if isinstance(constant, types.CodeType)
    )
    return set(code.co_names).union(*inner)


def _declared(depends_on: Iterable[Any], cache: Path) -> str:
    """Return a digest of `depends_on`. A path stands for its file, or for all files in its folder."""
    digest = hashlib.sha256()
    for value in depends_on:
        if isinstance(value, str | os.PathLike):
            path = Path(value).expanduser()
            files = sorted(path.rglob("*")) if os.path.isdir(path) else [path]
            names = [str(file) for file in files if not _belongs_to(str(file), cache)]
            value = [str(value), *((name, _stamp(name, cache)) for name in names)]
        elif isinstance(value, set | frozenset):
            value = sorted(map(repr, value))
        pickler = pickle.Pickler(types.SimpleNamespace(write=digest.update))
        pickler.fast = True  # Otherwise equal values can give different pickles.
        pickler.dump(value)
    return digest.hexdigest()


def _belongs_to(path: str, cache: Path) -> bool:
    """Return whether a path is the cache's own file, its lock or its record of inputs."""
    own = os.path.abspath(cache)
    return os.path.abspath(path) in (own, f"{own}.lock", f"{own}.partial", f"{own}.inputs")


def _stamp(path: str, cache: Path) -> str | None:
    """Return text that changes when a file, or a folder's list of names, does."""
    try:
        status = os.stat(path)
        if stat.S_ISDIR(status.st_mode):
            names = [n for n in os.listdir(path) if not _belongs_to(os.path.join(path, n), cache)]
            return hashlib.sha256(ascii(sorted(names)).encode()).hexdigest()
    except (OSError, ValueError):
        return None
    if not stat.S_ISREG(status.st_mode):
        return None
    if 0 <= time.time() - status.st_ctime < CLOCK_TICK_S:
        time.sleep(CLOCK_TICK_S)
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


class _Files:
    """Inside its `with` block, notes each file that is read and folder that is listed."""

    def __init__(self, cache: Path) -> None:
        self.cache = cache
        self.stamps: dict[str, str | None] = {}  # As each was when it was first opened.
        self.written: set[str] = set()

    def __enter__(self) -> "_Files":
        _add_hook()
        _recordings.append(self)
        return self

    def __exit__(self, *_: object) -> None:
        _recordings.remove(self)

    def note(self, path: str, writes: bool = False) -> None:
        if writes:
            self.written.add(os.path.abspath(path))
        elif path not in self.stamps and not _is_installed(path):
            self.stamps[path] = None  # Listing a folder for its stamp comes back here.
            self.stamps[path] = _stamp(path, self.cache)

    def inputs(self) -> dict[str, str | None]:
        """Return the stamps by path, less those of files that the builder wrote itself."""
        return {
            path: then
            for path, then in self.stamps.copy().items()
            if os.path.abspath(path) not in self.written and not _belongs_to(path, self.cache)
        }


@functools.cache
def _add_hook() -> None:
    """Python cannot remove an audit hook, so one serves every build."""
    sys.addaudithook(_audit)


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if not _recordings or event not in ("open", "os.listdir", "os.scandir", "sqlite3.connect"):
        return
    path = "." if arguments[0] is None else arguments[0]
    if not isinstance(path, str | bytes | os.PathLike) or _is_importing():
        return
    writes = event == "open" and bool(arguments[2] & (os.O_WRONLY | os.O_CREAT))
    for files in _recordings:
        files.note(os.fsdecode(path), writes)


def _is_importing() -> bool:
    """Return whether the import system, which lists every folder on the path, raised the event."""
    caller = sys._getframe(1).f_back
    return caller is not None and caller.f_code.co_filename.startswith("<frozen importlib")
