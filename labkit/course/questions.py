"""A lesson's quick questions, from `questions.toml`. Every answer has its own explanation."""

import functools
import hashlib
import tomllib
from pathlib import Path
from typing import Any, NamedTuple

from labkit.course import buttons
from labkit.course.room.notes import Notebook
from labkit.views import html


class Answer(NamedTuple):
    text: str
    why: str
    is_right: bool


class Question(NamedTuple):
    text: str
    answers: list[Answer]


def of_lesson(name: str) -> list[Question]:
    """Return a lesson's questions. The answers are in an order that is fixed, and gives nothing away."""
    entries = tomllib.loads(Path(__file__).with_name("questions.toml").read_text("utf-8"))[name]
    found = []
    for entry in entries:
        pairs = [entry["right"], *entry["wrong"]]
        answers = [Answer(text, why, is_right=text == pairs[0][0]) for text, why in pairs]
        answers.sort(
            key=lambda answer: hashlib.sha256((entry["ask"] + answer.text).encode()).digest()
        )
        found.append(Question(entry["ask"], answers))
    return found


class Quiz:
    """In a notebook it has buttons. In the handout, each answer unfolds its explanation."""

    def __init__(self, lesson: str, notebook: Notebook) -> None:
        self.questions = of_lesson(lesson)
        self._notebook = notebook
        self._chosen: dict[str, str] = {}

    def _choose(self, question: Question, choice: str) -> str:
        self._chosen[question.text] = choice
        self._notebook.note("answer", question.text, choice)
        return self._explanation(question)

    def _explanation(self, question: Question) -> str:
        for answer in question.answers:
            if answer.text == self._chosen.get(question.text):
                verdict, tone = ("Right.", "good") if answer.is_right else ("Not quite.", "note")
                return html.part("notice", f"{verdict} {answer.why}", tone)
        return ""

    def __repr__(self) -> str:
        lines = []
        for question in self.questions:
            lines += [question.text, *(f"  ( ) {answer.text}" for answer in question.answers)]
        return "\n".join(lines)

    def _repr_mimebundle_(self, **_: Any) -> dict[str, Any]:
        choices = [
            buttons.Choices(
                question.text,
                [answer.text for answer in question.answers],
                self._chosen.get(question.text),
                functools.partial(self._choose, question),
                self._explanation(question),
            )
            for question in self.questions
        ]
        return {
            "text/html": html.render("quiz", questions=self.questions),
            **buttons.widget(choices),
        }
