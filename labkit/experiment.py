"""The settings of one experiment, validated.

What this machine can run is checked later, in `labkit.launch.limits`, so that a forecast or a
recorded run can describe an experiment that would not start here.
"""

import dataclasses
import math
import numbers
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal, Self

from labkit.errors import InvalidType, InvalidValue
from labkit.text import nearest

DATASETS = ("arrays", "dicts", "strings", "flat", "tensor", "shared", "stream", "photos")
PACKED = ".loader"  # The end of the `dataset` setting that stands for a DataLoader of your own.
_TRUTH = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


def _setting(
    default: Any, doc: str, *, choices: tuple[Any, ...] = (), least: int = 1, earlier: Any = ...
) -> Any:
    """A field with the line of help and the choices that the widget and the command line show.

    `earlier` is the value that held before the setting existed, if that is not the default.
    """
    earlier = default if earlier is ... else earlier
    about = {"doc": doc, "choices": choices, "least": least, "earlier": earlier}
    return field(default=default, metadata=about)


@dataclass(frozen=True, kw_only=True)
class Experiment:
    """One DDP training job. A setting that does not apply to the job is ignored."""

    ranks: int = _setting(2, 'Training processes. launcher="python" always runs one.')
    num_workers: int = _setting(2, "DataLoader workers per rank.", least=0)
    start_method: Literal["fork", "spawn", "forkserver"] | None = _setting(
        None,
        "How workers start. None leaves it to the rank's default.",
        choices=(None, "fork", "spawn", "forkserver"),
    )
    launcher: Literal["spawn", "torchrun", "python", "warm"] = _setting(
        "spawn",
        "What starts the ranks. warm forks them from a server that has imported torch.",
        choices=("spawn", "torchrun", "python", "warm"),
    )
    dataset: str = _setting(
        "arrays", 'A built-in layout, or "path/file.py:Name".', choices=DATASETS
    )
    samples: int = _setting(100_000, "Samples in the dataset.")
    epochs: int = _setting(1, "Passes over the dataset.")
    batch_size: int = _setting(1024, "Samples per batch, on each rank.")
    prefetch_factor: int = _setting(2, "Batches that each worker prepares ahead.")
    persistent_workers: bool = _setting(False, "Keep workers alive between epochs.")
    preload_torch: bool = _setting(False, "Import torch once, in the forkserver.")
    pin_memory: bool = _setting(False, "Copy batches to page-locked memory. Needs a GPU.")
    garbage: Literal["default", "collect", "freeze"] = _setting(
        "default",
        "collect: each worker runs one full collection. freeze: the same, after gc.freeze().",
        choices=("default", "collect", "freeze"),
    )
    split: Literal["sampler", "none", "slice", "scatter"] = _setting(
        "sampler", "How ranks divide the samples.", choices=("sampler", "none", "slice", "scatter")
    )
    set_epoch: bool = _setting(True, "Tell the sampler the epoch, so that it reshuffles.")
    join: bool = _setting(True, "Use DDP's join() where ranks may have unequal batch counts.")
    threads: int = _setting(1, "Compute threads per rank.")
    model_width: int = _setting(16, "Units in the model's hidden layers. Wider is slower.")
    augment: Literal["worker", "precomputed", "device"] | None = _setting(
        None,
        "Where per-sample work is done. device does it per batch, on the training device.",
        choices=(None, "worker", "precomputed", "device"),
    )
    feed: Literal["loader", "producer"] = _setting(
        "loader", "A loader per rank, or one producer for all.", choices=("loader", "producer")
    )
    moves_batches: Literal["producer", "trainer"] = _setting(
        "producer", "Who moves a producer's batches to the device.", choices=("producer", "trainer")
    )
    device: Literal["cpu", "cuda", "stand-in", "auto"] = _setting(
        "cpu",
        "stand-in records CUDA use without a GPU. auto is cuda if there is one, else stand-in.",
        choices=("cpu", "cuda", "stand-in", "auto"),
    )
    cuda_trigger: Literal["import", "dataset", "collate", "worker_init"] | None = _setting(
        None,
        "A mistake that makes workers touch CUDA.",
        choices=(None, "import", "dataset", "collate", "worker_init"),
    )
    stray_context: bool = _setting(False, "Touch CUDA before set_device, which lands on GPU 0.")
    module_loading: Literal["lazy", "eager"] = _setting(
        "lazy", "When CUDA loads its kernels.", choices=("lazy", "eager")
    )
    timeout_s: float = _setting(600.0, "Seconds after which the run is stopped.")
    label: str = _setting("", "Your own name for the run, shown in tables and plots.")
    sleep_s: float = _setting(
        0.0, "Above 0, each step sleeps this long, as if a GPU did the model's work.", least=0
    )
    latency_s: float = _setting(0.0, "The wait for storage, for each of the photos.", least=0)
    read_s: float = _setting(
        0.0, "Above 0, an epoch is left this long after its first batch.", least=0
    )

    def __new__(cls, **settings: Any) -> Self:
        for name in settings:
            check_name(name)
        return super().__new__(cls)

    def __post_init__(self) -> None:
        for name in SETTINGS:
            object.__setattr__(self, name, parse(name, getattr(self, name)))
        if self.device == "cpu" and (self.cuda_trigger or self.stray_context):
            raise InvalidValue(
                'cuda_trigger and stray_context need a device to touch, but device="cpu". '
                'Use device="auto".'
            )
        if self.feed == "producer" and self.launcher == "torchrun":
            raise InvalidValue(
                'feed="producer" hands queues to the ranks as it starts them, which torchrun '
                'cannot do. Use launcher="spawn" or "warm".'
            )
        if self.feed == "producer" and self.split != "sampler":
            raise InvalidValue(
                f'feed="producer" deals the batches out itself, so split="{self.split}" cannot '
                'apply. Leave split out, or use feed="loader".'
            )
        if self.feed == "producer" and self.read_s:
            raise InvalidValue(
                'feed="producer" deals out whole epochs, so read_s cannot end one. Lower samples instead.'
            )
        if self.dataset == "photos" and (self.augment or self.cuda_trigger):
            raise InvalidValue(
                'augment and cuda_trigger work on sentences, not on dataset="photos". Leave '
                "them out, or use another dataset."
            )

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(completed(state))

    @property
    def world_size(self) -> int:
        """The number of ranks that really start."""
        return 1 if self.launcher == "python" else self.ranks

    @property
    def has_own_loader(self) -> bool:
        return self.dataset.endswith(PACKED)

    def replace(self, **changes: Any) -> Self:
        """A copy with some settings changed."""
        return dataclasses.replace(self, **changes)

    def __repr__(self) -> str:
        changed = [name for name in SETTINGS if getattr(self, name) != SETTINGS[name].default]
        return f"Experiment({', '.join(f'{name}={getattr(self, name)!r}' for name in changed)})"


