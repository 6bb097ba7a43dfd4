import ast
import sys

import pytest
from helpers import ROOT, python

pytestmark = pytest.mark.quick

# Each part may import the parts on earlier lines, and itself.
LAYERS = [
    "words",
    "experiment machine store shared_list probe",
    "job monitor tables diagnose",
    "launch summary_csv",
    "results",
    "runner watcher display",
    "forecasting plot checkup magic",
    "reporting widgets",
    "course",
    "cli",
    "__main__",
]
LEVELS = {part: level for level, parts in enumerate(LAYERS) for part in parts.split()}


def imports(statements):
    for node in statements:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_point_one_way():
    for file in (ROOT / "labkit").rglob("*.py"):
        part = file.relative_to(ROOT / "labkit").parts[0].removesuffix(".py")
        for name in imports(ast.parse(file.read_text()).body):
            if name.startswith("labkit.") and (other := name.split(".")[1]) != part:
                assert LEVELS[other] < LEVELS[part], f"{file} imports {name}"


def test_the_probe_needs_only_the_standard_library_of_an_older_python():
    for file in (ROOT / "labkit/probe").rglob("*.py"):
        tree = ast.parse(file.read_text(), feature_version=(3, 9))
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
