"""The notebook widgets. Nothing else in labkit needs Jupyter."""

from labkit.errors import MissingPackage

try:
    import ipywidgets
except ImportError as error:
    raise MissingPackage(
        "Widgets need Jupyter. Run `pip install jupyterlab ipywidgets`."
    ) from error


def keep_in_order(widget: ipywidgets.Widget) -> None:
    """Have all of a widget's controls answer on the thread that the browser asks for.

    ipykernel 7.4 picks the thread that last wrote to each control instead. While a cell runs, a
    click on Run would then overtake a changed setting that waits behind the cell.
    """
    if hasattr(widget.comm, "_reply_subshell_for"):
        widget.comm._reply_subshell_for = lambda _, asked: asked
    for child in getattr(widget, "children", ()):
        keep_in_order(child)
