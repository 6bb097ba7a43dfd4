"""A read-only list with one physical copy per machine.

Each record is pickled into one file, and every process maps that file. Reading a record unpickles a
fresh object, so no reference count in a shared page is ever written.

The file, little-endian: the header, the pickles end to end, padding to 8 bytes, and one 8-byte
offset per record plus one for the end.
"""

import errno
import io
import mmap
import operator
import os
import pickle
import struct
import sys
import tempfile
import time
import zlib
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from multiprocessing.util import Finalize
from pathlib import Path
from typing import IO, Any, Self

from labkit.cache_inputs import Inputs
from labkit.errors import AlreadyExists, InvalidType, NotFound, OutOfRange, SharedListError

FORMAT = 1
_MAGIC = b"LABKITSL"
# Magic, format version, checksum of all after the header, record count, where the offsets start.
_HEADER = struct.Struct("<8sIIQQ")

StrPath = str | os.PathLike[str]


class SharedList(Sequence[Any]):
    """`SharedList(records)` builds a temporary list from any iterable of picklable records.

    The file is removed when this object is collected or its process ends. Copies in other
    processes never remove it. Reading unpickles, so open only files that you trust.
    """

    def __init__(self, records: Iterable[Any]) -> None:
        descriptor, name = tempfile.mkstemp(prefix="labkit-", suffix=".templist")
        path = _tie_to_this_process(descriptor, name)
        mapped: list[Any] = []
        # A Finalize runs in this process only, and not in a forked child.
        remove = Finalize(self, _close, (descriptor, path, mapped), exitpriority=-1)
        try:
            with _naming_a_full_disk(name), open(descriptor, "wb", closefd=False) as file:
                _write(records, file)
            self._map(path)
            mapped += self._offsets, self._memory
        except BaseException:
            remove()
            raise

    @classmethod
    def open(cls, path: StrPath) -> Self:
        """Open a saved list. The whole file is read once, to check that it is intact."""
        self = cls._attach(path)
        checksum = 0
        with open(self.path, "rb") as file:
            file.seek(_HEADER.size)
            while chunk := file.read(2**20):
                checksum = zlib.crc32(chunk, checksum)
        if checksum != self._identity[0]:
            raise SharedListError(f"{path} is damaged: its checksum is wrong. Build it again.")
        return self

    @classmethod
    def cached(
        cls,
        path: StrPath,
        build: Callable[[], Iterable[Any]],
        *,
        depends_on: Iterable[Any] = (),
        timeout_s: float = 3600,
    ) -> Self:
        """Open the list at `path`, after building it from `build()` if it is missing or stale.

        It is stale when the code of `build`, or a file that `build` opened, has changed.
        `depends_on` adds files, folders and values that cannot be seen that way. Any number of
        processes may ask at once: one builds and the others wait.
        """
        if isinstance(depends_on, str | os.PathLike):
            depends_on = [depends_on]
        path = Path(path).expanduser()
        inputs = Inputs(path, build, depends_on)
        built_before = _modified(path)
        if cls._is_current(path, inputs):
            return cls.open(path)
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with _build_lock(path, timeout_s) as waited:
            if cls._is_current(path, inputs):
                return cls.open(path)
            if waited and _modified(path) == built_before:
                raise SharedListError(
                    f"The process that was building {path} failed or was killed. "
                    "See its error, then run again."
                )
            partial = path.with_name(f"{path.name}.partial")
            with _replacing(path, partial) as file, inputs.files:
                _write(build(), file)
            self = cls.open(path)
            with _replacing(inputs.file, partial) as file:
                file.write(inputs.as_json(self._identity))
            return self

    def save(self, path: StrPath) -> None:
        """Write a copy that `SharedList.open` reads. Only another SharedList is overwritten."""
        path = Path(path).expanduser()
        with suppress(FileNotFoundError), open(path, "rb") as old:
            if old.read(len(_MAGIC)) not in (_MAGIC, b""):
                raise AlreadyExists(f"{path} exists and is not a SharedList. Use another path.")
        self._check_size()
        with _replacing(path, path.with_name(f"{path.name}.{os.getpid()}.partial")) as file:
            file.write(self._memory)

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: Any) -> Any:
        if type(index) is not int:
            if isinstance(index, slice):
                return [self[position] for position in range(*index.indices(self._count))]
            index = operator.index(index)
        if not 0 <= index < self._count:
            if not -self._count <= index < 0:
                raise OutOfRange(f"Index {index} is outside a SharedList of {self._count} records.")
            index += self._count
        offsets = self._offsets
        return pickle.loads(self._memory[offsets[index] : offsets[index + 1]])

    def __reduce__(self) -> tuple[Any, ...]:
        return self._attach, (self.path, self._identity)

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, _: Any) -> Self:
        return self

    def __repr__(self) -> str:
        return f"<SharedList of {self._count:,} records, {len(self._memory) / 2**20:,.1f} MiB>"

    @classmethod
    def _is_current(cls, path: Path, inputs: Inputs) -> bool:
        """Return whether a cache is up to date. Any other file raises here, and so is never built over."""
        return path.exists() and inputs.match(cls._attach(path)._identity)

    @classmethod
    def _attach(cls, path: StrPath, identity: tuple[int, ...] | None = None) -> Self:
        self = cls.__new__(cls)
        try:
            self._map(path)
        except FileNotFoundError as error:
            if identity is None:
                raise NotFound(error.errno, error.strerror, error.filename) from None
            raise _gone(path) from None
        if identity not in (None, self._identity):
            if self.path.startswith("/proc/"):  # Its descriptor now belongs to another list.
                raise _gone(path)
            raise SharedListError(f"{path} now holds other records. Open it again.")
        return self

    def _map(self, path: StrPath) -> None:
        self.path = os.path.abspath(os.path.expanduser(path))
        with open(self.path, "rb") as file:
            header = file.read(_HEADER.size)
            if len(header) < _HEADER.size or not header.startswith(_MAGIC):
                raise SharedListError(f"{path} is not a SharedList, or is only half written.")
            _, version, checksum, self._count, start = _HEADER.unpack(header)
            if version != FORMAT:
                raise SharedListError(
                    f"{path} has format version {version}, and this labkit reads version "
                    f"{FORMAT}. Upgrade labkit to open it."
                )
            self._memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        self._identity = (checksum, self._count, start)
        self._size = start + 8 * (self._count + 1)
        self._check_size()
        self._offsets = memoryview(self._memory)[start:].cast("Q")

    def _check_size(self) -> None:
        if self._memory.size() != self._size:
            raise SharedListError(
                f"{self.path} is cut or damaged: it has {self._memory.size():,} bytes, not "
                f"{self._size:,}. Build it again."
            )


