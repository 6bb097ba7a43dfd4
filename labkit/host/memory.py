"""One process's host memory, in MiB. A figure that cannot be read is None, never 0."""

import contextlib
import glob
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import psutil

from labkit import host
from labkit.host import linux

_FIELD = re.compile(rb"^(\w+): +(\d+) kB", re.MULTILINE)
_PATH = re.compile(rb" [0-9a-f]+:[0-9a-f]+ \d+ *(.*)\nSize:")
_SEGMENT = re.compile(rb"/dev/shm/torch_(\d+)_")
_CUDA = re.compile(r"nvidia|^lib(cu(?!rl|ps|rses)|nv|nccl|torch_cuda|c10_cuda)")

Figures = tuple[float, float | None, float | None, float | None]
Component = tuple[str, str, float, float]  # Kind, name, RSS and PSS.


class Reading(NamedTuple):
    figures: Figures
    segments: dict[int, tuple[int, float]]
    """torch's shared memory that it holds, by inode: the pid that made it, and its size."""
    segments_pss: float
    """The part of its PSS that lies in such segments."""


def read(pid: int, gaps: dict[str, str]) -> Figures | None:
    """RSS, PSS, USS and private anonymous memory, or None if the process is gone."""
    reading = examine(pid, gaps)
    return reading.figures if reading else None


def examine(pid: int, gaps: dict[str, str]) -> Reading | None:
    try:
        figures, segments_pss = (_portable(pid, gaps), 0.0) if gaps else _linux(pid)
        segments = {} if gaps else _segments(pid)
    except (OSError, KeyError, psutil.Error):
        return None
    rss, pss, uss, anonymous = (None if f is None else round(f, 2) for f in figures)
    return Reading((rss, pss, uss, anonymous), segments, segments_pss) if rss else None


def in_transit(readings: Iterable[Reading | None], workers: set[int]) -> tuple[float, float]:
    """The shared memory that workers made, which is batches, and that which is in nobody's PSS.

    A worker unmaps a batch when it has queued it, and the rank maps it only as it takes it out.
    """
    known = [reading for reading in readings if reading]
    segments = {inode: one for reading in known for inode, one in reading.segments.items()}
    batches = sum(size for maker, size in segments.values() if maker in workers)
    unmapped = sum(size for _, size in segments.values()) - sum(r.segments_pss for r in known)
    return round(batches, 2), round(max(0.0, unmapped), 2)


def smaps(pid: int) -> bytes:
    """Empty if the process is gone."""
    with contextlib.suppress(OSError):
        return (linux.PROC / f"{pid}/smaps").read_bytes()
    return b""


def components(maps: bytes) -> list[Component]:
    """What holds a process's memory. Files under 2 MiB are summed as "other"."""
    sums: defaultdict[tuple[str, str], list[float]] = defaultdict(lambda: [0.0, 0.0])
    by_path: defaultdict[bytes, list[int]] = defaultdict(lambda: [0, 0])
    for path, rss, pss in _mappings(maps, "Rss", "Pss"):
        by_path[path][0] += int(rss)
        by_path[path][1] += int(pss)
    for path, (rss_kib, pss_kib) in by_path.items():
        kind, name = _classify(path.decode(errors="replace"))
        entry = sums[kind, name if rss_kib >= 2048 or name == kind else "other"]
        entry[0] += rss_kib / 1024
        entry[1] += pss_kib / 1024
    return [(*key, round(rss, 2), round(pss, 2)) for key, (rss, pss) in sums.items() if rss]


def _classify(path: str) -> tuple[str, str]:
    name = os.path.basename(path.removesuffix(" (deleted)"))
    if path.startswith(("/dev/shm/", "/dev/zero", "/SYSV", "/memfd:")):
        return "shared memory", "shared memory"
    if not path.startswith("/"):
        return "heap", "heap"
    library = ".so" in name or name.startswith("python")
    if _CUDA.search(name) and (library or path.startswith("/dev/")):
        return "CUDA libraries", name
    if not library:
        return "mapped files", name
    return ("torch libraries" if "/torch/" in path else "other libraries"), name


def _mappings(text: bytes, *fields: str) -> Iterator[tuple[bytes, ...]]:
    """Per mapping, its path and the named fields. One pattern per field is the quickest way."""
    columns = [re.findall(rb"\n%b: +(\d+)" % field.encode(), text) for field in fields]
    return zip(_PATH.findall(text), *columns, strict=False)


def _linux(pid: int) -> tuple[list[float | None], float]:
    text = (linux.PROC / f"{pid}/smaps_rollup").read_bytes()
    kib = {name.decode(): int(size) for name, size in _FIELD.findall(text)}
    # Private dirty pages are anonymous, unless they are freshly written pages of a file or of
    # shared memory. Only where those exceed 1 MiB is the slower, exact count needed.
    anonymous, in_segments = kib["Private_Dirty"], 0
    if "Pss_Dirty" not in kib or max(kib["Pss_Dirty"] - kib["Pss_Anon"], kib["Pss_Shmem"]) > 1024:
        text = (linux.PROC / f"{pid}/smaps").read_bytes()
        rows = list(_mappings(text, "Private_Clean", "Private_Dirty", "Anonymous", "Pss"))
        anonymous = sum(min(int(clean) + int(dirty), int(own)) for _, clean, dirty, own, _ in rows)
        in_segments = sum(int(pss) for path, *_, pss in rows if _SEGMENT.match(path))
    uss = kib["Private_Clean"] + kib["Private_Dirty"]
    sizes = (kib["Rss"], kib["Pss"], uss, min(anonymous, uss))
    return [size / 1024 for size in sizes], in_segments / 1024


def _segments(pid: int) -> dict[int, tuple[int, float]]:
    """A segment is held by a descriptor, or under torch's "file_system" strategy by its name."""
    found = {}
    links = [entry.path for entry in os.scandir(os.fsencode(linux.PROC / f"{pid}/fd"))]
    for path in [*links, *glob.glob(b"/dev/shm/torch_%d_*" % pid)]:
        with contextlib.suppress(OSError):  # It has just been closed.
            if maker := _SEGMENT.match(path) or _SEGMENT.match(os.readlink(path)):
                status = os.stat(path)
                found[status.st_ino] = int(maker[1]), status.st_blocks * 512 / host.MIB
    return found


def _portable(pid: int, gaps: dict[str, str]) -> list[float | None]:
    process = psutil.Process(pid)
    uss = None
    if "uss" not in gaps and host.system.shows_others_uss:
        footprint = getattr(process, "memory_footprint", None) or process.memory_full_info
        with contextlib.suppress(OSError, psutil.AccessDenied):  # Its RSS is still of use.
            uss = footprint().uss / host.MIB
    return [process.memory_info().rss / host.MIB, None, uss, None]
