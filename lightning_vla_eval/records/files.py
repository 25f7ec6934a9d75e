"""Reads and writes records as JSON lines. A kill at any byte of a write loses nothing that was there before."""

import json
import math
import os
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import fields
from operator import attrgetter
from pathlib import Path
from typing import Any, BinaryIO, get_args

from lightning_vla_eval._arguments import InputError
from lightning_vla_eval.records.types import Episode, Evaluation, HeldOutScores, Outcome

FORMAT_VERSION = 1
EPISODES_FILE, SCORES_FILE, WATCH_FILE = "episodes.jsonl", "held_out.jsonl", "watch.json"

_EPISODE_FIELDS = tuple(entry.name for entry in fields(Episode))
_SHARED_FIELDS = tuple(entry.name for entry in fields(Evaluation) if entry.name != "episodes")
_SHARED_TYPES = {"run": str, "name": str | None, "step": int, "training_seed": int | None, "protocol": dict}
_EPISODE_TYPES = dict.fromkeys(("suite", "condition", "axis", "task", "instruction", "outcome"), str) | {"episode": int}


def read_records(path: str | os.PathLike[str], warn: Callable[[str], object] = warnings.warn) -> list[Evaluation]:
    """Read the episodes that a run or a command stored.

    Args:
        path: an ``episodes.jsonl``, or the folder that holds one.
        warn: is told of each evaluation that lacks episodes. It is left out, as a rate from a part would mislead.

    Returns:
        One :class:`Evaluation` for each run, name and step, in the order of the file.

    Example:
        >>> for evaluation in read_records("lightning_logs/version_0"):  # doctest: +SKIP
        ...     print(evaluation.step, len(evaluation.episodes))
        500 330
    """
    file = Path(path) / EPISODES_FILE if Path(path).is_dir() else Path(path)
    found: dict[object, tuple[Evaluation, int]] = {}
    for record in _read_checked(file, "an episode record", (*_EPISODE_FIELDS, *_SHARED_FIELDS, "total")):
        try:
            known = found.get(key := _key(record))
        except TypeError as error:
            raise InputError(f"{file} holds a record with a value of the wrong type: {error}.") from None
        if known is None:
            shared = {name: record[name] for name in _SHARED_FIELDS}
            known = found[key] = Evaluation(**shared, episodes=[]), record["total"]
        known[0].episodes.append(Episode(*(record[name] for name in _EPISODE_FIELDS)))
    for evaluation, total in found.values():
        _check_values(evaluation, file)
        if len(evaluation.episodes) != total:
            warn(
                f"{file} holds {len(evaluation.episodes)} records of the {total} episodes at step {evaluation.step}, "
                "so that evaluation is left out."
            )
    return [evaluation for evaluation, total in found.values() if len(evaluation.episodes) == total]


def read_scores(path: str | os.PathLike[str]) -> list[HeldOutScores]:
    """Read the held-out scores that a run or a command stored.

    Args:
        path: a ``held_out.jsonl``, or the folder that holds one.

    Returns:
        The latest :class:`HeldOutScores` for each run, name and step, in the order of the steps.

    Example:
        >>> read_scores("lightning_logs/version_0")[-1].scores["val/energy_score"]  # doctest: +SKIP
        0.113
    """
    file, found = Path(path) / SCORES_FILE if Path(path).is_dir() else Path(path), {}
    for record in _read_checked(file, "a record of held-out scores", [entry.name for entry in fields(HeldOutScores)]):
        try:
            scores = {key: math.nan if score is None else float(score) for key, score in record["scores"].items()}
            parsed = HeldOutScores(record["run"], record["name"], int(record["step"]), record["training_seed"], scores)
            found[parsed.key] = parsed
        except (ValueError, TypeError, AttributeError) as error:
            raise InputError(f"{file} holds a line that is not a record of held-out scores: {error!r}") from None
    return sorted(found.values(), key=attrgetter("step"))


class RecordWriter:
    """Adds records to the files in ``folder``. One that is made again, as after a resume, replaces the old.

    Example:
        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     RecordWriter(folder).add(HeldOutScores("a1b2", None, 500, 0, {"val/energy_score": 0.1}))
        ...     read_scores(folder)[0].scores
        {'val/energy_score': 0.1}
    """

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(folder)
        self._stored: set[object] | None = None

    def add(self, record: Evaluation | HeldOutScores) -> None:
        """Store a record. After an ``OSError`` the earlier records are intact, and the call may be repeated."""
        if isinstance(record, HeldOutScores):
            # JSON has no NaN.
            scores = {key: float(score) if math.isfinite(score) else None for key, score in record.scores.items()}
            line = {"format_version": FORMAT_VERSION, **vars(record), "scores": scores}
            append_lines(self.folder / SCORES_FILE, [line])
            return
        path = self.folder / EPISODES_FILE
        shared = {name: getattr(record, name) for name in _SHARED_FIELDS} | {"total": len(record.episodes)}
        lines = [{"format_version": FORMAT_VERSION, **vars(episode), **shared} for episode in record.episodes]
        stored, self._stored = self._stored, None  # unknown until the write has gone through
        if stored is None:
            stored = {key for _, key in _keyed_lines(path)} if path.exists() else set()
        if record.key in stored:
            with replacing(path) as file:
                file.writelines(line.rstrip() + b"\n" for line, key in _keyed_lines(path) if key != record.key)
                file.write(_encoded(lines))
        else:
            append_lines(path, lines)
        stored.add(record.key)
        self._stored = stored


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
    draft = path.with_suffix(".draft")
    try:
        with draft.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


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


def _key(record: dict[str, Any]) -> tuple[Any, ...]:
    return record["run"], record["name"], record["step"]


def _keyed_lines(path: Path) -> Iterator[tuple[bytes, object]]:
    """Each line with its record's key, or with None: a damaged line must neither stop a writer nor be lost."""
    for _, line, record in _lines(path):
        try:
            hash(key := _key(record))
        except (KeyError, TypeError):
            key = ()
        yield line, key or None


def _read_checked(path: Path, kind: str, names: Iterable[str]) -> Iterator[dict[str, Any]]:
    required = set(names)
    for number, record in read_lines(path):
        if (version := record.get("format_version") if isinstance(record, dict) else None) != FORMAT_VERSION:
            raise InputError(
                f"{path}, line {number}: expected {kind} of format version {FORMAT_VERSION}, got version {version!r}. "
                "A later format needs a later lightning-vla-eval."
            )
        if not required <= record.keys():
            raise InputError(f"{path}, line {number}, lacks {', '.join(n for n in names if n not in record)}.")
        yield record


def _check_values(evaluation: Evaluation, file: Path) -> None:
    """Refuse values of the wrong type, since other programs may write records too."""
    for records, types in (([evaluation], _SHARED_TYPES), (evaluation.episodes, _EPISODE_TYPES)):
        for name, expected in types.items():
            for value in map(attrgetter(name), records):
                if not isinstance(value, expected):
                    kind = getattr(expected, "__name__", expected)
                    raise InputError(f"{file} holds a record whose {name} is {value!r}. Expected the type {kind}.")
    if unknown := {episode.outcome for episode in evaluation.episodes} - set(get_args(Outcome)):
        raise InputError(f"{file} holds the outcome {min(unknown)}. Expected: {', '.join(get_args(Outcome))}.")