def _gone(path: StrPath) -> SharedListError:
    return SharedListError(
        f"{path} is gone. A temporary SharedList lasts as long as the object that built it, on that "
        "machine: keep that object, or save() the list."
    )


def _write(records: Iterable[Any], file: IO[bytes]) -> None:
    """Write a list's file. The header goes in last, so a half-written file is never mistaken for a list."""
    position = file.write(bytes(_HEADER.size))
    checksum = 0
    offsets = array("Q", [position])
    for record in records:
        try:
            data = _pickled(record)
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            raise InvalidType(
                f"Record {len(offsets) - 1} cannot be pickled: {error}. Store plain data."
            ) from error
        position += file.write(data)
        checksum = zlib.crc32(data, checksum)
        offsets.append(position)
    padding = bytes(-position % 8)
    for part in (padding, offsets):
        file.write(part)
        checksum = zlib.crc32(part, checksum)
    file.seek(0)
    file.write(_HEADER.pack(_MAGIC, FORMAT, checksum, len(offsets) - 1, position + len(padding)))


def _pickled(record: Any) -> bytes:
    if "torch" not in sys.modules:
        return pickle.dumps(record, protocol=5)
    buffer = io.BytesIO()
    _ViewCopier(buffer, protocol=5).dump(record)
    return buffer.getvalue()


