"""The lessons' real results, shipped as `recorded/LESSON/VARIANT/STEP.zip`.

Each file is a zipped run folder. Recording a step replaces that file alone, so runs from a GPU
outlive any number of rebuilds without one.
"""

import functools
import hashlib
import json
import re
import sys
import tempfile
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import labkit
from labkit.analysis.results import Results, load
from labkit.course import lesson_name
from labkit.errors import (
    InvalidValue,
)
from labkit.experiment import SETTINGS, Experiment
from labkit.launch import limits
from labkit.records import folders
from labkit.records.run import Run
from labkit.text import counted, nearest

FOLDER = Path(__file__).with_name("recorded")


def recorded(name: str | int, variant: str = "cpu", step: str | None = None) -> Results:
    """The runs of a lesson, such as "start-methods", or of one of its steps.

    `variant` is "cpu" (a machine without a GPU), "gpu" (one with a GPU) or "cuda-build" (torch's
    CUDA build without a GPU).
    """
    name = lesson_name(name, others=("cuda-build",))
    if name == "cuda-build":
        name, variant = "reading-memory", name
    variants = sorted(folder.name for folder in (FOLDER / name).iterdir() if folder.is_dir())
    if variant not in variants:
        raise InvalidValue(f"{name} has no {variant!r} recording. {nearest(variant, variants)}")
    found = steps(name, variant)
    if step is not None and step not in found:
        raise InvalidValue(f"{name} has no {variant} step {step!r}. {nearest(step, found)}")
    return sum(found.values(), Results()) if step is None else found[step]


def steps(lesson: str, variant: str) -> dict[str, Results]:
    """A lesson's recorded steps by name, in the order in which they ran."""
    found = {file.stem: _read(file) for file in (FOLDER / lesson / variant).glob("*.zip")}
    return dict(sorted(found.items(), key=lambda pair: pair[1].runs[0].meta["began"]))


@functools.cache
def _read(file: Path) -> Results:
    return load(file)


@dataclass(frozen=True)
class Request:
    """What a lesson's step runs: experiments, one after another or at once, or a script."""

    experiments: Sequence[Experiment] = ()
    together: bool = False
    files: Sequence[str] = ()

    def differs_from(self, recording: Results) -> str | None:
        """How a recording is not one of this request, or None if it may stand in for it."""
        metas = [run.meta for run in recording.runs]
        if metas[0].get("step_digest") != self.digest():
            return "its script or its dataset's file was another"
        metas = [meta for meta in metas if meta["mode"] == "experiment"]
        if len(metas) != len(self.experiments) or any(
            self.together != ("jobs_at_once" in m) for m in metas
        ):
            return f"it has {counted(len(metas), 'run')}, and this is another set"
        for meta, experiment in zip(metas, self.experiments, strict=True):
            then = Experiment(**meta["settings"])
            for name in SETTINGS:
                if (was := getattr(then, name)) != (now := getattr(experiment, name)):
                    return f"it has {name}={was!r}, and this has {now!r}"
        return None

    def doing(self) -> str:
        if self.files:
            return f"Watching {self.files[0]}"
        return f"Running {counted(len(self.experiments), 'job')}{' at once' * self.together}"

    def digest(self) -> str | None:
        """Of the files' texts, whatever their line ends and the space around them."""
        files = [*map(Path, self.files), *map(limits.dataset_file, self.experiments)]
        texts = [file.read_text(encoding="utf-8").strip() for file in files if file]
        return hashlib.sha256(repr(texts).encode()).hexdigest()[:12] if texts else None


def without_paths(text: str) -> str:
    """Text with this machine's folders taken out, for what is shipped."""
    text = re.sub(r"(?<![^\s\"'])/[^\s\"']*?/lib/python3\.\d+/(site-packages/)?", "", text)
    for folder in (sys.prefix, Path(labkit.__file__).parents[1], Path.cwd(), Path.home()):
        text = text.replace(f"{folder}/", "")
    return re.sub(re.escape(tempfile.gettempdir()) + r"/[\w.-]+/", "", text)


def record(results: Results, file: Path) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        for run in results.runs:
            parts = json.loads(
                without_paths(json.dumps([run.meta, run.events, run.memory, run.output]))
            )
            parts[0]["recorded"] = True
            parts[0].pop("told_busy", None)
            for event in parts[1] if run.meta["settings"].get("samples", 0) >= 1000 else ():
                event.pop("ids", None)  # They would be most of the file, and no lesson shows them.
            folders.write(Run(*parts), Path(folder))
        with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
            for path in sorted(Path(folder).glob("*/*")):
                archive.write(path, path.relative_to(folder))


def replace(lesson: str, measured: dict[str, Results]) -> None:
    """Make these steps the lesson's "cpu" recording. Other variants are left as they are."""
    for file in (FOLDER / lesson / "cpu").glob("*.zip"):
        file.unlink()
    for step, results in measured.items():
        record(results, FOLDER / lesson / "cpu" / f"{step}.zip")
