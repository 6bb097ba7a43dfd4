"""Chooses a learner's job from their name, and writes its script."""

import hashlib
import itertools
import unicodedata
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, NamedTuple

from labkit.errors import AlreadyExists, InvalidValue
from labkit.experiment import Experiment
from labkit.job import script
from labkit.measure import host
from labkit.measure.host.files import StrPath, check_writable

# The last lesson says what each one is.
FAULTS = (
    "no-split",
    "same-order",
    "same-noise",
    "stale",
    "restarts",
    "slow-line",
    "straggler",
    "copies",
)
# In each of these pairs, the first fault would hide the second.
_HIDING = [{"no-split", "same-order"}, {"restarts", "stale"}, {"slow-line", "straggler"}]
_CHOICES = [
    faults
    for count in (2, 3)
    for faults in itertools.combinations(FAULTS, count)
    if not any(pair <= set(faults) for pair in _HIDING)
]


class Theme(NamedTuple):
    dataset: str
    data: str
    target: str


_THEMES = [
    Theme("Vibrations", "its vibrations", "a motor's wear"),
    Theme("Spectra", "its spectrum", "a star's temperature"),
    Theme("Echoes", "sonar echoes", "the water's depth"),
    Theme("Tremors", "seismograms", "an earthquake's strength"),
]


@dataclass(frozen=True)
class Case:
    faults: tuple[str, ...]
    theme: Theme
    seed: int

    samples: ClassVar = 768
    length: ClassVar = 16_384  # Of a signal. All take 48 MiB, which fits Docker's /dev/shm.
    features: ClassVar = 16
    batch_size: ClassVar = 16
    epochs: ClassVar = 3
    learning_rate: ClassVar = 0.05
    waits_s: ClassVar = {"wait_for_storage": 0.002, "wait_for_gpu": 0.04, "upload": 0.035}

    def script(self, faults: Collection[str] | None = None) -> str:
        """Return the script with its own faults, or with others. With none, it is the healthy twin."""
        experiment = Experiment(launcher="spawn", ranks=2)
        job = script.Job(experiment, "cpu", "spawn", host.system.job_variables)
        job.parameters.append("signals")
        planted = self.faults if faults is None else faults
        return script.render("mystery.py.jinja", e=experiment, job=job, case=self, faults=planted)

    def write(self, folder: StrPath) -> Path:
        """Write `train.py`. This job's own is kept as the learner has edited it, and no other is replaced."""
        file = Path(folder).expanduser() / "train.py"
        if not file.exists():
            check_writable(file.parent)
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(self.script(), encoding="utf-8")
        elif f"SEED = {self.seed}".encode() not in file.read_bytes():
            raise AlreadyExists(f"{file} exists, and is not this name's job. Give another folder.")
        return file


def case_for(name: str) -> Case:
    """Return the job for a name. Capitals and the spaces around words make no difference."""
    plain = " ".join(unicodedata.normalize("NFKC", name).casefold().split())
    if not plain:
        raise InvalidValue("The name is empty. Give your own, so that you get a job of your own.")
    number = int.from_bytes(hashlib.sha256(plain.encode(errors="replace")).digest())
    number, choice = divmod(number, len(_CHOICES))
    number, theme = divmod(number, len(_THEMES))
    return Case(_CHOICES[choice], _THEMES[theme], seed=100_000 + number % 900_000)
