"""Installs the parts of the probe in a process that belongs to a run."""

from __future__ import annotations

import gc
import os
from importlib import import_module

# torch imports these too, so the objects that they make are not the probe's doing.
_STANDARD = (
    "array atexit base64 dataclasses glob hashlib json mmap pickle signal struct threading traceback "
    "typing weakref zlib"
)
_LATER_OBJECTS = 300  # About what the wrappers and a loader's records add afterwards.
# The modules that have an `install` function. Where two wrap one function, the later is outside.
_PARTS = (
    "core.process loader.errors loader.register loader.rank loader.lines loader.worker "
    "core.responder loader.lengths loader.models loader.streams loader.flags loader.pinning "
    "detectors.cuda detectors.deaths detectors.growth detectors.inheritance detectors.staleness "
    "detectors.leaks detectors.ranks"
)
_TUNING_PARTS = "tuning.files tuning.observer tuning.trials"


def install() -> None:
    """Start watching this process, if it belongs to a run."""
    for name in _STANDARD.split():
        import_module(name)
    collects = gc.isenabled()
    objects_before = gc.get_count()[0]
    gc.disable()
    try:
        for name in _parts():
            import_module(f"{__package__}.{name}").install()
    finally:
        from .core import garbage

        objects = gc.get_count()[0] - objects_before + _LATER_OBJECTS
        garbage.postpone(objects, gc.get_threshold()[0])
        if collects:
            gc.enable()


def _parts() -> list[str]:
    """Return the modules to install. There are none in a process that has outlived its run."""
    from . import channels  # Only now, so that its objects count as the probe's.

    if not os.path.isdir(os.environ.get(channels.SCRATCH_FOLDER, "")):
        return []
    if os.environ.get(channels.COPIES_FOLDER):
        return _PARTS.split() + _TUNING_PARTS.split()
    return _PARTS.split()
