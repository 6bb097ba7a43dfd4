"""Runs from before a setting existed are the same runs as those made with its value of then."""

import json
from pathlib import Path

import pytest
from helpers import FIXTURES
from known_cases import saved_file

import labkit


@pytest.mark.quick
def test_the_mode_of_a_run_that_did_not_store_it_is_inferred():
    paths = (FIXTURES / "v1", saved_file("kept_batches"), FIXTURES / "v1/summary.csv")
    modes = [labkit.load(path).runs[0].meta["mode"] for path in paths]
    assert modes == ["experiment", "watch", "summary"]


def test_a_new_setting_neither_breaks_resuming_nor_splits_old_runs_from_new(small):
    (old,) = labkit.sweep(small, out="runs", progress=False).runs
    file = Path("runs", old.id, "run.json")
    meta = json.loads(file.read_text())
    assert meta.pop("mode") == "experiment"
    del meta["settings"]["model_width"]
    file.write_text(json.dumps(meta))
    both = labkit.sweep(small, out="runs", repeats=2, progress=False)
    assert both.runs[0].id == old.id
    assert (both.varying(), len(both.medians())) == ([], 1)

    table = both[0].summary.drop(columns="model_width")
    table.to_csv("old.csv", index=False)
    assert (labkit.load("old.csv") + both[1]).varying() == []