class _ViewCopier(pickle.Pickler):
    """Pickles a view of a tensor as a copy. torch would store all of the tensor behind it."""

    def reducer_override(self, value: Any) -> Any:
        torch = sys.modules["torch"]
        if not isinstance(value, torch.Tensor) or value.layout is not torch.strided:
            return NotImplemented
        if (
            isinstance(value, torch.nn.Parameter)
            or value.untyped_storage().nbytes() <= value.nbytes
        ):
            return NotImplemented
        copy = value.detach().clone().requires_grad_(value.requires_grad)
        vars(copy).update(vars(value))
        return copy.__reduce_ex__(5)


@contextmanager
def _build_lock(path: Path, timeout_s: float) -> Iterator[bool]:
    """Hold the right to build `path`. It gives whether another process had that right first."""
    import filelock

    lock = filelock.FileLock(f"{path}.lock", mode=0o600)
    waited = False
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        waited = True
        try:
            lock.acquire(timeout=timeout_s)
        except filelock.Timeout:
            raise SharedListError(
                f"Another process has been building {path} for over {timeout_s:g} s. "
                "Check on it, or raise timeout_s."
            ) from None
    try:
        yield waited
    finally:
        lock.release()


def _modified(path: Path) -> int | None:
    return path.stat().st_mtime_ns if path.exists() else None


@contextmanager
def _replacing(path: Path, partial: Path) -> Iterator[IO[bytes]]:
    """Yield a new private file that takes the place of `path` only once it is whole."""
    _remove(partial)
    try:
        with _naming_a_full_disk(path):
            with open(
                partial, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)
            ) as file:
                yield file
            try:
                partial.replace(path)
            except PermissionError as error:
                raise SharedListError(
                    f"{path} cannot be replaced ({error.strerror}). On Windows, a list that is open in "
                    "any process cannot. Save it under another name."
                ) from None
    finally:
        _remove(partial)


@contextmanager
def _naming_a_full_disk(path: StrPath) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise SharedListError(
            error.errno,
            f"The disk of {os.path.dirname(path) or '.'} is full ({error.strerror}). Free some "
            "space, or use another disk (for a temporary list, set TMPDIR).",
        ) from error


def _tie_to_this_process(descriptor: int, name: str) -> str:
    """See that a temporary file goes even if its process is killed, and return a path to it.

    On Linux it loses its name at once, and is reached through its descriptor. Elsewhere it stays
    locked while in use, and the next temporary list removes those that are not.
    """
    by_descriptor = f"/proc/{os.getpid()}/fd/{descriptor}"
    if sys.platform == "linux" and os.path.exists(by_descriptor):
        os.unlink(name)
        return by_descriptor
    _lock(descriptor)
    for other in Path(name).parent.glob("labkit-*.templist"):
        with suppress(OSError):
            if other.stat().st_mtime < time.time() - 60:  # A new one may not be locked yet.
                with other.open("rb") as file:
                    _lock(file.fileno())
                other.unlink()
    return name


def _lock(descriptor: int) -> None:
    """Lock a file, or raise if it is locked. Windows itself refuses to remove an open file."""
    if sys.platform != "win32":
        import fcntl

        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)


def _close(descriptor: int, path: str, mapped: Sequence[Any]) -> None:
    """End a temporary list. Windows removes no file that is still open or mapped."""
    os.close(descriptor)
    if mapped and os.name == "nt":
        offsets, memory = mapped
        offsets.release()
        memory.close()
    _remove(path)


def _remove(path: StrPath) -> None:
    with suppress(OSError):
        os.unlink(path)
