"""Files of JSON lines, and whole files, written so that a kill at any byte loses nothing that was there before."""

import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any, BinaryIO

from lightning_vla_eval._arguments import InputError


def read_lines(path: Path) -> Iterator[tuple[int, Any]]:
    """The number and the value of each line of JSON."""
    for number, _, value in _lines(path):
        if isinstance(value, ValueError):
            raise InputError(f"{path}, line {number}, is not JSON: {value}")
        yield number, value


def append_lines(path: Path, values: Iterable[Any]) -> None:
    """Add lines of JSON to a file, in place of any part of a line that a killed writer left."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a+b") as file:
        file.seek(max(0, (size := file.tell()) - 1))
        if not size or file.read(1) == b"\n":
            file.write(_encoded(values))
            return
    with replacing(path) as mended:
        mended.writelines(line.rstrip() + b"\n" for _, line, _ in _lines(path))
        mended.write(_encoded(values))


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Open a file that takes the place of ``path`` once it is whole. After an exception, ``path`` is as it was."""
    draft = path.with_name(f".{path.name}.{os.getpid()}.draft")
    try:
        with draft.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def set_aside(path: Path) -> Path:
    """Rename a file to the first free one of ``name.1.suffix``, ``name.2.suffix`` and so on."""
    names = (path.with_name(f"{path.stem}.{number}{path.suffix}") for number in count(1))
    return path.rename(next(name for name in names if not name.exists()))


def write_keeping(path: Path, content: bytes) -> Path | None:
    """Write a file. One with other content that was there is set aside, and its new path is returned."""
    path.parent.mkdir(parents=True, exist_ok=True)
    earlier = set_aside(path) if path.is_file() and path.read_bytes() != content else None
    with replacing(path) as file:
        file.write(content)
    return earlier


def _encoded(values: Iterable[Any]) -> bytes:
    return "".join(json.dumps(value) + "\n" for value in values).encode()


def _lines(path: Path) -> Iterator[tuple[int, bytes, Any]]:
    """Each line's number, bytes, and value or parsing error. An unfinished last line is left out."""
    with path.open("rb") as file:
        for number, line in enumerate(file, start=1):
            try:
                yield number, line, json.loads(line)
            except ValueError as error:
                if line.strip() and line.endswith(b"\n"):
                    yield number, line, error
