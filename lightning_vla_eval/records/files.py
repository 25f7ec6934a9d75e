"""Reads and writes records as JSON lines. Records are only ever added, so no result is lost to a later one."""

import json
import math
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, fields
from operator import attrgetter
from pathlib import Path
from typing import Any, TypeVar, get_args

from lightning_vla_eval._arguments import InputError
from lightning_vla_eval.records.details import HeldOutDetail
from lightning_vla_eval.records.lines import append_lines, read_lines
from lightning_vla_eval.records.runs import Branch, new_id
from lightning_vla_eval.records.types import Episode, Evaluation, HeldOutScores, Outcome, comparable

FORMAT_VERSION = 2
EPISODES_FILE, SCORES_FILE, WATCH_FILE = "episodes.jsonl", "held_out.jsonl", "watch.json"
#: Under a Trainer's ``default_root_dir``, this holds a folder for each run that has no logger to name one.
RUNS_FOLDER = "vla_runs"

_EPISODE_FIELDS = tuple(entry.name for entry in fields(Episode))
_WHICH = ("run", "name", "step", "training_seed")
#: What each of an evaluation's lines repeats. The rest stands once, under ``details``.
_SHARED_FIELDS = (*_WHICH, "protocol", "versions")
_RESULTS = ("episodes", "scores", "by_loader")
_SHARED_TYPES = {"run": str, "name": str | None, "step": int, "training_seed": int | None, "protocol": dict}
_EPISODE_TYPES = dict.fromkeys(("suite", "condition", "axis", "task", "instruction", "outcome"), str) | {"episode": int}
_Record = TypeVar("_Record", Evaluation, HeldOutScores)


def read_records(
    path: str | os.PathLike[str], warn: Callable[[str], object] = warnings.warn, *, replaced: bool = False
) -> list[Evaluation]:
    """Read the episodes that a run or a command stored.

    Args:
        path: an ``episodes.jsonl``, the folder that holds one, or the ``default_root_dir`` of runs without a logger.
        warn: is told of each evaluation that lacks episodes. It is left out, as a rate from a part would mislead.
        replaced: also give the evaluations that were made again later, as after a resume.

    Returns:
        The evaluations, in the order in which they were stored.

    Example:
        >>> for evaluation in read_records("lightning_logs/version_0"):  # doctest: +SKIP
        ...     print(evaluation.step, len(evaluation.episodes))
        500 330
    """
    found = [evaluation for file in _files(Path(path), EPISODES_FILE) for evaluation in _evaluations(file, warn)]
    return _in_order(found, replaced)


def read_scores(path: str | os.PathLike[str], *, replaced: bool = False) -> list[HeldOutScores]:
    """Read the held-out scores that a run or a command stored.

    Args:
        path: a ``held_out.jsonl``, or a folder as for :func:`read_records`.
        replaced: also give the scores that were computed again later.

    Returns:
        The scores, in the order of the steps.

    Example:
        >>> read_scores("lightning_logs/version_0")[-1].scores["val/energy_score"]  # doctest: +SKIP
        0.113
    """
    found = []
    for file in _files(Path(path), SCORES_FILE):
        for line in _read_checked(file, "a record of held-out scores", (*_WHICH, "scores")):
            try:
                scores = {key: math.nan if score is None else float(score) for key, score in line["scores"].items()}
                which = line["run"], line["name"], int(line["step"]), line["training_seed"]
                hash(which)
                parts = {
                    key: HeldOutDetail.parsed(each, file.parent) for key, each in line.get("by_loader", {}).items()
                }
                found.append(HeldOutScores(*which, scores, line.get("protocol", {}), parts, **_parsed_details(line)))
            except (ValueError, TypeError, AttributeError) as error:
                raise InputError(f"{file} holds a line that is not a record of held-out scores: {error!r}") from None
    return sorted(_in_order(found, replaced), key=attrgetter("step"))


