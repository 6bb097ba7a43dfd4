"""A prediction made before an experiment, and then set beside the measurement."""

from typing import Any

from labkit.course import buttons
from labkit.course.room.notes import Notebook
from labkit.views import html
from labkit.views.labels import number
from labkit.views.notebook import show


class Prediction:
    def __init__(self, question: str, answers: dict[str, float], notebook: Notebook) -> None:
        self.question = question
        self.answers = answers
        self.choice: str | None = None
        self._notebook = notebook
        self._is_answered = False

    def _choose(self, choice: str) -> str:
        self.choice = choice
        if not self._is_answered:
            self._notebook.note("prediction", self.question, choice)
        return ""

    def compare(self, measured: float, unit: str) -> None:
        self._is_answered = True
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
        whole = html.render("prediction", question=self.question, answers=self.answers)
        choices = buttons.Choices(self.question, list(self.answers), self.choice, self._choose)
        return {"text/html": whole, **buttons.widget([choices])}
