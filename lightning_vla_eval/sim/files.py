"""Writes files so that a kill at any byte loses nothing that was there before."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO


def append_line(path: Path, record: dict[str, Any]) -> None:
    """Add one record to a file of JSON lines, in place of what a killed writer left."""
    with path.open("ab") as file:
        if is_torn(path):
            file.truncate(path.read_bytes().rfind(b"\n") + 1)
        file.write(json.dumps(record).encode() + b"\n")


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of ``path`` once it is whole."""
    draft = path.with_suffix(".draft")
    try:
        with draft.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def is_torn(path: Path) -> bool:
    """Whether a file ends in mid-line, as a killed writer leaves it."""
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - 1))
        return file.read() not in (b"", b"\n")
