"""Finds the records under run folders."""

import re
import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from operator import attrgetter
from pathlib import Path
from typing import Any, get_args

from lightning_vla_eval.analysis import score_records
from lightning_vla_eval.analysis.results import Seed, listed
from lightning_vla_eval.analysis.score_records import HeldOutScores, read_scores
from lightning_vla_eval.sim import Evaluation, Outcome, read_records, records

#: Marks a folder that `watch` writes.
WATCHER_FILE = "watch.json"
#: Settings of a protocol that do not change what is measured.
_INCIDENTAL = ("workers", "timeout", "max_batch", "episodes")
_EVALUATION_TYPES: dict[str, Any] = {
    "run": str,
    "name": str | None,
    "step": int,
    "training_seed": int | None,
    "protocol": dict,
}
_EPISODE_TYPES = dict.fromkeys(("suite", "condition", "axis", "task", "instruction", "outcome"), str) | {"episode": int}


@dataclass(frozen=True)
class Stored:
    """An evaluation, and the file that it was found in."""

    evaluation: Evaluation
    file: Path

    @property
    def seed(self) -> Seed:
        return seed_label(self.evaluation)

    @property
    def split(self) -> str:
        return str(self.evaluation.protocol.get("split"))

    @property
    def protocol(self) -> dict[str, Any]:
        return {key: value for key, value in self.evaluation.protocol.items() if key not in _INCIDENTAL}


@dataclass(frozen=True)
class Runs:
    evaluations: list[Stored]
    scores: list[HeldOutScores]


def seed_label(record: Evaluation | HeldOutScores) -> Seed:
    """The training seed, or else the run's id."""
    return record.run if record.training_seed is None else record.training_seed


def record_files(path: Path) -> list[Path]:
    """The record files at any depth in a folder; or one file of records, with the held-out scores beside it."""
    if not path.is_dir():
        beside = path.with_name(score_records.FILE_NAME)
        return [path, beside] if path.name == records.FILE_NAME and beside.exists() else [path]
    files = [file for name in (records.FILE_NAME, score_records.FILE_NAME) for file in path.rglob(name)]
    # A watcher's records may be of fewer episodes or examples than those that training left beside its folder.
    repeats = [
        file for file in files if file.with_name(WATCHER_FILE).exists() and file.parent.parent / file.name in files
    ]
    files = [file for file in files if file not in repeats]
    if not files:
        raise ValueError(
            f"{path} holds no {records.FILE_NAME} and no {score_records.FILE_NAME}, at any depth. "
            "Give a run's folder, or a table of counts by its file name."
        )
    return files


def merge(found: Iterable[tuple[Path, Runs]]) -> Runs:
    """Where an evaluation was made again, as after a resume, the one in the later folder stands."""
    evaluations: dict[object, Stored] = {}
    scores: dict[object, HeldOutScores] = {}
    for file, runs in sorted(found, key=lambda entry: _natural_order(entry[0])):
        for stored in runs.evaluations:
            key: object = stored.evaluation.key, stored.split
            earlier = evaluations.get(key)
            if earlier and _unversioned(earlier.file) != _unversioned(file):
                if earlier.protocol != stored.protocol:
                    key = key, file  # another measurement, not a repeat
                else:
                    warnings.warn(f"{file} repeats evaluations of {earlier.file}, and replaces them.", stacklevel=2)
            evaluations[key] = stored
        scores |= {record.key: record for record in runs.scores}
    return Runs(list(evaluations.values()), list(scores.values()))


def differences(one: dict[str, Any], other: dict[str, Any]) -> dict[str, str]:
    """For each setting in which two protocols differ, a phrase that gives both values."""
    found: dict[str, str] = {}
    for key in one | other:
        mine, theirs = one.get(key), other.get(key)
        if isinstance(mine, dict) and isinstance(theirs, dict):
            found |= {f"{key}.{inner}": phrase for inner, phrase in differences(mine, theirs).items()}
        elif mine != theirs:
            found[key] = f"{key} is {mine!r} against {theirs!r}"
    return found


def _unversioned(file: Path) -> str:
    return re.sub(r"version_\d+", "", str(file.resolve()))


def read_file(file: Path) -> Runs:
    if file.name == score_records.FILE_NAME:
        return Runs([], read_scores(file))
    try:
        evaluations = read_records(file)
    except TypeError as error:
        raise ValueError(f"{file} holds a record with a value of the wrong type: {error}.") from None
    for evaluation in evaluations:
        _check_values(evaluation, file)
    return Runs([Stored(evaluation, file) for evaluation in evaluations], [])


def _check_values(evaluation: Evaluation, file: Path) -> None:
    """Other programs may write records too."""
    for records_of_a_kind, types in (([evaluation], _EVALUATION_TYPES), (evaluation.episodes, _EPISODE_TYPES)):
        for name, expected in types.items():
            for value in map(attrgetter(name), records_of_a_kind):
                if not isinstance(value, expected):
                    kind = getattr(expected, "__name__", expected)
                    raise ValueError(f"{file} holds a record whose {name} is {value!r}. Expected the type {kind}.")
    if unknown := {episode.outcome for episode in evaluation.episodes} - set(get_args(Outcome)):
        raise ValueError(f"{file} holds the outcome {listed(unknown)}. Expected: {listed(get_args(Outcome))}.")


def _natural_order(file: Path) -> list[int | str]:
    """Puts version_10 after version_9."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", str(file.resolve())))]
