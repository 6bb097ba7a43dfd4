"""The lessons' real results, shipped as `recorded/LESSON/VARIANT/STEP.zip`.

Each file is a zipped run folder. Recording a step replaces that file alone, so runs from a GPU
outlive any number of rebuilds without one.
"""

import functools
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from labkit.course.names import lesson_name
from labkit.errors import InvalidValue
from labkit.experiment import SETTINGS, Experiment
from labkit.lab.load import load
from labkit.lab.results import Results
from labkit.measure.launch import limits
from labkit.text import counted, nearest

FOLDER = Path(__file__).with_name("recorded")


def recorded(name: str | int, variant: str = "cpu", step: str | None = None) -> Results:
    """Return the runs of a lesson, such as "start-methods", or of one of its steps.

    `variant` is "cpu" (a machine without a GPU), "gpu" (one with a GPU) or "cuda-build" (torch's
    CUDA build without a GPU).
    """
    name = lesson_name(name, others=("cuda-build",))
    if name == "cuda-build":
        variant = name
        name = "reading-memory"
    variants = sorted(folder.name for folder in (FOLDER / name).iterdir() if folder.is_dir())
    if variant not in variants:
        raise InvalidValue(f"{name} has no {variant!r} recording. {nearest(variant, variants)}")
    found = steps(name, variant)
    if step is not None and step not in found:
        raise InvalidValue(f"{name} has no {variant} step {step!r}. {nearest(step, found)}")
    return sum(found.values(), Results()) if step is None else found[step]


def steps(lesson: str, variant: str) -> dict[str, Results]:
    """Return a lesson's recorded steps by name, in the order in which they ran."""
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
        """Return how a recording differs from this request, or None if it may stand in for it."""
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
        """Return a digest of the files' texts, whatever their line ends and the space around them."""
        files = [*map(Path, self.files), *map(limits.dataset_file, self.experiments)]
        texts = [file.read_text(encoding="utf-8").strip() for file in files if file]
        return hashlib.sha256(repr(texts).encode()).hexdigest()[:12] if texts else None
