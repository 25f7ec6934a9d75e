"""Sorts records into models: it follows each run's live branch, and pools the runs that share a recipe as seeds."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from lightning_vla_eval._arguments import InputError
from lightning_vla_eval.analysis.success import Seed, factored_rows, listed
from lightning_vla_eval.records import Branch
from lightning_vla_eval.records.recipes import differing_settings
from lightning_vla_eval.report.choice import Choice, Runs

#: A seed that anyone chose fits NumPy's 32 bits. Torch draws 64 bits for a run that was not seeded.
_MOST_CHOSEN_SEED = 2**32
_MOST_NAMED_SETTINGS = 6


@dataclass(frozen=True)
class Model:
    """The records of one recipe.

    Attributes:
        name: the settings in which it differs from the others. Empty where there are no others.
        seeds: what tables call each run's training seed, by the run's id.
        notes: on what was left out of it.
    """

    name: str
    runs: Runs
    seeds: dict[str, Seed]
    notes: list[str]


@dataclass(frozen=True)
class _History:
    """A branch, with the records of all the training that led to its end."""

    run: str
    branch: Branch
    runs: Runs
    notes: list[str]


def find_models(runs: Runs, choice: Choice) -> list[Model]:
    """The models among these records, in the order in which they were first trained."""
    by_run = {run: _of_run(runs, run) for run in dict.fromkeys(record.run for record in runs.records)}
    branches = {run: _branches(its, choice) for run, its in by_run.items()}
    histories: list[_History] = []
    for _ in range(2):  # the first round finds the models that a branch may be a seed of
        found = [(history.run, history.branch) for history in histories]
        histories = [
            history
            for run, its in by_run.items()
            for history in _histories(run, its, branches[run], [end for other, end in found if other != run], choice)
        ]
    groups: list[list[_History]] = []
    for history in sorted(histories, key=lambda history: history.branch.started):
        group = next(
            (each for each in groups if all(_is_one_model(history.branch, other.branch, choice) for other in each)),
            None,
        )
        if group is None:
            groups.append(group := [])
        group.append(history)
    recipes = [{key: value for history in group for key, value in history.branch.recipe.items()} for group in groups]
    return [_model(name, group) for name, group in zip(_names(recipes, choice), groups, strict=True)]


def pick_model(names: Sequence[str], wanted: str) -> int:
    """The index of the model that ``wanted`` stands for: its name, its number, or some of its settings."""
    settings = [part.strip() for part in wanted.split(",")]
    found = [index for index, name in enumerate(names) if wanted == name]
    found = found or [
        index
        for index, name in enumerate(names)
        if wanted == str(index + 1) or all(f", {part}," in f", {name}," for part in settings)
    ]
    if len(found) != 1:
        known = "; ".join(f"{index + 1}: {name or 'the only one'}" for index, name in enumerate(names))
        raise InputError(f"{wanted!r} names {len(found)} models, and must name one. They are {known}.")
    return found[0]


def _of_run(runs: Runs, run: str) -> Runs:
    return runs.where(lambda record: record.run == run)


def _branches(runs: Runs, choice: Choice) -> list[Branch]:
    """A run's branches, the live one first: the last to start, unless ``select`` has since chosen from another."""
    known = sorted((record.branch for record in runs.records), key=lambda branch: (len(branch.recipe), branch.started))
    branches = sorted({branch.id: branch for branch in known}.values(), key=lambda branch: -branch.started)
    winners = [each.evaluation for each in runs.evaluations if each.evaluation.selected]
    if (last := max(winners, key=lambda each: each.made, default=None)) and last.made > branches[0].started:
        branches.sort(key=lambda branch: not branch.passed_through(last.branch, last.step))
    return [branch for branch in branches if branch.id == choice.run] or branches


def _histories(
    run: str, runs: Runs, branches: list[Branch], others_ends: list[Branch], choice: Choice
) -> list[_History]:
    """The history of a run's live branch, and of each other branch that stands for another model."""
    ends: list[Branch] = []
    for branch in branches:
        left_at = max((end.ancestors[branch.id] for end in ends if branch.id in end.ancestors), default=None)
        is_a_seed = left_at is not None and any(_is_one_model(branch, other, choice) for other in others_ends)
        if not any(_is_one_model(branch, end, choice) for end in ends) and (
            left_at is None or _stands_alone(runs, branch, left_at, is_a_seed)
        ):
            ends.append(branch)
    left_out = defaultdict(list)
    for record in runs.records:
        if not any(end.passed_through(record.branch, record.step) for end in ends):
            left_out[record.branch.id].append(record.step)
    others = [
        f"{f'--run {name}' if name else 'its first part'} (steps {listed(sorted({*steps}), 4)})"
        for name, steps in left_out.items()
    ]
    note = f"The run {run} was forked or rolled back. This follows its branch {ends[0].id}, "
    note += f"and not {listed(others, 6)}."
    return [
        _History(
            run,
            end,
            runs.where(lambda record, end=end: end.passed_through(record.branch, record.step)),  # type: ignore[misc]
            [note] if others and end is ends[0] and choice.run != end.id else [],
        )
        for end in ends
    ]


