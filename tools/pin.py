"""Writes what tests/test_pins.py holds later versions to: table values, and the public names.

python tools/pin.py              pin the saved runs that have no pin yet, and any new public name
python tools/pin.py FILE.zip...  pin these again, after a wrong result has been corrected
"""

import gzip
import hashlib
import inspect
import json
import sys
from pathlib import Path

import typer

import labkit
from labkit import cli

ROOT = Path(__file__).parents[1]
PINS = ROOT / "tests/fixtures/pins"
TABLES = (
    "summary startup workers epochs samples processes memory components stages gpus findings "
    "loaders holders readers errors lines spans reading"
)


def sources() -> dict[str, Path]:
    """The saved runs, by the name of their pin."""
    found = {"v1": ROOT / "tests/fixtures/v1"}
    found |= {f"{f.parent.name}-{f.stem}": f for f in ROOT.glob("tests/fixtures/*/*.zip")}
    found = {name: file for name, file in found.items() if not name.startswith("watched-")}
    steps = ROOT.glob("labkit/course/recorded/*/gpu/*.zip")
    return found | {f"{f.parents[1].name}-{f.stem}": f for f in steps}


def tables(source: Path) -> dict[str, dict[str, dict]]:
    """Each column's type and values, with None for a missing one. Many samples become a digest."""
    results, found = labkit.load(source), {}
    for name in TABLES.split():
        table = results.table(name)
        values = table.astype(object).where(table.notna(), None).to_dict("list")
        if name == "samples" and len(table) > 5000:
            values = {c: hashlib.sha256(repr(v).encode()).hexdigest() for c, v in values.items()}
        found[name] = {c: {"type": str(table[c].dtype), "values": values[c]} for c in table}
    return json.loads(json.dumps(found))


def _arguments(value: object) -> list[list[str | None]]:
    if not callable(value) or (isinstance(value, type) and issubclass(value, Exception)):
        return []
    return [
        [p.name, p.kind.name, None if p.default is p.empty else _plain(p.default)]
        for p in inspect.signature(value.__init__ if isinstance(value, type) else value)
        .parameters.values()
    ]  # fmt: skip


def _plain(default: object) -> str:
    if isinstance(default, tuple):
        return ", ".join(map(_plain, default))
    return getattr(default, "__name__", None) or repr(default)


def names() -> dict[str, list]:
    """Every public function, class and method with its arguments, and every command's flags."""
    public = {name: getattr(labkit, name) for name in labkit.__all__}
    public |= {f"plot.{name}": getattr(labkit.plot, name) for name in labkit.plot.__all__}
    classes = [labkit.Experiment, labkit.Results, labkit.SharedList]
    classes += [type(labkit.lesson("start-here")), type(labkit.report(sources()["v1"]))]
    for owner in [*classes, type(labkit.explorer(labkit.Experiment()))]:
        members = (name for name in vars(owner) if not name.startswith("_"))
        public |= {f"{owner.__name__}.{name}": getattr(owner, name) for name in members}
    found: dict[str, list] = {name: _arguments(value) for name, value in public.items()}
    for name, command in typer.main.get_command(cli.app).commands.items():
        found[f"labkit {name}"] = [f for p in command.params for f in (*p.opts, *p.secondary_opts)]
    return found


if __name__ == "__main__":
    again = [Path(given).resolve() for given in sys.argv[1:]]
    for pin, source in sources().items():
        if source in again or not (PINS / f"{pin}.json.gz").exists():
            packed = gzip.compress(json.dumps(tables(source)).encode(), mtime=0)
            (PINS / f"{pin}.json.gz").write_bytes(packed)
    file = PINS / "names.json"
    kept = names() | (json.loads(file.read_text()) if file.exists() else {})
    lines = ",\n".join(f"{json.dumps(name)}: {json.dumps(kept[name])}" for name in sorted(kept))
    file.write_text(f"{{\n{lines}\n}}\n")
