"""Loads one model's results, and a baseline's, from the folders and files that a user names."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lightning_vla_eval._arguments import InputError
from lightning_vla_eval.analysis.success import Results, Seed, SuccessCounts, by_condition, count_successes, listed
from lightning_vla_eval.records import AXES, REFERENCE, HeldOutScores, read_records, read_scores
from lightning_vla_eval.records.files import EPISODES_FILE, SCORES_FILE, WATCH_FILE
from lightning_vla_eval.report.choice import Choice, Runs, Stored, choose, narrow
from lightning_vla_eval.report.counts import read_counts
from lightning_vla_eval.report.sheet import name_key


@dataclass(frozen=True)
class Source:
    """One model's results.

    Attributes:
        runs: every record that was found; ``chosen`` are those behind ``results``. A table of counts has neither.
    """

    label: str
    results: Results
    runs: Runs
    chosen: list[Stored]

    @property
    def protocol(self) -> dict[str, Any] | None:
        """The protocol of the chosen evaluations, or None for a table of counts."""
        return self.chosen[0].protocol if self.chosen else None

    @property
    def steps(self) -> dict[Seed, int]:
        """The chosen step of each training seed."""
        return {stored.seed: stored.evaluation.step for stored in self.chosen}


@dataclass(frozen=True)
class _Contents:
    """What one path holds."""

    path: Path
    counts: list[SuccessCounts]
    files: list[tuple[Path, Runs]]

    @property
    def stored(self) -> list[Stored]:
        return [stored for _, runs in self.files for stored in runs.evaluations]


def read_sources(
    paths: Sequence[str | Path], against: Sequence[str | Path], choice: Choice, baseline_choice: Choice, reference: str
) -> tuple[Source, Source | None, list[str]]:
    """The run, its baseline, and notes on what was left out.

    Of two paths with the same seeds from different runs, the second is the baseline.
    """
    if not paths:
        raise InputError("Give a run's folder, an episodes.jsonl or a table of counts.")
    notes: list[str] = []
    try:
        run, baseline = _read_each(paths, notes), _read_each(against, notes)
        if not baseline and len(run) == 2 and choice.run is None and _are_run_and_baseline(*run):
            run, baseline = run[:1], run[1:]
        source = _source(run, choice, reference, notes)
        return source, _source(baseline, baseline_choice, reference, notes) if baseline else None, notes
    except ValueError as error:
        # What was left out is often why the rest does not fit.
        raise InputError(" ".join([str(error), *notes[:3]])) from None


def _read_each(paths: Sequence[str | Path], notes: list[str]) -> list[_Contents]:
    distinct = {Path(path).expanduser().resolve(): Path(path).expanduser() for path in paths}
    return [_read(path, notes) for path in distinct.values()]


def _read(path: Path, notes: list[str]) -> _Contents:
    if not path.exists():
        raise InputError(f"There is no file or folder {path}.")
    if path.is_dir() or path.suffix.lower() == ".jsonl":
        return _Contents(path, [], [(file, read_file(file, notes)) for file in record_files(path)])
    counts, *others = (models := read_counts(path, notes.append)).values()
    if others:
        raise InputError(f"{path} holds several models, which are never pooled: {listed(models)}.")
    return _Contents(path, counts, [])


def _are_run_and_baseline(one: _Contents, other: _Contents) -> bool:
    """Whether two paths hold the same seeds from different runs, and so are to be compared."""
    if one.counts and other.counts:
        cells, other_cells = ({(row.condition, row.seed) for row in side.counts} for side in (one, other))
        return cells == other_cells
    seeds, other_seeds = ({stored.evaluation.training_seed for stored in side.stored} for side in (one, other))
    runs, other_runs = ({stored.evaluation.run for stored in side.stored} for side in (one, other))
    splits, other_splits = ({stored.split for stored in side.stored} for side in (one, other))
    return seeds == other_seeds != {None} and runs.isdisjoint(other_runs) and not splits.isdisjoint(other_splits)


def _source(contents: Sequence[_Contents], choice: Choice, reference: str, notes: list[str]) -> Source:
    label = listed((each.path for each in contents), most=4)
    rows = [row for each in contents for row in each.counts]
    runs = merge((file for each in contents for file in each.files), notes)
    if rows and any(each.files for each in contents):
        raise InputError("Counts and episode records are never pooled. Compare them with --against.")
    if rows and choice != Choice():
        raise InputError(f"{label} is a table of counts, which has no step, split, name or run to choose.")
    if not (rows or runs.evaluations or runs.scores):
        raise InputError(f"{label} holds no whole evaluation yet.")
    runs = narrow(runs, choice)
    chosen = choose(runs.evaluations, choice, notes) if runs.evaluations else []
    rows += [row for stored in chosen for row in count_successes(stored.evaluation.episodes, stored.seed)]
    return Source(label, by_condition(rows, _reference(rows, reference)) if rows else {}, runs, chosen)


def _reference(rows: Sequence[SuccessCounts], wanted: str) -> str:
    """The wanted condition as these results spell it. By default, a lone condition on the axis ``none`` will do."""
    names = {row.condition for row in rows if name_key(row.condition) == name_key(wanted)}
    if not names and wanted == REFERENCE:
        names = {row.condition for row in rows if name_key(row.axis) == AXES[0]}
    return names.pop() if len(names) == 1 else wanted


def record_files(path: Path) -> list[Path]:
    """The record files at any depth in a folder; or one file of records, with the held-out scores beside it."""
    if not path.is_dir():
        beside = path.with_name(SCORES_FILE)
        return [path, beside] if path.name == EPISODES_FILE and beside.exists() else [path]
    files = [file for name in (EPISODES_FILE, SCORES_FILE) for file in path.rglob(name)]
    # A watcher's records may be of fewer episodes or examples than those that training left beside its folder.
    repeats = [
        file for file in files if file.with_name(WATCH_FILE).exists() and file.parent.parent / file.name in files
    ]
    files = [file for file in files if file not in repeats]
    if not files:
        raise InputError(
            f"{path} holds no {EPISODES_FILE} and no {SCORES_FILE}, at any depth. "
            "Give a run's folder, or a table of counts by its file name."
        )
    return files


def merge(found: Iterable[tuple[Path, Runs]], notes: list[str]) -> Runs:
    """Join the files' records. Of an evaluation made twice, as after a resume, the later folder's is kept."""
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
                    notes.append(f"{file} repeats evaluations of {earlier.file}, and replaces them.")
            evaluations[key] = stored
        scores |= {record.key: record for record in runs.scores}
    return Runs(list(evaluations.values()), list(scores.values()))


def _unversioned(file: Path) -> str:
    return re.sub(r"version_\d+", "", str(file.resolve()))


def read_file(file: Path, notes: list[str]) -> Runs:
    """The evaluations or the held-out scores in one file of records."""
    if file.name == SCORES_FILE:
        return Runs([], read_scores(file))
    return Runs([Stored(evaluation, file) for evaluation in read_records(file, notes.append)], [])


def _natural_order(file: Path) -> list[int | str]:
    """A sort key that puts version_10 after version_9."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", str(file.resolve())))]
