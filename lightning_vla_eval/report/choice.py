"""Chooses the one evaluation of each training seed that a table shows. Steps and protocols are never pooled."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeVar

from lightning_vla_eval._arguments import InputError
from lightning_vla_eval.analysis.success import Seed, factored_rows, listed, sorted_seeds
from lightning_vla_eval.records.types import Evaluation, HeldOutScores, Record, comparable, differences

_SPLITS_BY_PREFERENCE = ("test", "validation", "selection")
_Value = TypeVar("_Value")


@dataclass(frozen=True)
class Stored:
    """An evaluation, the file that it was found in, and what tables call its training seed."""

    evaluation: Evaluation
    file: Path
    seed: Seed = ""

    @property
    def split(self) -> str:
        """The split that it played."""
        return str(self.evaluation.protocol.get("split"))

    @property
    def protocol(self) -> dict[str, Any]:
        """The part of its protocol that decides what is measured."""
        return comparable(self.evaluation.protocol)


@dataclass(frozen=True)
class Runs:
    """The records of any number of runs."""

    evaluations: list[Stored]
    scores: list[HeldOutScores]

    @property
    def records(self) -> list[Record]:
        """Those of both kinds."""
        return [*(stored.evaluation for stored in self.evaluations), *self.scores]

    def where(self, is_wanted: Callable[[Record], bool]) -> "Runs":
        """The records that pass a test."""
        return Runs(
            [each for each in self.evaluations if is_wanted(each.evaluation)], [*filter(is_wanted, self.scores)]
        )


@dataclass(frozen=True)
class Choice:
    """Which of the stored evaluations are wanted.

    Attributes:
        step: None is each seed's selected checkpoint, or else the latest step that every seed has;
            ``"last"`` is each seed's own latest.
        split: None is the test split where every seed has it, and else validation.
        name: a callback's name; ``""`` is the callback without one.
        run: a run's or a branch's id.
        model: a model's number, or settings from its name.
        ignore: settings in which the seeds of one model may differ.
    """

    step: int | Literal["last"] | None = None
    split: str | None = None
    name: str | None = None
    run: str | None = None
    model: str | None = None
    ignore: Sequence[str] = ()


def narrow(runs: Runs, choice: Choice) -> Runs:
    """Keep the records of the callback and the run that were asked for."""
    if choice.name is not None:
        if choice.name not in (names := sorted({record.name or "" for record in runs.records})):
            raise InputError(f"No record has the name {choice.name!r}. There are: {listed(map(repr, names))}.")
        runs = runs.where(lambda record: (record.name or "") == choice.name)
    if choice.run is not None:
        owners = {name: record.run for record in runs.records for name in (record.run, record.branch.id) if name}
        if choice.run not in owners:
            raise InputError(f"No record has the run {choice.run!r}. There are: {listed(map(repr, sorted(owners)))}.")
        runs = runs.where(lambda record: record.run == owners[choice.run or ""])
    return runs


def choose(evaluations: Sequence[Stored], choice: Choice, notes: list[str]) -> list[Stored]:
    """One evaluation for each seed, in the order of the seeds. What is passed over is added to ``notes``."""
    kept = _having(evaluations, "step", choice.step, _step) if isinstance(choice.step, int) else evaluations
    kept = _having(kept, "split", _best_split(kept) if choice.split is None else choice.split, _split)
    _check_one_callback(kept)
    by_seed: dict[Seed, list[Stored]] = defaultdict(list)
    for stored in sorted(kept, key=lambda stored: stored.evaluation.made):
        by_seed[stored.seed].append(stored)
    groups = [_of_latest_run(by_seed[seed], notes) for seed in sorted_seeds(by_seed)]
    if choice.step == "last":
        steps = [max(map(_step, group)) for group in groups]
    elif all(group[-1].evaluation.selected for group in groups):
        steps = [_step(group[-1]) for group in groups]
    else:
        steps = [_latest_shared_step([stored for group in groups for stored in group])] * len(groups)
    pairs = zip(groups, steps, strict=True)
    chosen = [_latest([stored for stored in group if _step(stored) == step], notes) for group, step in pairs]
    _check_alike(chosen)
    return chosen


def _step(stored: Stored) -> int:
    return stored.evaluation.step


def _split(stored: Stored) -> str:
    return stored.split


def _by_seed(evaluations: Sequence[Stored], value: Callable[[Stored], _Value]) -> dict[Seed, set[_Value]]:
    found: dict[Seed, set[_Value]] = defaultdict(set)
    for stored in evaluations:
        found[stored.seed].add(value(stored))
    return found


def _described(found: dict[Seed, set]) -> str:
    return "; ".join(f"seed {seed} has {listed(sorted(found[seed]))}" for seed in sorted_seeds(found))


def _having(
    evaluations: Sequence[Stored], what: str, wanted: object, value: Callable[[Stored], object]
) -> list[Stored]:
    """Those with the wanted value, which no seed may lack."""
    found = _by_seed(evaluations, value)
    if not all(wanted in values for values in found.values()):
        raise InputError(f"Not every seed was evaluated at the {what} {wanted}: {_described(found)}.")
    return [stored for stored in evaluations if value(stored) == wanted]


def _best_split(evaluations: Sequence[Stored]) -> str:
    found = _by_seed(evaluations, _split)
    shared = set.intersection(*found.values())
    if not shared:
        raise InputError(f"The seeds share no split, and different protocols are never pooled: {_described(found)}.")
    return next((split for split in _SPLITS_BY_PREFERENCE if split in shared), min(shared))


def _latest_shared_step(evaluations: Sequence[Stored]) -> int:
    found = _by_seed(evaluations, _step)
    shared = set.intersection(*found.values())
    if not shared:
        raise InputError(
            f"The seeds share no step, and different steps are never pooled: {_described(found)}. "
            "If each is its seed's chosen checkpoint, say so with --step last."
        )
    return max(shared)


def _of_latest_run(evaluations: Sequence[Stored], notes: list[str]) -> list[Stored]:
    """Of one seed's evaluations, those of the run that began last. Runs that repeat a seed are never pooled."""
    # A call of validate() takes the place of training's last evaluation only in training's own folder.
    homes = {stored.file for stored in evaluations if stored.evaluation.branch.is_training}
    candidates = [stored for stored in reversed(evaluations) if not homes or stored.file in homes]
    shown = max(candidates, key=lambda stored: stored.evaluation.branch.started).evaluation.run
    others = {
        stored.evaluation.run: stored for stored in sorted(evaluations, key=_step) if stored.evaluation.run != shown
    }
    own = [(_step(stored), stored.evaluation.episodes) for stored in evaluations if stored.evaluation.run == shown]
    if others := {run: each for run, each in others.items() if (_step(each), each.evaluation.episodes) not in own}:
        left_out = listed((f"--run {run} ({_summary(stored)})" for run, stored in others.items()), most=6)
        notes.append(
            f"Several runs have the same settings and the seed {evaluations[0].seed}, and are never pooled. The table "
            f"shows {shown}, and not {left_out}."
        )
    return [stored for stored in evaluations if stored.evaluation.run == shown]


