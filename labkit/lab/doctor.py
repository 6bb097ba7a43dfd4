"""`doctor`: what this machine can and cannot show, and what to do about it."""

import importlib.metadata
import importlib.util
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from typing import NamedTuple

from labkit.measure import host
from labkit.measure.host import gpu, machine
from labkit.text import in_mib
from labkit.views import html

_GLOO = "import torch.distributed as d; assert d.is_available() and d.is_gloo_available()"


class Item(NamedTuple):
    topic: str
    ok: bool
    found: str
    advice: str


class Checkup(list[Item]):
    def __repr__(self) -> str:
        return "\n".join(
            f"{'ok' if item.ok else 'NO':<4}{item.topic:<15}{item.found}"
            + ("" if item.ok else f"\n{'':<19}{item.advice}")
            for item in self
        )

    def _repr_html_(self) -> str:
        rows = [
            (
                "ok" if item.ok else "no",
                item.topic,
                f"{item.found} {'' if item.ok else item.advice}",
            )
            for item in self
        ]
        return html.part("table", rows)


def doctor() -> Checkup:
    return Checkup(_items())


def _items() -> Iterator[Item]:
    """Yield what was found on this machine, topic by topic."""
    about = machine.describe()
    yield Item(
        "machine",
        about["cores"] >= 2,
        "{system}, {cores} cores, Python {python}, torch {torch}.".format(**about),
        "With one core, two ranks cannot be faster than one. The other results hold.",
    )
    methods = host.system.start_methods()
    yield Item(
        "start methods",
        len(methods) == 3,
        f"{', '.join(methods)}. The default is {methods[0]}.",
        "Lessons show recorded runs for the others.",
    )
    yield Item(
        "warm launcher",
        host.system.can_warm,
        "Available." if host.system.can_warm else f"Not safe on {host.system.name}.",
        'Lessons use launcher="spawn" instead, so each run takes a few seconds longer.',
    )
    gloo = subprocess.run([sys.executable, "-P", "-c", _GLOO], capture_output=True, text=True)
    yield Item(
        "gloo",
        gloo.returncode == 0,
        "Available. It carries messages between ranks."
        if not gloo.returncode
        else gloo.stderr.strip()[-200:],
        "Install torch again (without a GPU, its CPU build), or set LABKIT_RECORDED=1 to follow the "
        "course on recorded runs.",
    )
    gaps = host.system.memory_gaps()
    yield Item(
        "PSS and USS",
        not gaps,
        f"{' and '.join(k.upper() for k in gaps if k != 'anonymous')} missing: {gaps['pss']}."
        if gaps
        else "Shared and private memory can be told apart.",
        "Lessons about memory show recorded runs. To measure your own, use Linux or WSL2."
        if "uss" in gaps
        else "Lessons measure USS under spawn, and show recorded runs for fork.",
    )
    free, limit = machine.free_memory()
    yield Item(
        "memory",
        free >= 4096,
        f"{in_mib(free)} free of {limit}.",
        "The course needs up to 4 GiB. Close other programs, or set LABKIT_SCALE=0.5.",
    )
    if (shared := host.system.free_shared_memory_mib()) is not None:
        advice = "Enlarge /dev/shm (in Docker: --shm-size=2g)."
        yield Item("shared memory", shared >= 256, f"{in_mib(shared)} free.", advice)
    if (files := host.system.open_file_limit()) is not None:
        yield Item(
            "open files", not 0 < files < 1024, f"The limit is {files}.", "Run `ulimit -n 4096`."
        )
    disk = shutil.disk_usage(tempfile.gettempdir()).free / host.MIB
    yield Item(
        "temporary disk", disk >= 500, f"{in_mib(disk)} free.", "Set TMPDIR to a larger disk."
    )
    reason = gpu.why_no_cuda()
    yield Item(
        "GPU",
        reason is None,
        f"None: {reason}." if reason else ", ".join(str(d["name"]) for d in gpu.read()["devices"]),
        "That is fine: the GPU lessons use a stand-in, which counts processes but not memory.",
    )
    if reason and machine.torch_has_cuda():
        yield Item(
            "torch's build",
            False,
            "It has several GB of CUDA libraries, which nothing here can use.",
            "It works, but starts slowly. For the CPU build, remove .venv and run "
            "`LABKIT_CPU_TORCH=1 python3 start.py`.",
        )
    widgets = importlib.util.find_spec("ipywidgets") is not None
    yield Item(
        "widgets",
        widgets,
        f"ipywidgets {importlib.metadata.version('ipywidgets')}." if widgets else "Not installed.",
        "Run `pip install jupyterlab ipywidgets`. Everything but the widgets works without them.",
    )
