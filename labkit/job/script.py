"""Writes an experiment's training script from the templates. It runs nothing and reads no machine."""

import json
import keyword
import os
import re
import symtable
from typing import Any, NamedTuple

import jinja2

from labkit.errors import InvalidValue
from labkit.experiment import DATASETS, Experiment

_TEMPLATES = dict.fromkeys(("arrays", "flat", "tensor"), "sentences")
_TEMPLATES |= dict.fromkeys(("dicts", "shared"), "annotations")


class OwnDataset(NamedTuple):
    folder: str
    module: str
    name: str
    is_plain: bool
    """Whether `from module import name` is valid, and hides none of the script's own names."""


class Job:
    """What an experiment's settings come to, on one machine. The templates read these fields."""

    def __init__(self, e: Experiment, device: str, method: str, variables: dict[str, str]) -> None:
        self.device = device
        self.distributed = e.launcher != "python"
        self.producer = e.feed == "producer"
        self.has_model = not (e.sleep_s or e.has_own_loader)
        self.rank = "rank" if self.distributed else "0"
        self.purpose = "Trains a small model" if self.has_model else "Reads batches, with no model"
        self.variables = dict(variables) if self.distributed else {}
        if device != "cuda":
            self.variables.pop("NCCL_SOCKET_IFNAME", None)
        elif e.module_loading == "eager":
            self.variables["CUDA_MODULE_LOADING"] = "EAGER"

        self.own = None if e.dataset in DATASETS or e.has_own_loader else _own(e.dataset)
        self.dataset = "own" if self.own else _TEMPLATES.get(e.dataset, e.dataset)
        self.sentences = e.dataset != "photos" and not e.has_own_loader
        needs_indices = e.split == "scatter" or e.augment == "precomputed" or self.producer
        if e.dataset == "stream" and needs_indices:
            raise InvalidValue(
                'A stream has no indices, which split="scatter", augment="precomputed" and '
                'feed="producer" need. Use a dataset with __getitem__.'
            )
        self.may_be_stream = bool(self.own) and not needs_indices
        has_indices = e.dataset != "stream" and not e.has_own_loader
        self.split = e.split if has_indices and self.distributed else None
        self.has_sampler = e.has_own_loader or (has_indices and e.split == "sampler")
        self.joins = self._joins(e)

        collates = e.augment == "worker" or e.cuda_trigger == "collate"
        self.has_collate = collates or self.dataset in ("stream", "own")
        sets_up = e.garbage != "default" or e.cuda_trigger == "worker_init"
        self.starts_workers = sets_up and e.num_workers > 0
        self.preloads_torch = e.preload_torch and e.num_workers > 0 and method == "forkserver"
        self.loader_needs_folder = e.dataset == "shared" or e.cuda_trigger == "import"
        starts_on_device = e.cuda_trigger == "worker_init" and e.num_workers > 0
        self.loader_needs_device = starts_on_device or e.cuda_trigger in ("dataset", "collate")

        self.parameters = ["rank", "world_size"] if self.distributed else []
        if self.distributed or self.loader_needs_folder:
            self.parameters.append("folder")
        if self.producer:
            self.parameters.append("queues")

    def _joins(self, e: Experiment) -> str | None:
        """Return when the loop is inside `model.join()`: "always", "if a stream", or None for never."""
        if not (self.distributed and self.has_model):
            return None
        uneven = e.dataset == "stream" or self.split in ("slice", "scatter")
        if e.read_s or (e.join and uneven):
            return "always"
        return "if a stream" if e.join and self.may_be_stream else None


def write(experiment: Experiment, device: str, method: str, variables: dict[str, str]) -> str:
    """Return the script, given its device, its workers' start method and what keeps it on loopback."""
    job = Job(experiment, device, method, variables)
    return render("train.py.jinja", e=experiment, job=job)


def render(template: str, **values: Any) -> str:
    """Return a script from its template, with the imports that it needs."""
    text = _templates.get_template(template).render(**values)
    text = text.replace("IMPORTS", _imports_for(text), 1)
    return re.sub(r"\n{4,}", "\n\n\n", text)


def _own(dataset: str) -> OwnDataset:
    path, _, name = dataset.rpartition(":")
    folder, file = os.path.split(os.path.expanduser(path))
    module = file.removesuffix(".py")
    taken = [*re.findall(r"\w+", _all_imports()), "FirstNumbers", "Inbox", "Scaler", "VOCABULARY"]
    importable = module.isidentifier() and not keyword.iskeyword(module)
    is_plain = importable and name[0].isupper() and name not in taken
    return OwnDataset(folder or ".", module, name, is_plain)


def _imports_for(text: str) -> str:
    """Return the import statements for the names that a script uses."""
    used = _globals_in(symtable.symtable(text, "train.py", "exec"))
    groups = []
    for group in _all_imports().split("\n\n"):
        lines: dict[str, list[str]] = {}
        for line in group.strip().splitlines():
            start, _, names = line.partition("import ")
            for name in names.split(", "):
                if name.split()[-1] in used:
                    lines.setdefault(start or line, []).append(name)
        groups.append("\n".join(_statement(start, names) for start, names in lines.items()))
    return "\n\n".join(filter(None, groups))


def _all_imports() -> str:
    return _templates.get_template("imports.py.jinja").render()


def _globals_in(scope: symtable.SymbolTable) -> set[str]:
    """Return the global names that a scope uses, or any scope inside it."""
    own = {symbol.get_name() for symbol in scope.get_symbols() if symbol.is_global()}
    return own.union(*map(_globals_in, scope.get_children()))


def _statement(start: str, names: list[str]) -> str:
    return f"{start}import {', '.join(names)}" if start.startswith("from") else start


def _literal(value: Any) -> str:
    """Return a number or a text as it is written in Python."""
    if isinstance(value, str):
        return json.dumps(value, ensure_ascii=False)
    number = int(value) if value == int(value) else value
    return f"{number:_}" if number >= 10_000 else str(number)


_templates = jinja2.Environment(
    loader=jinja2.PackageLoader("labkit.job"),
    auto_reload=False,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    keep_trailing_newline=True,
    finalize=lambda value: str(value).rstrip("\n"),  # A macro's last line ends where it is called.
)
_templates.filters["literal"] = _literal