class RecordWriter:
    """Adds records to the files in ``folder``.

    Example:
        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     RecordWriter(folder).add(HeldOutScores("a1b2", None, 500, 0, {"val/energy_score": 0.1}))
        ...     read_scores(folder)[0].scores
        {'val/energy_score': 0.1}
    """

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(folder)

    def add(self, record: Evaluation | HeldOutScores) -> None:
        """Store a record. After an ``OSError`` the earlier records are intact, and the call may be repeated."""
        shared = {name: value for name, value in vars(record).items() if name in _SHARED_FIELDS}
        details = {name: value for name, value in vars(record).items() if name not in (*shared, *_RESULTS)}
        version, details["branch"] = {"format_version": FORMAT_VERSION}, asdict(record.branch)
        if isinstance(record, HeldOutScores):
            # JSON has no NaN.
            scores = {key: float(score) if math.isfinite(score) else None for key, score in record.scores.items()}
            parts = {name: each.stored(self.folder, record.step) for name, each in record.by_loader.items()}
            line = version | shared | {"scores": scores, "details": details, "by_loader": parts}
            append_lines(self.folder / SCORES_FILE, [line])
        elif record.episodes:
            shared |= {"total": len(record.episodes), "evaluation": new_id()}
            first, *rest = (version | vars(episode) | shared for episode in record.episodes)
            append_lines(self.folder / EPISODES_FILE, [first | {"details": details}, *rest])


def _measurement(record: Evaluation | HeldOutScores) -> object:
    """What a record measured, and of which weights. A later record of the same measurement replaces it."""
    if isinstance(record, HeldOutScores):
        protocol, played = record.protocol, frozenset[object]()
    else:
        protocol, played = comparable(record.protocol), frozenset(episode.order for episode in record.episodes)
    return record.key, record.checkpoint, json.dumps([protocol, record.branch.recipe], sort_keys=True), played


def _files(path: Path, name: str) -> list[Path]:
    if not path.is_dir():
        return [path]
    return [*path.glob(name), *sorted(path.glob(f"{RUNS_FOLDER}/*/{name}"))] or [path / name]


def _in_order(records: Sequence[_Record], replaced: bool) -> list[_Record]:
    ordered = sorted(records, key=attrgetter("made"))
    if replaced:
        return ordered
    kept: dict[object, _Record] = {}
    # Format 1 does not say enough of what it measured, so a resumed run's record replaces it by its key alone.
    resumed = {record.key for record in ordered if "" in record.branch.ancestors}
    for record in reversed(ordered):
        if record.made or record.key not in resumed:
            kept.setdefault(_measurement(record), record)
    return list(reversed(kept.values()))


def _evaluations(file: Path, warn: Callable[[str], object]) -> list[Evaluation]:
    """The whole evaluations in a file."""
    found: dict[object, tuple[dict[str, Any], list[Episode]]] = {}
    try:
        for line in _read_checked(file, "an episode record", (*_EPISODE_FIELDS, *_SHARED_FIELDS, "total")):
            first, episodes = found.setdefault(
                (line["run"], line["name"], line["step"], line.get("evaluation")), (line, [])
            )
            episodes.append(Episode(*(line[name] for name in _EPISODE_FIELDS)))
            if "details" in line:
                first["details"] = line["details"]
        read = [
            (
                Evaluation(**{name: first[name] for name in _SHARED_FIELDS}, episodes=its, **_parsed_details(first)),
                first["total"],
            )
            for first, its in found.values()
        ]
    except (TypeError, AttributeError) as error:
        raise InputError(f"{file} holds a record with a value of the wrong type: {error}.") from None
    whole = [evaluation for evaluation, total in read if len(evaluation.episodes) == total]
    made_whole = {evaluation.key: evaluation.made for evaluation in whole}
    for evaluation, total in read:
        _check_values(evaluation, file)
        if len(evaluation.episodes) != total and made_whole.get(evaluation.key, -1) < evaluation.made:
            warn(
                f"{file} holds {len(evaluation.episodes)} records of the {total} episodes at step {evaluation.step}, "
                "so that evaluation is left out."
            )
    return whole


def _parsed_details(line: dict[str, Any]) -> dict[str, Any]:
    """The fields that format 1 lacks."""
    details = {"made": 0.0} | line.get("details", {})
    return details | {"made": float(details["made"]), "branch": Branch(**details.get("branch", {}))}


def _read_checked(path: Path, kind: str, names: Iterable[str]) -> Iterator[dict[str, Any]]:
    required = set(names)
    for number, record in read_lines(path):
        if (version := record.get("format_version") if isinstance(record, dict) else None) not in (1, FORMAT_VERSION):
            raise InputError(
                f"{path}, line {number}: expected {kind} of format version 1 or {FORMAT_VERSION}, got version "
                f"{version!r}. A later format needs a later lightning-vla-eval."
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
