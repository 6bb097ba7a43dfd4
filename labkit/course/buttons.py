"""Questions with radio buttons, as a part of a cell's output."""

import importlib.util
from collections.abc import Callable
from typing import Any, NamedTuple

from labkit.views import html


class Choices(NamedTuple):
    question: str
    answers: list[str]
    chosen: str | None
    on_choice: Callable[[str], str]
    """It returns the HTML to show under the buttons."""
    shown: str = ""


def widget(questions: list[Choices]) -> dict[str, Any]:
    """Return the widget's entry for a cell's output, or nothing where there are no widgets."""
    if not importlib.util.find_spec("ipywidgets"):
        return {}
    import ipywidgets

    from labkit.widgets import keep_in_order

    def one(choices: Choices) -> Any:
        options = [(answer.replace("`", ""), answer) for answer in choices.answers]
        radio = ipywidgets.RadioButtons(options=options, layout={"width": "auto"})
        radio.value = choices.chosen
        below = ipywidgets.HTML(choices.shown)
        radio.observe(
            lambda change: setattr(below, "value", choices.on_choice(change["new"])), "value"
        )
        title = ipywidgets.HTML(html.render("prediction", question=choices.question, answers=()))
        return ipywidgets.VBox([title, radio, below])

    view = ipywidgets.VBox(list(map(one, questions)))
    keep_in_order(view)
    link = {"version_major": 2, "version_minor": 0, "model_id": view.model_id}
    return {"application/vnd.jupyter.widget-view+json": link}
