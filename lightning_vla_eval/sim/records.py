"""``episodes.jsonl``: one self-contained line for each episode. docs/records.md gives the format."""

import json
import os
import uuid
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field, fields
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

from lightning_vla_eval.sim.episode import Episode
from lightning_vla_eval.sim.files import is_torn, replacing

FORMAT_VERSION = 1
FILE_NAME = "episodes.jsonl"

_EPISODE_FIELDS = tuple(entry.name for entry in fields(Episode))
_Key = tuple[str, str | None, int]


def new_run_id() -> str:
    return uuid.uuid4().hex[:12]


@cache
def library_versions() -> dict[str, str]:
    """The installed versions of the libraries that can change a result."""
    names = ("lightning-vla-eval", "lightning", "torch", "mujoco", "numpy")
    return {name: found.version for name in names for found in metadata.distributions(name=name)}


@dataclass(frozen=True)
class Evaluation:
    """All the episodes that one set of weights played under one protocol.

    Attributes:
        run: tells apart runs that share a folder; a resumed run keeps it.
        name: the callback's name.
        step: the optimizer steps behind the weights, as in a checkpoint's ``global_step``.
    """

    run: str
    name: str | None
    step: int
    training_seed: int | None
    protocol: dict[str, Any]
    episodes: list[Episode]
    versions: dict[str, str] = field(default_factory=library_versions)

    @property
    def key(self) -> _Key:
        return self.run, self.name, self.step


_SHARED_FIELDS = tuple(entry.name for entry in fields(Evaluation) if entry.name != "episodes")


def _key(record: dict[str, Any]) -> _Key:
    return record["run"], record["name"], record["step"]


def _lines(evaluation: Evaluation) -> bytes:
    shared = {name: getattr(evaluation, name) for name in _SHARED_FIELDS} | {"total": len(evaluation.episodes)}
    records = ({"format_version": FORMAT_VERSION, **vars(episode), **shared} for episode in evaluation.episodes)
    return "".join(json.dumps(record) + "\n" for record in records).encode()


def _scan(path: Path) -> Iterator[dict[str, Any]]:
    """Each whole record."""
    with path.open("rb") as file:
        for number, line in enumerate(file, start=1):
            if not line.strip():
                continue
            try:
                record = json.loads(line)
            except ValueError as error:
                if not line.endswith(b"\n"):
                    return  # its writer was killed, or is still at work
                raise ValueError(f"{path}, line {number}, is not JSON: {error}") from None
            version = record.get("format_version") if isinstance(record, dict) else None
            if version != FORMAT_VERSION:
                raise ValueError(
                    f"{path}, line {number}: expected an episode record of format version {FORMAT_VERSION}, got "
                    f"version {version!r}. A later format needs a later lightning-vla-eval."
                )
            if missing := [name for name in (*_EPISODE_FIELDS, *_SHARED_FIELDS, "total") if name not in record]:
                raise ValueError(f"{path}, line {number}, lacks {', '.join(missing)}.")
            yield record


def _keyed_lines(path: Path) -> Iterator[tuple[bytes, _Key | None]]:
    """Each line but a torn last one, with its key. A line that cannot be read must not stop a writer, nor be lost."""
    with path.open("rb") as file:
        for line in file:
            try:
                yield line, _key(json.loads(line))
            except (ValueError, KeyError, TypeError):
                if line.endswith(b"\n"):
                    yield line, None


def read_records(path: str | os.PathLike[str]) -> list[Evaluation]:
    """Read ``episodes.jsonl``, or the one in a run's folder.

    An evaluation that lacks episodes is left out, with a warning: a rate from part of it would mislead.
    """
    file = Path(path) / FILE_NAME if Path(path).is_dir() else Path(path)
    found: dict[_Key, tuple[Evaluation, int]] = {}
    for record in _scan(file):
        key = _key(record)
        if key not in found:
            found[key] = Evaluation(**{name: record[name] for name in _SHARED_FIELDS}, episodes=[]), record["total"]
        found[key][0].episodes.append(Episode(*(record[name] for name in _EPISODE_FIELDS)))
    whole = []
    for evaluation, total in found.values():
        if len(evaluation.episodes) == total:
            whole.append(evaluation)
        else:
            warnings.warn(
                f"{file} holds {len(evaluation.episodes)} records of the {total} episodes at step {evaluation.step}, "
                "so that evaluation is left out.",
                stacklevel=2,
            )
    return whole


class RecordFile:
    """Adds evaluations to a folder's ``episodes.jsonl``. One that is made again, after a resume, replaces the old."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.path = Path(folder) / FILE_NAME
        self._stored: set[_Key] | None = None

    def add(self, evaluation: Evaluation) -> None:
        """Store an evaluation. After an ``OSError`` the earlier records are intact, and the call may be repeated."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self.path.touch()
        stored, self._stored = self._stored, None  # unknown until the write has gone through
        if stored is None:
            stored = {key for _, key in _keyed_lines(self.path) if key}
        if evaluation.key in stored or is_torn(self.path):
            self._rewrite_with(evaluation)
        else:
            with self.path.open("ab") as file:
                file.write(_lines(evaluation))
        stored.add(evaluation.key)
        self._stored = stored

    def _rewrite_with(self, evaluation: Evaluation) -> None:
        with replacing(self.path) as file:
            kept = (line for line, key in _keyed_lines(self.path) if key != evaluation.key)
            file.writelines(line.rstrip() + b"\n" for line in kept)
            file.write(_lines(evaluation))
