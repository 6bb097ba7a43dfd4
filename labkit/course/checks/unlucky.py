"""Runs an answer to lesson 10's first exercise, so that every fork comes while the lock is held."""

import importlib
import os
import runpy
import sys
import time


def wait_for_the_lock() -> None:
    catalogue, deadline = sys.modules["lesson_catalogue"], time.time() + 0.5
    while not catalogue.LOCK.locked() and time.time() < deadline:
        time.sleep(0.001)


if __name__ == "__main__":
    sys.path[0], sys.argv = os.getcwd(), sys.argv[1:]
    importlib.import_module("lesson_catalogue")
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=wait_for_the_lock)
    runpy.run_path(sys.argv[0], run_name="__main__")
