"""Works out the lessons' minutes, and writes them into the lessons and docs/teaching.md.

docs/teaching.md gives the method. Afterwards, run `build_course.py --text`.
"""

import difflib
import re
from typing import NamedTuple

import nbformat
from lesson_source import NOTEBOOKS, STEMS, make

from labkit.course.names import PARTS

GUIDE = NOTEBOOKS.parent / "docs" / "teaching.md"
WORDS_A_MINUTE = 150
CODE_LINES_A_MINUTE = 20
TYPED_A_MINUTE = 100
PICTURE_MINUTES = 0.5
QUESTION_MINUTES = 1
EXPLORER_MINUTES = 3
THINKING_MINUTES = {"warm-up": 1, "easy": 2, "medium": 4, "harder": 6, "capstone": 15}
# For each stop of a shorter session: the lesson, the heading before which it ends, and its exercises.
SESSIONS = {
    "90 minutes": [
        (0, "Exercise 2", [1]),
        (2, "Let labkit", [1]),
        (4, "Trap 2", []),
        (5, "Exercise 2", [1]),
        (6, "Exercise 1", []),
    ],
    "Half a day": [
        (0, "Without labkit", [1, 2]),
        (2, "Let labkit", [1]),
        (3, "Exercise 2", [1]),
        (4, "Exercise 1", []),
        None,
        (5, "Exercise 2", [1]),
        (6, "Exercise 1", []),
        (7, "Exercise 1", []),
        (9, "Exercise 1", []),
        (13, "Let labkit", [1, 2]),
    ],
}
BREAK_MINUTES = 15


class Minutes(NamedTuple):
    reading: float = 0
    exercises: float = 0
    waiting: float = 0


def solved(number: int) -> nbformat.NotebookNode:
    return nbformat.read(NOTEBOOKS / "solutions" / f"{STEMS[number]}.ipynb", 4)


def typed(start: str, solution: str) -> int:
    """The characters in the lines that a solution adds or changes."""
    lines = difflib.ndiff(start.splitlines(), solution.splitlines())
    return sum(len(line[2:].strip()) for line in lines if line.startswith("+ "))


def minutes(
    number: int, until: str = "Further reading", exercises: list[int] | None = None
) -> Minutes:
    """A lesson's minutes up to a heading, with all its exercises or only some."""
    learners = make(STEMS[number], "learner").cells
    starts = (cell.source for cell in learners if "exercise" in cell.metadata.get("tags", ()))
    reading = doing = waiting = 0.0
    is_skipped = False
    for cell in solved(number).cells[1:]:
        tags = cell.metadata.get("tags", ())
        start = next(starts) if "solution" in tags else ""
        text, *after = re.split(rf"^## {until}", cell.source, flags=re.MULTILINE)
        if cell.cell_type == "markdown" and "## " in text:
            exercise = re.search(r"^## Exercise (\d) \(([\w-]+)\)", text, re.MULTILINE)
            is_skipped = bool(
                exercise and exercises is not None and int(exercise[1]) not in exercises
            )
            doing += THINKING_MINUTES[exercise[2]] if exercise and not is_skipped else 0
        if not is_skipped:
            reading += to_read(cell.cell_type, start or text, cell.get("outputs", ()))
            doing += typed(start, text) / TYPED_A_MINUTE if start else 0
            doing += QUESTION_MINUTES * (
                3 * text.count("lab.questions(") + text.count("lab.predict(")
            )
            doing += EXPLORER_MINUTES * ("explorer" in tags)
            tries = 2 if "check-solution" in tags else 1
            waiting += tries * cell.metadata.get("seconds", 0) / 60
        if after:
            return Minutes(reading, doing, waiting)
    raise LookupError(f"Lesson {number} has no heading {until!r}.")


def to_read(kind: str, text: str, outputs: list) -> float:
    if kind == "code":
        pictures = sum("image/png" in output.get("data", {}) for output in outputs)
        return len(text.splitlines()) / CODE_LINES_A_MINUTE + PICTURE_MINUTES * pictures
    shown = re.sub(r"<details>.*?</details>|!\[.*?\]\(.*?\)", "", text, flags=re.DOTALL)
    return len(shown.split()) / WORDS_A_MINUTE + PICTURE_MINUTES * text.count("![")


def in_fives(number: int) -> int:
    return 5 * round(sum(minutes(number)) / 5)


def clock(total: float) -> str:
    return "{}:{:02}".format(*divmod(round(total), 60))


def session(stops: list) -> str:
    rows = ["| Start | Lesson | Stop before | Exercises |", "| --- | --- | --- | --- |"]
    total = 0.0
    for stop in stops:
        if stop is None:
            rows.append(f"| {clock(total)} | A break | | |")
            total += BREAK_MINUTES
            continue
        number, until, exercises = stop
        chosen = ", ".join(map(str, exercises)) or "None"
        rows.append(f"| {clock(total)} | {number} | {until} | {chosen} |")
        total += sum(minutes(*stop))
    return "\n".join([*rows, f"| {clock(total)} | The summary page, and questions | | |"])


def whole_course() -> str:
    rows = [
        "| Lesson | Reading | Exercises and questions | Waiting | In all | Longest cell (s) | Peak (GiB) |"
    ]
    rows.append("| --- " * 7 + "|")
    for part, numbers in PARTS.items():
        for number in numbers:
            found = minutes(number)
            notebook = solved(number)
            longest_s = max(cell.metadata.get("seconds", 0) for cell in notebook.cells)
            cells = [
                *(f"{value:.0f}" for value in (*found, sum(found), longest_s)),
                notebook.metadata["peak_gib"],
            ]
            rows.append(f"| {STEMS[number]} | {' | '.join(map(str, cells))} |")
        rows.append(
            f"| **{part}** | | | | **{clock(sum(sum(minutes(n)) for n in numbers))}** | | |"
        )
    return "\n".join(rows)


def guide() -> str:
    """The guide's text, with the first table under each schedule's heading made anew."""
    text = GUIDE.read_text("utf-8")
    tables = {title: session(stops) for title, stops in SESSIONS.items()}
    for title, table in {**tables, "All three parts": whole_course()}.items():
        before, heading, after = text.partition(f"### {title}\n")
        text = (
            before
            + heading
            + re.sub(r"(^\|.*\n)+", f"{table}\n", after, count=1, flags=re.MULTILINE)
        )
    return text


if __name__ == "__main__":
    GUIDE.write_text(guide(), encoding="utf-8")
    for number, stem in enumerate(STEMS):
        source = NOTEBOOKS / "source" / f"{stem}.py"
        text = re.sub(r"(?<=It takes about )\d+", str(in_fives(number)), source.read_text("utf-8"))
        source.write_text(text, encoding="utf-8")
