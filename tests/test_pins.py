"""What has been released stays: table values, public names, old import paths and pickles."""

import gzip
import importlib
import json
import pickle
import shutil

import pin
import pytest
from helpers import FIXTURES

import labkit

pytestmark = pytest.mark.quick


def only(columns, missing):
    """The reasons for missing figures, less those of columns that came after the pin."""
    lines = [line.partition(": ") for line in missing.splitlines()]
    kept = [([n for n in names.split(", ") if n in columns], why) for names, _, why in lines]
    return "\n".join(f"{', '.join(names)}: {why}" for names, why in kept if names)


@pytest.mark.parametrize("file", sorted(pin.PINS.glob("*.json.gz")), ids=lambda f: f.name[:-8])
def test_every_table_of_a_saved_run_has_its_pinned_values(file):
    now = pin.tables(pin.sources()[file.name.removesuffix(".json.gz")])
    for table, columns in json.loads(gzip.decompress(file.read_bytes())).items():
        assert [name for name in now[table] if name in columns] == list(columns)
        for name, then in columns.items():
            values = then["values"]
            if (table, name) == ("summary", "missing"):
                now[table][name]["values"] = [
                    only(columns, text) for text in now[table][name]["values"]
                ]
            if then["type"] == "float64":  # Python 3.12 adds floats up more exactly than 3.11.
                values = [v and pytest.approx(v, rel=1e-9, abs=1e-9) for v in values]
            assert now[table][name] == {**then, "values": values}, f"{table}.{name}"


def test_every_public_name_argument_and_flag_is_still_there():
    now = pin.names()
    for name, then in json.loads((pin.PINS / "names.json").read_text()).items():
        assert name in now
        assert [one for one in then if one not in now[name]] == [], name
        if not name.startswith("labkit "):
            in_order = [one for one in then if one[1] == "POSITIONAL_OR_KEYWORD"]
            assert now[name][: len(in_order)] == in_order, name
            assert all(one in then or one[2] is not None for one in now[name]), name


@pytest.mark.parametrize(
    "path",
    [
        "labkit.job.gpu.move",
        "labkit.runner.RunWarning",
        "labkit.runner.sweep",
        "labkit.launch.limits.Unavailable",
        "labkit.launch.supervise.Control",
        "labkit.shared_list.SharedListError",
        "labkit.results.load",
        "labkit.watcher.watch",
        "labkit.forecasting.Forecast",
        "labkit.reporting.Report",
        "labkit.checkup.Checkup",
        "labkit.tables.columns.COLUMNS",
    ],
)
def test_a_released_import_path_gives_the_same_object(path):
    module, _, name = path.rpartition(".")
    value = getattr(importlib.import_module(module), name)
    assert value is getattr(labkit, name, value)


def test_pickles_from_the_first_release_load():
    shutil.copy(FIXTURES / "v1.sharedlist", "records")
    experiment, results, records = pickle.loads((FIXTURES / "v1.pickle").read_bytes())
    assert experiment == labkit.Experiment(ranks=3, start_method="spawn")
    saved = labkit.load(FIXTURES / "v1")
    for one in (results, pickle.loads(pickle.dumps(results))):
        for table in pin.TABLES.split():
            assert one.table(table).equals(saved.table(table))
    assert list(records) == list(labkit.SharedList.open("records"))