def _stands_alone(runs: Runs, branch: Branch, left_at: int, is_a_seed: bool) -> bool:
    """Whether a branch that another recipe has gone on from is a result itself, and not one that was given up.

    It is where it trained on without collapsing, or where other runs end on its recipe.
    """
    own = runs.where(lambda record: record.branch.id == branch.id)
    if not branch.recipe or all(record.step <= left_at for record in own.records):
        return is_a_seed and bool(branch.recipe)
    played = sorted((each.evaluation for each in own.evaluations), key=lambda each: each.step)
    rates = [factored_rows(each.episodes)[0].rate or 0 for each in played]
    last = max(own.scores, key=lambda each: each.step, default=None)
    has_diverged = last and not math.isfinite(last.scores.get("val/energy_score", 0))
    return not has_diverged and (not rates or rates[-1] >= max(rates) / 2)


def _is_one_model(one: Branch, other: Branch, choice: Choice) -> bool:
    return bool(one.recipe) == bool(other.recipe) and not differing_settings([one.recipe, other.recipe], choice.ignore)


def _model(name: str, histories: list[_History]) -> Model:
    firsts = {history.run: history.runs.records[0] for history in histories}
    seeds = {run: record.seed for run, record in firsts.items()}
    # A module that seeds torch itself hides the seeds that its runs were given.
    given = {history.run: str(history.branch.recipe.get("seed_everything")) for history in histories}
    if all(map(str.isdigit, given.values())) and len({*given.values()}) > len({*seeds.values()}):
        seeds = {run: int(seed) for run, seed in given.items()}
    # Runs that were not seeded share their number where they share a process, and differ all the same.
    trained = [
        history.run
        for history in histories
        if history.branch.is_training and history.run in (history.branch.id, *history.branch.ancestors)
    ]
    last_with = {seeds[run]: run for run in trained if _is_drawn(seeds[run])}
    seeds = {
        run: run if run in trained and _is_drawn(seed) else last_with.get(seed, seed) for run, seed in seeds.items()
    }
    drawn = dict.fromkeys(seed for seed in seeds.values() if _is_drawn(seed))
    labels = {seed: f"run {number:0{len(str(len(drawn)))}}" for number, seed in enumerate(drawn, start=1)}
    seeds = {run: labels.get(seed, seed) for run, seed in seeds.items()}
    notes = [note for history in histories for note in history.notes]
    evaluations = [replace(each, seed=seeds[history.run]) for history in histories for each in history.runs.evaluations]
    if len(labels) > 1:
        places = {each.seed: f"{each.seed} is {each.evaluation.run} in {each.file.parent}" for each in evaluations}
        where = listed(places[label] for label in labels.values() if label in places)
        notes.append(f"Each run that was not seeded counts as a seed of its own{where and ': '}{where}.")
    if len({*seeds.values()}) > 1 and not histories[0].branch.recipe:
        notes.append(
            "These runs recorded no settings, and are taken for seeds of one model. If they are not, report each alone."
        )
    return Model(name, Runs(evaluations, [each for history in histories for each in history.runs.scores]), seeds, notes)


def _is_drawn(seed: Seed) -> bool:
    return isinstance(seed, str) or seed >= _MOST_CHOSEN_SEED


def _names(recipes: list[dict[str, Any]], choice: Choice) -> list[str]:
    """Name each recipe by its differing settings. Those that only follow from the user's own are left out."""
    if len(recipes) == 1:
        return [""]
    known = [recipe for recipe in recipes if recipe]
    keys = differing_settings(known, choice.ignore)
    own = [key for key in keys if key.startswith(("model.", "data."))]
    for fewer in (own, [key for key in keys if not key.endswith("group_lrs")]):
        if len({str([recipe.get(key) for key in fewer]) for recipe in known}) == len(known):
            keys = fewer
            break
    lasts = [key.rpartition(".")[2] for key in keys]
    short = {
        key: last if lasts.count(last) == 1 and last.isidentifier() else key
        for key, last in zip(keys, lasts, strict=True)
    }

    def name(recipe: dict[str, Any]) -> str:
        settings = [f"{short[key]}={str(recipe.get(key, 'unset'))[:60]}" for key in keys[:_MOST_NAMED_SETTINGS]]
        return ", ".join(settings + ["..."] * (len(keys) > len(settings))) or "settings recorded"

    names = [name(recipe) if recipe else "settings not recorded" for recipe in recipes]
    return [name if names.count(name) == 1 else f"{name} ({index + 1})" for index, name in enumerate(names)]
