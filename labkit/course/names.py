"""The lessons' names."""

from labkit.errors import InvalidValue
from labkit.text import nearest

# A lesson's name, and its notebook.
LESSONS = {
    "start-here": "00_start_here",
    "start-methods": "01_start_methods",
    "reading-memory": "02_reading_memory",
    "one-copy": "03_one_copy",
    "splitting-data": "04_splitting_data",
    "workers-on-the-gpu": "05_workers_on_the_gpu",
    "producer-and-throughput": "06_producer_and_throughput",
    "sharing-a-machine": "07_sharing_a_machine",
    "your-own-script": "08_your_own_script",
    "how-many-workers": "09_how_many_workers",
    "when-workers-go-wrong": "10_when_workers_go_wrong",
}


def lesson_name(text: str | int, others: tuple[str, ...] = ()) -> str:
    """Return a lesson's name, from that name, its number or its notebook's name."""
    if (text := str(text).strip()).isdecimal():
        if int(text) >= len(LESSONS):
            raise InvalidValue(
                f"There is no lesson {text}. Use a number from 0 to {len(LESSONS) - 1}."
            )
        return list(LESSONS)[int(text)]
    name = text.lower().lstrip("0123456789_").replace("_", "-")
    if name not in (*LESSONS, *others):
        raise InvalidValue(f"There is no lesson {text!r}. {nearest(name, [*LESSONS, *others])}")
    return name
