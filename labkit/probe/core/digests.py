"""Digests that say whether two processes of one job hold the same value, and nothing else.

A short value could be found from its plain digest by trying candidates. So each job has a salt of
its own, which lies in the scratch folder while it runs and is never saved.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import sys
from typing import Any

from .. import channels
from .log import SCRATCH, scratch_file

_salt: bytes | None = None


def digest(value: Any, salt: bytes | None = None) -> str:
    """Return a digest of a value's repr, under the job's salt unless another is given."""
    text = repr(value).encode(errors="replace")
    return hashlib.blake2b(
        text, digest_size=6, key=job_salt() if salt is None else salt
    ).hexdigest()


def job_salt() -> bytes:
    global _salt
    if _salt is None and SCRATCH:
        path = scratch_file(channels.SALT)
        with contextlib.suppress(FileNotFoundError), open(path, "rb") as file:
            _salt = file.read()
    return _salt or b""


def agree_on_a_salt() -> None:
    """Take the salt of the rank that offers one first, since each node's labkit has made its own."""
    global _salt
    c10d = sys.modules["torch.distributed.distributed_c10d"]
    path = scratch_file(channels.SALT)
    # MPI has no store. The ranks then report different salts, and their samples are not compared.
    with contextlib.suppress(AttributeError, RuntimeError, OSError):
        agreed = c10d._get_default_store().compare_set("labkit_salt", "", job_salt().decode())
        if agreed and agreed != job_salt():
            with open(f"{path}-{os.getpid()}", "wb") as file:
                file.write(agreed)
            os.replace(file.name, path)  # For workers that are not forked.
            _salt = agreed
