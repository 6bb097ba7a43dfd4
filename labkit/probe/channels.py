"""Every channel between labkit's processes: its name, who writes to it and who reads it.

The caller is the process that called labkit. The keeper is its child, and the parent of the job.
Three channels have no name. The keeper gets its request as JSON on its command line, and the warm
server gets the same request on its standard input. Under `tune`, the kernel tells the keeper which
file the job is about to change.
"""

from __future__ import annotations

import struct
from array import array

from .events import Batch

# Environment variables, from the caller to every process of the job.
RUN_FOLDER = "LABKIT_RUN"
SCRATCH_FOLDER = "LABKIT_SCRATCH"
MODE = "LABKIT_MODE"  # "watch" or "experiment".
CLOCK_ZERO = "LABKIT_CLOCK"
REPORTS_OWN_MEMORY = "LABKIT_SELF_REPORT"  # Set on macOS, which hides a process's USS from others.
COPIES_FOLDER = "LABKIT_TUNE"  # Set by `tune`, which keeps copies of the user's files there.
LOADER_TO_TUNE = "LABKIT_TUNE_LOADER"

# The event log is in the run's folder. The job appends to it, and the caller follows it.
EVENT_LOG = "events"
LOG_FULL_BYTES = 16 * 2**20  # Past this size, only failures are written.
LOG_LIMIT_BYTES = 17 * 2**20

# All the files below are in the scratch folder.

# The caller and the keeper exchange orders and news here. The job sets its first byte to LOST when
# it cannot write to the event log.
MAILBOX = "mailbox"
LOST = b"!"
SALT = "salt"  # From the caller: the salt of the job's digests.
HOLD = "hold-{pid}"  # A rank makes this folder, and waits until the caller has removed it.
BELL = "bell"  # A named pipe. The rank then writes a byte to it, which wakes the caller.
LATEST_HOLD = "latest-hold"  # A folder whose two timestamps say when that wait began and ended.
# The caller asks every process about a topic by making the request a byte longer. Each process
# replies with JSON: the request's length, and its answer.
REQUEST = "request-{topic}"
REPLY = "reply-{topic}-{pid}"
STACK = "stack"
MEMORY = "memory"
CRASH_DUMP = "dump-{pid}"  # Every rank and worker has one. A rank reads that of a dead worker.
CHANGED = "changed-{pid}"  # From a rank to a persistent worker: what has changed in the dataset.
TRIAL_ORDERS = "orders"  # From `tune` to the ranks.
PROPOSAL = "loader-to-tune"  # From the first rank that has timed its steps, to the other ranks.

# Each rank has a table in shared memory, which can be read after a hang or a kill. It begins with a
# row for each loader, and goes on with a slot for each worker.
PROGRESS = "progress-{pid}"
LOADER_ROW = struct.Struct("<qqqqdd")  # Loader, epoch, batches, samples, seconds waited, time.
LOADER_ROWS = 64
ROWS_BYTES = LOADER_ROWS * LOADER_ROW.size
# A slot has 64-bit numbers: the worker's state, its pid, the size of its batch, and the indices.
WAITING, READING, FINISHED = range(3)
WORKER_SLOTS = 509
SLOT_BYTES = 2048
MAX_INDICES = 253
PROGRESS_BYTES = ROWS_BYTES + WORKER_SLOTS * SLOT_BYTES


def slot_of(worker_pid: int) -> slice:
    """Return where a worker's slot is in its rank's table."""
    start = ROWS_BYTES + worker_pid % WORKER_SLOTS * SLOT_BYTES
    return slice(start, start + SLOT_BYTES)


def batch_in(slot: bytes | bytearray, worker_pid: int) -> Batch | None:
    """Return the last batch that a worker began, unless another worker has taken its slot."""
    state, pid, size, *samples = array("q", slot)
    if pid != worker_pid:
        return None
    return Batch(reading=state == READING, size=size, samples=samples[:size])