def _latest(evaluations: Sequence[Stored], notes: list[str]) -> Stored:
    """The latest of a run's evaluations of one step, or an earlier one that has the same episodes and more."""

    def holds(whole: Stored, part: Stored) -> bool:
        return whole.protocol == part.protocol and {*part.evaluation.episodes} <= {*whole.evaluation.episodes}

    *earlier, shown = evaluations
    for stored in reversed(earlier):
        if holds(shown, stored):
            continue
        if holds(stored, shown):
            shown = stored
            continue
        unlike = "; ".join(differences(shown.protocol, stored.protocol).values()) or "other episodes or results"
        notes.append(
            f"Step {_step(shown)} of the seed {shown.seed} was evaluated more than once. The table shows the latest, "
            f"and not an earlier one in {stored.file} ({unlike})."
        )
    return shown


def _summary(stored: Stored) -> str:
    reference = factored_rows(stored.evaluation.episodes)[0]
    return f"{reference.successes}/{reference.trials} at step {_step(stored)} in {stored.file.parent}"


def _check_one_callback(evaluations: Sequence[Stored]) -> None:
    if len(names := {stored.evaluation.name or "" for stored in evaluations}) > 1:
        raise InputError(f"Several callbacks left records. Choose one with --name: {listed(map(repr, sorted(names)))}.")


def _check_alike(evaluations: Sequence[Stored]) -> None:
    protocols = [
        stored.protocol | {"the list of tasks": sorted({e.task for e in stored.evaluation.episodes})}
        for stored in evaluations
    ]
    for stored, protocol in zip(evaluations, protocols, strict=True):
        if unlike := differences(protocols[0], protocol):
            raise InputError(
                f"Different protocols are never pooled: {'; '.join(unlike.values())}, for seed {evaluations[0].seed} "
                f"in {evaluations[0].file} and seed {stored.seed} in {stored.file}. Report each alone, or compare "
                "them with --against."
            )
