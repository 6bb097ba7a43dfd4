"""Writing a file so that nothing is lost."""

import os
import secrets
from pathlib import Path

StrPath = str | os.PathLike[str]


def write_text(file: Path, text: str) -> None:
    """Replace a file in one step, so that a kill or a full disk leaves the old one whole."""
    partial = file.with_name(f".{file.name}.{secrets.token_hex(4)}")
    try:
        partial.write_text(text, encoding="utf-8", newline="")
        partial.replace(file)
    finally:
        partial.unlink(missing_ok=True)
