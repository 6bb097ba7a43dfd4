"""The moments in a loader's life to which a detector can subscribe, and what it is then given."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .log import guard


class Callback:
    """Calls each subscriber in turn. A fault in one is logged, and costs the others nothing."""

    def __init__(self) -> None:
        self.subscribers: list[Callable[..., None]] = []

    def subscribe(self, function: Callable[..., None]) -> None:
        self.subscribers.append(function)

    def __call__(self, *args: Any) -> None:
        for function in self.subscribers:
            try:
                function(*args)
            except Exception:
                guard.caught()


# In a rank.
loader_described = Callback()  # The loader, and its `events.Loader`.
epoch_begins = Callback()  # The iterator, its loader, and its previous epoch if it is reused.
worker_starts = Callback()
every_batch = Callback()  # The epoch and the batch. Subscribe only in a job that needs it.
# These two come for the first batches, and after that for a few batches a second.
batch_asked = Callback()  # The epoch.
batch_given = Callback()  # The epoch and the batch.
batch_failed = Callback()  # The iterator and the error.
epoch_ended = Callback()
memory_is_read = Callback()
worker_exited = Callback()  # Its pid and exit code.

# In a worker.
worker_forked = Callback()  # The loader's parts by name, and a walk over them.
worker_begins = Callback()
next_pass_begins = Callback()  # The dataset, the collate function, and the passes so far.
fetch_begins = Callback()  # torch's fetcher.
fetch_ended = Callback()  # Whether it was the first of its pass.
pass_ended = Callback()
worker_ends = Callback()

# In any process.
error_recorded = Callback()  # The error.
stack_read = Callback()  # The `events.Stack`, and the id of its thread.
