"""The lessons' names."""

from labkit.errors import InvalidValue
from labkit.text import nearest

# A lesson's name, and its notebook.
LESSONS = {
    "start-here": "00_start_here",
    "inside-a-dataloader": "01_inside_a_dataloader",
    "how-many-workers": "02_how_many_workers",
    "first-ddp-script": "03_first_ddp_script",
    "splitting-data": "04_splitting_data",
    "start-methods": "05_start_methods",
    "reading-memory": "06_reading_memory",
    "one-copy": "07_one_copy",
    "workers-on-the-gpu": "08_workers_on_the_gpu",
    "producer-and-throughput": "09_producer_and_throughput",
    "sharing-a-machine": "10_sharing_a_machine",
    "streams-and-threads": "11_streams_and_threads",
    "when-workers-go-wrong": "12_when_workers_go_wrong",
    "your-own-script": "13_your_own_script",
}
# Each part's title, and the numbers of its lessons.
PARTS = {"How it works": range(5), "What workers cost": range(5, 9), "At scale": range(9, 14)}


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
