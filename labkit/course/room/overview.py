"""What the notes add up to: who is where, what many are failing, and how the room has answered."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from labkit.course.names import LESSONS
from labkit.course.room.notes import Note, Point

MAX_QUESTIONS = 4


@dataclass
class Learner:
    name: str
    lesson: str = ""
    doing: str = ""
    last_seen: float = 0
    checks: dict[str, Note] = field(default_factory=dict)
    """The latest of each exercise, or the one that passed."""
    tries: Counter[str] = field(default_factory=Counter)
    choices: dict[tuple[str, str], Note] = field(default_factory=dict)
    """The last prediction before its answer was shown, and the first answer to each quick question."""
    points: defaultdict[str, list[Point]] = field(default_factory=lambda: defaultdict(list))

    @property
    def failing(self) -> Note | None:
        """The latest check, if it failed and is in the lesson that the learner is in."""
        latest = max(self.checks.values(), key=lambda note: note.t, default=None)
        return latest if latest and not latest.passed and latest.lesson == self.lesson else None


class Trouble(NamedTuple):
    exercise: str
    failing: int
    passed: int
    messages: list[tuple[str, int]]


class Spread(NamedTuple):
    kind: str
    question: str
    counts: list[tuple[str, int]]


def learners(notes: list[tuple[int, Note]]) -> list[Learner]:
    """Return the learners. Two users who give one name stay two, so neither can speak for the other."""
    found: dict[tuple[int, str], Learner] = {}
    for user, note in notes:
        if note.lesson in LESSONS:
            _add(found.setdefault((user, note.name), Learner(note.name)), note)
    names = Counter(name for _, name in found)
    for (user, name), learner in found.items():
        if names[name] > 1:
            learner.name = f"{name} (user {user})"
    order = list(LESSONS)
    return sorted(
        found.values(), key=lambda one: (not one.failing, order.index(one.lesson), one.name)
    )


def _add(learner: Learner, note: Note) -> None:
    learner.lesson = note.lesson
    learner.last_seen = note.t
    learner.doing = {
        "opened": "opened the lesson",
        "prediction": "made a prediction",
        "answer": "answered a quick question",
        "run": f"ran {note.about}",
        "check": f"{'passed' if note.passed else 'tried'} {note.about}",
    }[note.kind]
    if note.kind == "check":
        learner.tries[note.about] += 1
        earlier = learner.checks.get(note.about)
        if not (earlier and earlier.passed):
            learner.checks[note.about] = note
    elif note.kind == "prediction":
        learner.choices[note.kind, note.about] = note
    elif note.kind == "answer":
        learner.choices.setdefault((note.kind, note.about), note)
    elif note.point:
        learner.points[note.lesson].append(note.point)


def troubles(room: list[Learner]) -> list[Trouble]:
    """Return the exercises that learners are failing now, the most failed first."""
    messages: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for note in filter(None, (learner.failing for learner in room)):
        messages[note.about][note.text] += 1
    passed = Counter(
        name for learner in room for name, note in learner.checks.items() if note.passed
    )
    found = [
        Trouble(name, said.total(), passed[name], said.most_common(3))
        for name, said in messages.items()
    ]
    return sorted(found, key=lambda trouble: -trouble.failing)


def spreads(room: list[Learner]) -> list[Spread]:
    """Return the choices for the questions that were answered most lately. Nothing says which is right."""
    by_question = defaultdict(list)
    for learner in room:
        for key, note in learner.choices.items():
            by_question[key].append(note)
    latest = sorted(by_question, key=lambda key: -max(note.t for note in by_question[key]))
    return [
        Spread(*key, sorted(Counter(note.text for note in by_question[key]).items())[:8])
        for key in latest[:MAX_QUESTIONS]
    ]


def runs(room: list[Learner]) -> tuple[str, list[Point]]:
    """Return a lesson and everyone's runs in it: of those with runs, the one that most learners are in."""
    present = Counter(learner.lesson for learner in room)
    with_runs = [name for name in LESSONS if any(learner.points.get(name) for learner in room)]
    lesson = max(reversed(with_runs), key=lambda name: present[name], default="")
    return lesson, [point for learner in room for point in learner.points.get(lesson, [])[-50:]]
