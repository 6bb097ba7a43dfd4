"""Writes a learner's own DataLoader to a folder, from which `labkit.job.packed` reads it.

cloudpickle sends what cells define by value. The loader itself is neither changed nor iterated.
"""

import contextlib
import copy
import functools
import hashlib
import io
import json
import marshal
import mmap
import os
import pickle
import pkgutil
import sys
import types
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO

import cloudpickle
import numpy as np
import torch

from labkit.errors import InvalidValue
from labkit.experiment import PACKED, Experiment
from labkit.job import packed
from labkit.measure.launch import sources
from labkit.probe.core.places import is_users
from labkit.probe.core.walk import DATASET, EXHAUSTIVE, walk
from labkit.probe.loader.survey import parts
from labkit.shared_list import SharedList

READ_S = 5.0


def pack(loader: Any, parent: Path, step: Callable[[Any], Any] | None = None) -> Experiment:
    """Write a loader to a new folder, and return the experiment that reads it as it is set now."""
    folder = parent / f"{type(loader.dataset).__name__}{PACKED}"
    folder.mkdir()
    idle = copy.copy(loader)
    vars(idle)["_iterator"] = None  # Its persistent workers stay with the original.
    with (folder / "loader").open("wb") as file:
        pickler = _Pickler(file)
        # The two lists fill as the pickler goes, and each is written once it is full.
        for_workers = _Snapshot(pickler.definitions)
        try:
            pickler.dump([parts(idle), for_workers, idle, step, _Snapshot(pickler.definitions)])
        except (TypeError, ValueError, RuntimeError, AttributeError, pickle.PickleError) as error:
            raise InvalidValue(_refusal(pickler, idle, step, error)) from None
    with (folder / "definitions").open("wb") as file:
        _Pickler(file).dump(for_workers.taken)
    with (folder / "loader").open("rb") as written:
        digest = hashlib.file_digest(written, "sha256").hexdigest()[:16]
    about = {
        "digest": digest + sources.digest(_files_of(pickler.modules), _data_files(pickler, idle)),
        "path": [os.path.abspath(entry) for entry in sys.path],
        "notes": _under_spawn(for_workers.taken),
        "batches_itself": not loader.batch_size,
    }
    (folder / "about").write_text(json.dumps(about))
    context = loader.multiprocessing_context
    return Experiment(
        dataset=str(folder),
        launcher="python",
        ranks=1,
        num_workers=loader.num_workers,
        start_method=context and context.get_start_method(),
        batch_size=loader.batch_size or 1,
        prefetch_factor=loader.prefetch_factor or 2,
        persistent_workers=loader.persistent_workers,
        pin_memory=loader.pin_memory,
        read_s=READ_S,
    )


class _Snapshot:
    """Is pickled as what a list holds at that moment."""

    def __init__(self, growing: list[Any]) -> None:
        self.growing = growing
        self.taken = growing[:0]

    def __reduce__(self) -> tuple[Any, ...]:
        self.taken = self.growing[:]
        return list, (self.taken,)


class _Pickler(cloudpickle.Pickler):
    """Data must take the same memory in the rank as it does here, and no more on the way."""

    def __init__(self, file: BinaryIO) -> None:
        super().__init__(file, protocol=5)
        self.definitions: list[Any] = []  # The classes and functions that are sent by value.
        self.modules: set[str | None] = set()  # Those that the rank will import.
        self.last: Any = None

    def reducer_override(self, value: Any) -> Any:
        """Return how to pickle a value, and note the modules and definitions that it needs."""
        self.last = value
        kind = type(value)
        if isinstance(value, io.IOBase) and not isinstance(value, io.BytesIO | io.StringIO):
            raise pickle.PicklingError("an open file belongs to one process")
        if kind is types.CodeType:
            return marshal.loads, (marshal.dumps(_with_cell_names(value)),)
        if kind in (np.ndarray, np.memmap) and (reduced := _array(value)):
            return reduced
        if kind is torch.Tensor and _is_plain(value):
            layout = value.storage_offset(), tuple(value.shape), value.stride()
            return packed.tensor_in, (value.untyped_storage(), value.dtype, *layout)
        if kind is torch.UntypedStorage and value.device.type == "cpu":
            octets = torch.empty(0, dtype=torch.uint8).set_(value).numpy()
            return packed.storage_of, (pickle.PickleBuffer(octets.data),)
        if kind is SharedList:
            return packed.reduce_shared_list(value)
        if kind is types.ModuleType:
            self.modules.add(value.__name__)
        elif issubclass(kind, type | types.FunctionType | packed.MEMOISED):
            self.modules.add(value.__module__)
        reduced = _by_value(value) or super().reducer_override(value)
        is_definition = issubclass(kind, type | types.FunctionType) and not _has_a_name(value)
        if is_definition and reduced is not NotImplemented and value.__module__ != "builtins":
            self.definitions.append(value)
        return reduced


