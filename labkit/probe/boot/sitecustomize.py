"""Starts the probe in every Python process that has this folder on its PYTHONPATH.

The probe is loaded by path and under a private name, so the watched interpreter need not have
labkit installed. The `sitecustomize` that this file hides still runs.
"""

import importlib.machinery
import importlib.util
import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))


def _run(spec: "importlib.machinery.ModuleSpec | None") -> None:
    if spec is not None and spec.loader is not None:
        sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _HERE]
try:
    _source = os.path.join(os.path.dirname(_HERE), "__init__.py")
    _run(importlib.util.spec_from_file_location("_labkit_probe", _source))
    importlib.import_module("_labkit_probe.parts").install()
except Exception:
    pass  # The script runs unwatched, and the report says that nothing was seen.
_run(importlib.machinery.PathFinder.find_spec("sitecustomize"))
