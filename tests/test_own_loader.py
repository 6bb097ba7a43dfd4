"""`run`, `sweep` and `explorer` on a learner's own DataLoader."""

import sqlite3
import threading
from pathlib import Path

import nbformat
import numpy as np
import pytest
import torch
from helpers import full, only
from nbclient import NotebookClient
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import labkit
from labkit.job import packed
from labkit.launch import packing

CELLS = [
    """
import collections, time
import labkit, torch
from torch.utils.data import DataLoader

SCALE = {"by": 3}
Pair = collections.namedtuple("Pair", "values names")

class Mine:
    def __len__(self):
        return 96
    def __getitem__(self, index):
        time.sleep(0.004)
        return torch.full((2**18,), index * SCALE["by"], dtype=torch.int32)

collate = lambda samples: Pair(torch.stack(samples), len(samples))
loader = DataLoader(Mine(), 4, shuffle=True, collate_fn=collate, num_workers=1, persistent_workers=True)
running = iter(loader)
next(running)
""",
    """
state = torch.get_rng_state()
results = labkit.sweep(loader, start_method=METHODS, sleep_s=0.03, progress=False)
results.save("runs")
assert len(list(running)) == 23 and loader._iterator is running
assert torch.equal(state, torch.get_rng_state()) and Mine.__module__ == "__main__"
widget = labkit.explorer(loader)
widget.controls["num_workers"].value = 0
widget.buttons["Run"].click()
assert widget.wait().value("num_workers") == 0
assert "labkit.run(loader, num_workers=0)" in widget.call.value
""",
]


@pytest.mark.parametrize("methods", [["spawn"], pytest.param(["fork", "forkserver"], marks=full)])
def test_a_loader_from_cells_runs_with_its_real_batches_and_stays_as_it_was(methods):
    cells = [nbformat.v4.new_code_cell(cell.replace("METHODS", repr(methods))) for cell in CELLS]
    NotebookClient(nbformat.v4.new_notebook(cells=cells), timeout=200).execute()
    for run, method in zip(labkit.load("runs"), methods, strict=True):
        row = only(run)
        assert (row["dataset"], row["samples"], row["batch_size"]) == ("Mine.loader", 96, 4)
        assert row["start_method_used"] == method
        assert list(run.table("loaders")["batch_mib"]) == [4]
        assert list(run.epochs["samples"]) == [96]
        assert "would fail under spawn and forkserver: Mine is defined in a cell" in row["notes"]
        assert run.lines["where"][0] == "Cell In[1]:12"


class Endless(IterableDataset):
    def __iter__(self):
        return iter(int, 1)


def test_an_endless_loader_is_read_for_a_bounded_time_and_still_measured():
    run = labkit.run(DataLoader(Endless(), 8, num_workers=1), read_s=0.3, launcher="warm")
    assert only(run)["worker_uss_mib"] > 0
    assert not run.epochs["complete"].any()
    assert "under spawn" not in only(run)["notes"]


def test_several_ranks_split_a_plain_sampler_and_batch_size_can_be_swept():
    loader = DataLoader(TensorDataset(torch.arange(40)), 10, shuffle=True)
    run = labkit.run(loader, ranks=2, launcher="warm", batch_size=5)
    only(run)
    assert list(run.epochs["batches"]) == [4, 4]
    assert sorted(run.samples["sample_id"]) == list(range(40))


class Holder(list):
    pass


@pytest.mark.quick
@pytest.mark.parametrize(
    "make", [threading.Lock, lambda: sqlite3.connect(":memory:"), Path(__file__).open]
)
def test_what_cannot_be_sent_is_named(make):
    data = Holder([1, 2])
    data.parts = {"store": (held := make())}
    with pytest.raises(labkit.LabkitError, match=r"^dataset\.parts\['store'\] \(.*first use"):
        labkit.run(DataLoader(data))
    getattr(held, "close", int)()


@pytest.mark.quick
@pytest.mark.parametrize(
    ("options", "changes", "message"),
    [
        ({}, {"samples": 5}, "samples belongs to the built-in"),
        ({"batch_sampler": [[0]]}, {"batch_size": 5}, "no batch_size to change"),
        ({}, {"ranks": 2, "launcher": "python"}, "runs one rank"),
    ],
)
def test_a_setting_that_cannot_apply_is_refused(options, changes, message):
    with pytest.raises(ValueError, match=message):
        labkit.run(DataLoader([1], **options), **changes)


@pytest.mark.quick
def test_views_share_their_storage_and_a_mapped_file_is_mapped_again(monkeypatch):
    table = torch.arange(2**18).view(64, -1)
    np.save("rows.npy", np.arange(2**18).reshape(64, -1))
    data = [list(table), np.load("rows.npy", mmap_mode="r+")[3:, ::2]]
    experiment = packing.pack(DataLoader(data), Path.cwd())
    assert Path(experiment.dataset, "loader").stat().st_size < 1.1 * table.nbytes
    monkeypatch.setenv(packed.VARIABLE, "")
    rows, mapped = packed.load(experiment, 0)[0].dataset
    assert torch.equal(torch.stack(rows), table)
    assert np.array_equal(mapped, data[1])
    mapped[:] = 0
    assert np.load("rows.npy")[3, 0] == 3 * 4096
