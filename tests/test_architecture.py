import ast
import importlib
import os
import re
import sys

import pytest
from helpers import ROOT, call, full, python, write

import labkit

pytestmark = pytest.mark.quick

PACKAGE = ROOT / "labkit"


def imports(statements):
    for node in statements:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_keep_to_the_contracts_in_pyproject():
    pytest.importorskip("importlinter")
    lint = "from importlinter.cli import lint_imports; exit(lint_imports(no_cache=True))"
    done = call([sys.executable, "-c", lint], cwd=ROOT, encoding="utf-8")
    assert done.returncode == 0, done.stdout


def test_few_modules_stand_directly_in_the_package():
    assert len([f for f in PACKAGE.glob("*.py") if len(f.read_text("utf-8").splitlines()) > 5]) <= 7


def test_one_file_of_the_probe_knows_labkits_own_job():
    words = re.compile(r'labkit\.job|"job"|sample_ids"|StandInTensor|unpickle_stand_in')
    knowing = [f.name for f in PACKAGE.glob("probe/**/*.py") if words.search(f.read_text("utf-8"))]
    assert knowing == ["own_job.py"]


def test_editors_and_the_lazy_import_agree_on_each_public_name():
    tree = ast.parse((PACKAGE / "__init__.py").read_text("utf-8"))
    (block,) = (node for node in tree.body if isinstance(node, ast.If))
    typed = {name.rpartition(".")[2]: name.rpartition(".")[0] for name in imports(block.body)}
    assert typed.keys() == set(labkit.__all__)
    for name, home in typed.items():
        assert getattr(labkit, name) is getattr(importlib.import_module(home), name)


def test_editors_and_the_lazy_import_agree_on_each_plot():
    typed = list(imports(ast.parse((PACKAGE / "plot/__init__.pyi").read_text("utf-8")).body))
    plots = [getattr(labkit.plot, name) for name in labkit.plot.__all__]
    assert sorted(typed) == sorted(f"{plot.__module__}.{plot.__name__}" for plot in plots)


def test_the_probe_needs_only_the_standard_library_of_an_older_python():
    for file in (ROOT / "labkit/probe").rglob("*.py"):
        tree = ast.parse(file.read_text("utf-8"), feature_version=(3, 9))
        assert {name.split(".")[0] for name in imports(tree.body)} <= sys.stdlib_module_names


def test_importing_labkit_imports_nothing_heavy():
    loaded = python(
        """
        import sys, labkit
        labkit.Experiment(), labkit.SharedList([1])
        print({"torch", "pandas", "matplotlib", "numpy", "psutil"} & sys.modules.keys())
        """
    )
    assert loaded == "set()"


def test_everything_but_the_widgets_works_without_jupyter_and_without_torch_in_the_caller():
    message = python(
        """
        import sys
        sys.modules.update(ipywidgets=None, IPython=None, torch=None)
        import labkit, labkit.cli
        for name in set(labkit.__all__) - {"explorer"}:
            getattr(labkit, name)
        labkit.report(labkit.recorded("start-here")[0]).save("report.html")
        try:
            labkit.explorer()
        except ImportError as error:
            print(error)
        """
    )
    assert "pip install jupyterlab ipywidgets" in message


def test_the_gpu_tests_and_the_gpu_recorder_need_no_jupyter():
    printed = python(
        """
        import sys
        absent = "IPython ipykernel ipywidgets jupyter_client jupytext nbclient nbformat playwright"
        sys.modules.update(dict.fromkeys(absent.split()))
        import pytest
        assert pytest.main(["-m", "gpu", "--collect-only", "-q", "-p", "no:cacheprovider"]) == 0
        sys.path.insert(0, "tools")
        import record_gpu
        """,
        cwd=ROOT,
    )
    assert "test_the_hooks_on_a_real_gpu" in printed


@full
def test_mypy_knows_the_public_names_and_catches_a_misspelt_field():
    pytest.importorskip("mypy")
    source = """
        import labkit
        from labkit.probe import events
        from labkit.measure.records.run import Run

        events.Stage("model", rss_kb=1, anonymous_kib=None)
        print(events.Shutdown(0, 0, 1.0).secnds)
        def began(run: Run) -> float: return run.meta["begun"]
        labkit.sweep(repeats="two").sumary
        """
    done = call(
        [
            sys.executable,
            "-m",
            "mypy",
            "--config-file",
            ROOT / "pyproject.toml",
            write("use.py", source),
        ],
        env={**os.environ, "MYPYPATH": str(ROOT)},
    )
    for word in ("rss_kb", "secnds", "begun", "repeats", "sumary"):
        assert f'"{word}"' in done.stdout
