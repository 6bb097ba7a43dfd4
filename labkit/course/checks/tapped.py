"""Runs a learner's script, and saves every batch that its ranks get: `tapped.py SCRIPT FOLDER EXERCISE`.

A spawned process imports this file in place of the script, so it runs the script as its own text.
"""

import importlib
import json
import os
import pickle
import sys
import threading
import time
import traceback
from pathlib import Path
from typing import Any

from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils.data import dataloader

_loaders: list[Any] = []


def _tap(folder: str) -> None:
    """Append each batch, after the number of its pass, to a file for this process."""
    begin = dataloader.DataLoader.__iter__
    give = dataloader._BaseDataLoaderIter.__next__

    def begin_a_pass(loader: Any) -> Any:
        _loaders.append(loader)
        return begin(loader)

    def give_a_batch(iterator: Any) -> Any:
        batch = give(iterator)
        parts = batch if isinstance(batch, list | tuple) else [batch]
        plain = [part.tolist() if hasattr(part, "tolist") else part for part in parts]
        with Path(folder, f"batches-{os.getpid()}").open("ab") as file:
            pickle.dump((len(_loaders), plain), file)
        return batch

    dataloader.DataLoader.__iter__ = begin_a_pass  # type: ignore[method-assign]
    dataloader._BaseDataLoaderIter.__next__ = give_a_batch  # type: ignore[method-assign, assignment]


def _tap_weights(folder: str) -> None:
    """Save this process's weights before the first step of an optimizer, and after each."""

    def save(optimizer: Any, *_: Any, name: str = "weights") -> None:
        parameters = [one for group in optimizer.param_groups for one in group["params"]]
        weights = [weight for one in parameters for weight in one.flatten().tolist()]
        Path(folder, f"{name}-{os.getpid()}").write_text(json.dumps(weights))

    def save_the_first(optimizer: Any, *_: Any) -> None:
        if not Path(folder, f"first-{os.getpid()}").exists():
            save(optimizer, name="first")

    register_optimizer_step_post_hook(save)
    register_optimizer_step_pre_hook(save_the_first)


def _tap_sleeps(folder: str) -> None:
    """Note each `time.sleep` of the script's: its function, its thread and its seconds."""
    sleep = time.sleep

    def noted(seconds: float) -> None:
        caller = sys._getframe(1).f_code
        if caller.co_filename == os.environ["LABKIT_TAPPED"]:
            is_main = threading.current_thread() is threading.main_thread()
            note = [caller.co_name, "main thread" if is_main else "another thread", seconds]
            with Path(folder, f"sleeps-{os.getpid()}").open("a") as file:
                file.write(json.dumps(note) + "\n")
        sleep(seconds)

    time.sleep = noted  # type: ignore[assignment]


def _fork_while_the_lock_is_held() -> None:
    """Give the script the library as the lesson wrote it, and no luck with the timing of a fork."""
    sys.path.insert(0, str(Path(__file__).with_name("library")))
    catalogue = importlib.import_module("lesson_catalogue")
    lock = catalogue.LOCK

    def wait_for_the_lock() -> None:
        deadline = time.time() + 2
        while not lock.locked() and time.time() < deadline:
            time.sleep(0.001)

    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=wait_for_the_lock)


def _ask_for_other_lengths() -> None:
    """Read three more epochs, since an answer could simply list the script's own lengths."""
    if _loaders:
        for letters in (25, 15, 12):
            _loaders[-1].dataset.set_longest(letters)
            list(_loaders[-1])


_is_first = __name__ == "__main__"  # Not a process that the script has spawned.
if _is_first:
    _, _script, _folder, _exercise = sys.argv
    os.environ["LABKIT_TAPPED"] = os.path.abspath(_script)
    os.environ["LABKIT_TAP"] = _folder
    os.environ["LABKIT_EXERCISE"] = _exercise
    sys.path[0] = os.path.dirname(os.path.abspath(_script))
    sys.argv = [_script]
if __name__ in ("__main__", "__mp_main__"):
    _exercise = os.environ["LABKIT_EXERCISE"]
    _tap(os.environ["LABKIT_TAP"])
    if _exercise in ("two-ranks", "mystery"):
        _tap_weights(os.environ["LABKIT_TAP"])
    if _exercise == "mystery":
        _tap_sleeps(os.environ["LABKIT_TAP"])
    if _is_first and _exercise == "end-the-deadlock":
        _fork_while_the_lock_is_held()
    _script = os.environ["LABKIT_TAPPED"]
    try:
        exec(compile(Path(_script).read_bytes(), _script, "exec", dont_inherit=True))
    except Exception as _error:  # A watched run keeps only an error's type and place.
        _words = "".join(traceback.format_exception_only(_error))
        Path(os.environ["LABKIT_TAP"], f"error-{os.getpid()}").write_text(_words, "utf-8")
        raise
    if _is_first and _exercise == "fresh-workers":
        _ask_for_other_lengths()
    if _is_first and _exercise == "two-ranks":
        time.sleep(0.5)  # A thread of gloo's that is still tidying up could abort Python's exit.
