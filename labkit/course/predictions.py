"""A prediction made before an experiment, and then set beside the measurement."""

import importlib.util
from typing import Any

from labkit.views import html
from labkit.views.labels import number
from labkit.views.notebook import show


class Prediction:
    def __init__(self, question: str, answers: dict[str, float]) -> None:
        self.question = question
        self.answers = answers
        self.choice: str | None = None

    def compare(self, measured: float, unit: str) -> None:
        right = next(answer for answer, largest in self.answers.items() if measured <= largest)
        verdict = "You made no prediction."
        if self.choice is not None:
            verdict = (
                "You predicted that." if self.choice == right else f"You predicted “{self.choice}”."
            )
        text = f"Result: {number(float(measured))} {unit}, so the answer is “{right}”. {verdict}"
        show(text, "good" if self.choice == right else "info")

    def __repr__(self) -> str:
        return "\n".join([self.question, *(f"  ( ) {answer}" for answer in self.answers)])

    def _repr_mimebundle_(self, **_: Any) -> dict[str, Any]:
        """Return the widget, with the question as HTML for viewers that cannot show one."""
        question = html.render("prediction", question=self.question, answers=())
        whole = html.render("prediction", question=self.question, answers=self.answers)
        bundle: dict[str, Any] = {"text/html": whole}
        if importlib.util.find_spec("ipywidgets"):
            import ipywidgets as widgets

            from labkit.widgets import keep_in_order

            buttons = widgets.RadioButtons(options=list(self.answers), layout={"width": "auto"})
            buttons.value = self.choice
            buttons.observe(lambda change: setattr(self, "choice", change["new"]), "value")
            view = widgets.VBox([widgets.HTML(question), buttons])
            keep_in_order(view)
            link = {"version_major": 2, "version_minor": 0, "model_id": view.model_id}
            bundle["application/vnd.jupyter.widget-view+json"] = link
        return bundle
