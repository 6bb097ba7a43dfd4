"""While a lesson's cell waits for a run: what is happening, the time so far, and the processes."""

import contextlib
import threading
import time
from collections.abc import Iterator

from labkit.lab import overview
from labkit.measure.launch.supervise import follower
from labkit.measure.records.run import Run
from labkit.views import html, notebook


@contextlib.contextmanager
def shown(doing: str) -> Iterator[None]:
    """In a notebook, show the progress of this block once a second, and remove it at the end."""
    if not notebook.in_kernel():
        yield
        return
    from IPython.display import display

    began = time.time()
    done = threading.Event()
    latest: list[Run] = []

    def view() -> dict[str, str]:
        text = f"{doing}: {time.time() - began:.0f} s so far."
        running = [run for run in latest[-1:] if run.meta["status"] == "running"]
        tree = "".join(map(overview.live_tree, running))
        return {"text/plain": text, "text/html": html.render("progress", text=text, tree=tree)}

    def draw() -> None:
        while not done.wait(1):
            handle.update(view(), raw=True)

    handle = display(view(), raw=True, display_id=True)
    drawing = threading.Thread(target=draw, daemon=True)
    drawing.start()
    token = follower.set(latest.append)
    try:
        yield
    finally:
        follower.reset(token)
        done.set()
        drawing.join()
        handle.update({"text/plain": "", "text/html": "<span></span>"}, raw=True)