SETTINGS = {setting.name: setting for setting in dataclasses.fields(Experiment)}


def completed(settings: dict[str, Any]) -> dict[str, Any]:
    """Saved settings, with the value that held then for each one that they lack."""
    return {name: setting.metadata["earlier"] for name, setting in SETTINGS.items()} | settings


def check_name(name: str) -> None:
    if name in ("step", "step_s"):
        raise InvalidType(f"There is no setting {name!r}. For a step of 0.05 s, use sleep_s=0.05.")
    if name not in SETTINGS:
        raise InvalidType(f"There is no setting {name!r}. {nearest(name, SETTINGS)}")


def parse(name: str, value: Any) -> Any:
    """The proper value of a setting, from that value or from the way a person types it."""
    check_name(name)
    setting = SETTINGS[name]
    if setting.metadata["choices"]:
        return _choice(name, value, setting.metadata["choices"])
    if setting.type is str:
        return str(value)
    if setting.type is bool:
        word = {"1": "true", "0": "false"}.get(str(value), str(value).strip().lower())
        if word not in _TRUTH:
            raise InvalidValue(f"{name}={value!r} is not valid. Use True or False.")
        return _TRUTH[word]
    number = _number(value)
    least = setting.metadata["least"]
    if setting.type is float:
        if not (number > 0 or number == least == 0):
            bound = "above" if least else "from"
            raise InvalidValue(f"{name}={value!r} is not valid. Use a number {bound} 0.")
        return number
    if not (number >= least and number.is_integer()):
        hint = " To try several, use labkit.sweep." if isinstance(value, list | range) else ""
        hint = " Write it without a comma." if isinstance(value, str) and "," in value else hint
        raise InvalidValue(f"{name}={value!r} is not valid. Use a whole number from {least}.{hint}")
    return int(number)


def parse_several(name: str, values: Any) -> list[Any]:
    """The distinct values of a swept setting, from a list, one value or text like "0, 1, 2"."""
    if isinstance(values, str) and name not in ("label", "dataset"):
        thousands = r"(?<!\d)\d{1,3},\d{3}(?!\d)" if name == "samples" else r"\d,0\d\d"
        if re.search(thousands, values):
            raise InvalidValue(
                f"{name}={values!r} could be one number or several. Write one without a comma, such "
                'as "2500", or several with a space after each comma.'
            )
        values = values.strip("[]() ").replace(",", " ").split()
    elif isinstance(values, str) and name == "dataset":
        values = values.split(",")
    elif isinstance(values, str) or not isinstance(values, Iterable):
        values = [values]
    parsed = list(dict.fromkeys(parse(name, value) for value in values))
    if not parsed:
        raise InvalidValue(f"{name} has no values to try. Give at least one.")
    return parsed


def _number(value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, str | numbers.Real):
        return math.nan
    try:
        number = float(value)
    except (ValueError, OverflowError):
        return math.nan
    return number if math.isfinite(number) else math.nan


def _choice(name: str, value: Any, choices: tuple[Any, ...]) -> Any:
    text = str(value).strip()
    if name == "dataset" and ".py:" in text and text.rpartition(":")[2].isidentifier():
        return text
    if name == "dataset" and text.endswith(PACKED):
        return text
    word = text.lower().replace("-", "").replace("_", "")
    for choice in choices:
        spelling = str(choice).lower().replace("-", "").replace("_", "")
        if word == spelling or (choice is None and word == "default"):
            return choice
    if name == "device" and word.startswith(("gpu", "cuda", "mps")):
        raise InvalidValue(
            f'device={value!r} is not valid. For an NVIDIA GPU, use "cuda". "auto" takes the '
            "stand-in where there is none."
        )
    own = ' For your own, write "path/file.py:ClassName".' if name == "dataset" else ""
    raise InvalidValue(f"{name}={value!r} is not valid. {nearest(text, choices)}{own}")