def _has_a_name(value: Any) -> bool:
    """Return whether another process can import this class or function."""
    with contextlib.suppress(AttributeError, ImportError, ValueError):
        name = f"{value.__module__}:{value.__qualname__}"
        return value.__module__ != "__main__" and pkgutil.resolve_name(name) is value
    return False


def _by_value(value: Any) -> Any:
    """Return how to make the standard library's helpers anew, which cloudpickle cannot send."""
    kind = type(value)
    if kind is packed.MEMOISED and not _has_a_name(value):
        return packed.reduce_memoised(value)
    if kind is functools.cached_property:
        return kind, (value.func,), {"attrname": value.attrname}
    if kind is weakref.WeakKeyDictionary:  # functools.singledispatch has one.
        return kind, (dict(value),)
    if kind.__module__ == "typing" and kind.__name__ == "NewType":
        return kind, (value.__name__, value.__supertype__)
    if kind.__module__ == "typing" and kind.__name__ == "TypeAliasType":
        return kind, (value.__name__, value.__value__)
    return None


def _files_of(modules: set[str | None]) -> list[Path]:
    """Return the files of the user's own modules among these. A script's code is in the pickle."""
    loaded = [sys.modules.get(name or "") for name in modules - {"__main__"}]
    files = [getattr(module, "__file__", None) for module in loaded]
    return [Path(file) for file in files if file and is_users(file)]


def _data_files(pickler: _Pickler, loader: Any) -> set[str]:
    """Return the files that the loader maps, or that its attributes and globals name."""
    names = set()
    for node in walk({**parts(loader), **_globals_used(pickler)}, DATASET):
        if isinstance(node.value, str | Path):
            names.add(str(node.value))
        elif isinstance(node.value, np.memmap) and node.value.filename:
            names.add(str(node.value.filename))
    return {name for name in names if os.path.isfile(name)}


def _globals_used(pickler: _Pickler) -> dict[str, Any]:
    """Return the global variables that the functions from cells refer to."""
    found: dict[str, Any] = {}
    for function in pickler.definitions:
        if isinstance(function, types.FunctionType):
            used = function.__globals__.keys() & function.__code__.co_names
            found |= {name: function.__globals__[name] for name in used}
    return found


def _is_plain(tensor: torch.Tensor) -> bool:
    special = tensor.requires_grad or tensor.is_quantized or tensor.is_conj() or vars(tensor)
    return tensor.is_cpu and tensor.layout is torch.strided and tensor.numel() > 0 and not special


def _array(array: Any) -> Any:
    """Return how to pickle an array. A mapped file is mapped again, and never for writing."""
    root = array
    while isinstance(root.base, np.ndarray):
        root = root.base
    if isinstance(root, np.memmap) and isinstance(root.base, mmap.mmap) and root.filename:
        offset = root.offset + array.ctypes.data - root.ctypes.data
        place = str(root.filename), "r" if root.mode == "r" else "c", offset
        return packed.array_in, (*place, array.shape, array.dtype, array.strides)
    return array.__reduce__() if array.nbytes < 2**16 else None


def _with_cell_names(code: types.CodeType) -> types.CodeType:
    """Return code whose file is its cell's name, as in a traceback. cloudpickle would leave it out."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    name = shell and shell.compile.format_code_name(code.co_filename) or [code.co_filename]
    inner = (_with_cell_names(c) if type(c) is types.CodeType else c for c in code.co_consts)
    return code.replace(co_filename=" ".join(name), co_consts=tuple(inner))


def _refusal(pickler: _Pickler, loader: Any, step: Any, error: Exception) -> str:
    """Return the message that names the part of a loader which could not be pickled."""
    roots = {**vars(loader), "step": step, **_globals_used(pickler)}
    paths = (
        node.path for node in walk(roots, EXHAUSTIVE, show_keys=True) if node.value is pickler.last
    )
    return (
        f"{next(paths, 'A part of the loader')} ({type(pickler.last).__name__}) cannot be sent to "
        f"another process: {error.__cause__ or error}. Make it on first use, in the process that "
        "reads, and leave it None until then. Or put the loader in a script, and use labkit.watch."
    )


def _under_spawn(definitions: list[Any]) -> list[str]:
    """Return a note if plain pickle could not send these definitions to a spawned worker."""
    in_cells = not hasattr(sys.modules["__main__"], "__file__")
    for definition in definitions:
        nameless = "<" in definition.__qualname__
        if nameless or (in_cells and definition.__module__ == "__main__"):
            what = "has no name that can be imported" if nameless else "is defined in a cell"
            return [
                "Without labkit, this loader's workers would fail under spawn and forkserver: "
                f"{definition.__qualname__} {what}. Define it at the top level of a .py file, and import it."
            ]
    return []
