"""Programs that try a learner's module in another process. Each has a `main`, which `start.py` calls."""
