"""Loads each model's results, and a baseline's, from the folders and files that a user names."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from lightning_vla_eval._arguments import InputError
from lightning_vla_eval.analysis.success import (
    UNKNOWN_SEED,
    Results,
    Seed,
    SuccessCounts,
    by_condition,
    count_successes,
    listed,
    name_key,
)
from lightning_vla_eval.records import AXES, REFERENCE, read_records, read_scores
from lightning_vla_eval.records.files import EPISODES_FILE, SCORES_FILE, WATCH_FILE
from lightning_vla_eval.report.choice import Choice, Runs, Stored, choose, narrow
from lightning_vla_eval.report.format_1 import migrated
from lightning_vla_eval.report.models import Model, find_models, pick_model


@dataclass(frozen=True)
class Source:
    """One model's results.

    Attributes:
        label: where they come from, with the model's name where there are several.
        model: all its records. ``chosen`` are those behind ``results``. A table of counts has neither.
        notes: on what was left out.
        refusal: why its records make no table. One such model does not stop a report on the others.
    """

    label: str
    results: Results
    model: Model
    chosen: list[Stored]
    notes: list[str] = field(default_factory=list)
    refusal: str | None = None

    @property
    def protocol(self) -> dict[str, Any] | None:
        """The protocol of the chosen evaluations, or None for a table of counts."""
        return self.chosen[0].protocol if self.chosen else None

    @property
    def is_counted(self) -> bool:
        """Whether its results come from a table of counts or trials."""
        return bool(self.results) and not self.chosen

    @property
    def steps(self) -> dict[Seed, int]:
        """The chosen step of each training seed."""
        return {stored.seed: stored.evaluation.step for stored in self.chosen}


@dataclass(frozen=True)
class Contents:
    """What one path holds: counts by model, or files of records; and notes on what could not be read."""

    path: Path
    counts: dict[str, list[SuccessCounts]]
    files: list[tuple[Path, Runs]]
    notes: list[str] = field(default_factory=list)

    @property
    def stored(self) -> list[Stored]:
        return [stored for _, runs in self.files for stored in runs.evaluations]


def read_sources(
    paths: Sequence[str | Path | Contents],
    against: Sequence[str | Path],
    choice: Choice,
    baseline_choice: Choice,
    reference: str,
) -> tuple[list[Source], Source | None]:
    """Each model that was asked for, and the baseline.

    Of two paths with the same seeds from different runs or forks, the second is the baseline.
    """
    if not paths:
        raise InputError("Give a run's folder, an episodes.jsonl or a table of counts.")
    run, baseline = _read_each(paths), _read_each(against)
    if (
        not baseline
        and len(run) == 2
        and choice.run is None
        and choice.model is None
        and _are_run_and_baseline(run[0], run[1], choice)
    ):
        run, baseline = run[:1], run[1:]
    sources = _sources(run, choice, reference)
    if not baseline:
        return sources, None
    baselines = _sources(baseline, baseline_choice, reference)
    for side, option in ((sources, "--model"), (baselines, "--against_model")):
        if len(side) > 1:
            names = "; ".join(f"{number}: {each.model.name}" for number, each in enumerate(side, start=1))
            raise InputError(f"A comparison is of two models. Choose one with {option}: {names}.")
    return sources, baselines[0]


def _read_each(paths: Sequence[str | Path | Contents]) -> list[Contents]:
    given = [Path(path).expanduser() for path in paths if not isinstance(path, Contents)]
    return [
        *map(_read, {path.resolve(): path for path in given}.values()),
        *(each for each in paths if isinstance(each, Contents)),
    ]


def _read(path: Path) -> Contents:
    if not path.exists():
        raise InputError(f"There is no file or folder {path}.")
    notes: list[str] = []
    if path.is_dir() or path.suffix.lower() == ".jsonl":
        return Contents(path, {}, [(file, _read_file(file, notes)) for file in record_files(path)], notes)
    from lightning_vla_eval.report.counts import read_counts  # pandas takes a third of a second to load

    return Contents(path, read_counts(path, notes.append), [], notes)


def _read_file(file: Path, notes: list[str]) -> Runs:
    if file.name == SCORES_FILE:
        return Runs([], read_scores(file, replaced=True))
    return Runs([Stored(evaluation, file) for evaluation in read_records(file, notes.append, replaced=True)], [])


def _are_run_and_baseline(one: Contents, other: Contents, choice: Choice) -> bool:
    """Whether two paths hold one model each, with the same seeds from different runs, and so are to be compared."""
    if one.counts and other.counts:
        cells = [{(row.condition, row.seed) for rows in side.counts.values() for row in rows} for side in (one, other)]
        return len(one.counts) == len(other.counts) == 1 and cells[0] == cells[1]
    if any(len(find_models(_joined([side], []), choice)) != 1 for side in (one, other)):
        return False
    seeds, other_seeds = ({stored.evaluation.training_seed for stored in side.stored} for side in (one, other))
    splits, other_splits = ({stored.split for stored in side.stored} for side in (one, other))
    ours, theirs = (
        {(each.evaluation.run, each.evaluation.branch.id): each.evaluation.branch for each in side.stored}
        for side in (one, other)
    )
    # A resume continues the other path's branch, while a fork stands beside it.
    is_continued = any(
        (run, name) in those
        for these, those in ((ours, theirs), (theirs, ours))
        for (run, _), branch in these.items()
        for name in (branch.id, *branch.ancestors)
    )
    return seeds == other_seeds != {None} and not is_continued and not splits.isdisjoint(other_splits)


def _joined(contents: Sequence[Contents], notes: list[str]) -> Runs:
    parts = [runs for _, runs in migrated([file for each in contents for file in each.files], notes)]
    return Runs([each for part in parts for each in part.evaluations], [each for part in parts for each in part.scores])


def _sources(contents: Sequence[Contents], choice: Choice, reference: str) -> list[Source]:
    label, notes = listed((each.path for each in contents), most=4), [note for each in contents for note in each.notes]
    counts, recorded = _counts_by_model(contents), [each for each in contents if each.files]
    if counts and recorded:  # they are never pooled, and the options choose among the records
        counted = [each for each in contents if each.counts]
        return [*_sources(recorded, choice, reference), *_sources(counted, Choice(), reference)]
    runs = _joined(contents, notes)
    if counts and replace(choice, model=None, ignore=()) != Choice():
        raise InputError(f"{label} is a table of counts, which has no step, split, name or run to choose.")
    if not (counts or runs.records):
        raise InputError(" ".join([f"{label} holds no whole evaluation yet.", *notes[:3]]))
    models = [Model(name, runs, {}, []) for name in counts] or find_models(narrow(runs, choice), choice)
    if choice.model is not None:
        models = [models[pick_model([model.name for model in models], choice.model)]]
    sources = [_source(label, model, counts.get(model.name, []), choice, reference, [*notes]) for model in models]
    if all(source.refusal for source in sources):
        # What was left out is often why the rest does not fit.
        raise InputError(" ".join([str(sources[0].refusal), *sources[0].notes[:3]]))
    return sources


def _counts_by_model(contents: Sequence[Contents]) -> dict[str, list[SuccessCounts]]:
    """Files may each hold a part of one model's table. Those that name no model and overlap hold one each."""
    unnamed = {each.path: each.counts[""] for each in contents if "" in each.counts}
    cells = [(row.condition, row.seed) for rows in unnamed.values() for row in rows]
    are_apart = len({*cells}) < len(cells) and all(seed == UNKNOWN_SEED for _, seed in cells)
    counts: dict[str, list[SuccessCounts]] = {}
    for each in contents:
        for name, rows in each.counts.items():
            known = counts.setdefault(name or str(each.path) * are_apart, [])
            if {(row.condition, row.seed) for row in known} & {(row.condition, UNKNOWN_SEED) for row in rows}:
                raise InputError(
                    f"{name} stands in {each.path} and in an earlier file, and files are never pooled. If they hold "
                    "different trials, join them into one table."
                )
            known += rows
    return counts


def _source(
    label: str, model: Model, rows: list[SuccessCounts], choice: Choice, reference: str, notes: list[str]
) -> Source:
    label, notes = f"{label}: {model.name}" if model.name else label, notes + model.notes
    try:
        chosen = choose(model.runs.evaluations, choice, notes) if model.runs.evaluations else []
        rows = rows or [row for stored in chosen for row in count_successes(stored.evaluation.episodes, stored.seed)]
        return Source(label, by_condition(rows, _reference(rows, reference)) if rows else {}, model, chosen, notes)
    except InputError as error:
        return Source(label, {}, model, [], notes, str(error))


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
