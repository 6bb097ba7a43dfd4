"""Runs inside each measured process and appends what it sees to the run's event log.

It uses the standard library alone, and must stay valid on the Python of a watched script (3.9 or
newer). It never imports torch: it waits until the script does.
"""

from __future__ import annotations

import gc
import os
from types import ModuleType

# torch imports these too, so they are not the probe's doing.
_STANDARD = (
    "array atexit base64 dataclasses glob hashlib json mmap pickle signal struct threading traceback "
    "typing weakref zlib"
)
_LATER_OBJECTS = 300  # About what the wrappers and a loader's records add afterwards.


def install() -> None:
    """Start watching this process, if it belongs to a run."""
    if not os.path.isdir(os.environ.get("LABKIT_SCRATCH", "")):
        return  # There is no run, or this process was started by one that outlived it.
    for name in _STANDARD.split():
        __import__(name)
    enabled, before = gc.isenabled(), gc.get_count()[0]
    gc.disable()
    try:
        from . import (
            cuda,
            deaths,
            errors,
            growth,
            lengths,
            lines,
            loader,
            log,
            models,
            own_memory,
            process,
            register,
            sentinel,
            worker,
        )

        parts: tuple[ModuleType, ...] = (process, errors, register, loader, lines, worker, cuda)
        parts += (sentinel, deaths, growth, lengths, models)
        if log.TUNING:
            from . import tuning

            parts += (tuning,)
        for part in (*parts, own_memory):
            part.install()
    finally:
        _postpone_collection(gc.get_count()[0] - before + _LATER_OBJECTS)
        if enabled:
            gc.enable()


def _postpone_collection(objects: int) -> None:
    """Keep the probe's own objects from bringing the script's garbage collections forward.

    Just after `import torch`, a full collection is almost due. A few objects more can move it into
    each forked worker, where it copies tens of MiB.
    """
    usual = gc.get_threshold()
    raised = (usual[0] + objects, *usual[1:])

    def restore(phase: str, _: object) -> None:
        if phase == "stop":
            gc.callbacks.remove(restore)
            if gc.get_threshold() == raised:
                gc.set_threshold(*usual)

    gc.set_threshold(*raised)
    gc.callbacks.append(restore)
