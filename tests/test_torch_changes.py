"""torch renames its private names. A copy of its loader's source, so changed, takes its place."""

import sys

import pytest
from helpers import full, write

import labkit

SCRIPT = """
    import importlib.machinery, re, sys

    class Renaming(importlib.machinery.SourceFileLoader):
        def get_code(self, name):
            source = re.sub(rf"\\b{sys.argv[1]}\\b", "_renamed", self.get_source(name))
            return compile(source, self.path, "exec")

    class Finder:
        def find_spec(name, path, target=None):
            if name == "torch.utils.data.dataloader":
                spec = importlib.machinery.PathFinder.find_spec(name, path)
                spec.loader = Renaming(name, spec.origin)
                return spec

    sys.meta_path.insert(1, Finder)
    from torch.utils.data import DataLoader, IterableDataset

    class Stream(IterableDataset):
        def __iter__(self):
            return iter(range(20))

    assert len(list(DataLoader(Stream(), 5, num_workers=2, multiprocessing_context="fork"))) == 8
    """


@pytest.mark.parametrize("name", ["_shutdown", pytest.param("_next_data", marks=full)])
def test_a_name_that_the_probe_does_not_need_may_change(name):
    results = labkit.watch([sys.executable, write("script.py", SCRIPT), name])
    assert results.summary[["status", "notes"]].values.tolist() in (
        [["ok", ""]],
        [["ok", "The machine was busy with other work, so times are too long."]],
    )
    assert list(results.epochs["complete"]) == [True]
    assert list(results.processes.query("role == 'worker'")["in_total"]) == [True, True]


@pytest.mark.parametrize(
    "name",
    ["_workers"]
    + [
        pytest.param(name, marks=full)
        for name in ("_reset", "_index_sampler", "_next_index", "_shutdown_workers")
    ],
)
def test_a_name_that_it_needs_is_reported_and_the_script_runs_on(name):
    results = labkit.watch([sys.executable, write("script.py", SCRIPT), name])
    assert results.summary["status"][0] == "ok"
    assert f".{name}); some checks did not run" in results.summary["notes"][0]
