"""Chooses the one evaluation of each training seed that a table shows. Steps and protocols are never pooled."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeVar

from lightning_vla_eval._arguments import InputError
from lightning_vla_eval.analysis.success import Seed, listed, sorted_seeds
from lightning_vla_eval.records.types import Evaluation, HeldOutScores, comparable, differences

_SPLITS_BY_PREFERENCE = ("test", "validation", "selection")
_Value = TypeVar("_Value")


@dataclass(frozen=True)
class Stored:
    """An evaluation, and the file that it was found in."""

    evaluation: Evaluation
    file: Path

    @property
    def seed(self) -> Seed:
        """The evaluation's training seed."""
        return self.evaluation.seed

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


@dataclass(frozen=True)
class Choice:
    """Which of the stored evaluations are wanted.

    Attributes:
        step: None is the latest step that every seed has; ``"last"`` is each seed's own latest.
        split: None is the test split where every seed has it, and else validation.
        name: a callback's name; ``""`` is the callback without one.
        run: a run's id.
    """

    step: int | Literal["last"] | None = None
    split: str | None = None
    name: str | None = None
    run: str | None = None


def narrow(runs: Runs, choice: Choice) -> Runs:
    """Keep the records of the callback and the run that were asked for."""
    for field, wanted in (("name", choice.name), ("run", choice.run)):
        if wanted is None:
            continue
        records = [*(stored.evaluation for stored in runs.evaluations), *runs.scores]
        known = sorted({getattr(record, field) or "" for record in records})
        if wanted not in known:
            raise InputError(f"No record has the {field} {wanted!r}. There are: {listed(map(repr, known))}.")
        runs = Runs(
            [stored for stored in runs.evaluations if (getattr(stored.evaluation, field) or "") == wanted],
            [record for record in runs.scores if (getattr(record, field) or "") == wanted],
        )
    return runs


def choose(evaluations: Sequence[Stored], choice: Choice, notes: list[str]) -> list[Stored]:
    """One evaluation for each seed, in the order of the seeds. What is passed over is added to ``notes``."""
    kept = _having(evaluations, "step", choice.step, _step) if isinstance(choice.step, int) else evaluations
    kept = _having(kept, "split", _best_split(kept) if choice.split is None else choice.split, _split)
    _check_one_callback(kept)
    kept = _latest_validations(kept, notes)
    _check_one_run_a_seed(kept)
    if choice.step == "last":
        latest = {seed: max(steps) for seed, steps in _by_seed(kept, _step).items()}
        kept = [stored for stored in kept if _step(stored) == latest[stored.seed]]
    else:
        kept = _having(kept, "step", _latest_shared_step(kept), _step)
    _check_alike(kept)
    by_seed = {stored.seed: stored for stored in kept}
    return [by_seed[seed] for seed in sorted_seeds(by_seed)]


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


def _latest_validations(evaluations: Sequence[Stored], notes: list[str]) -> list[Stored]:
    """Keep each file's latest run on the validation split: every ``Trainer.validate`` adds a run to the file."""
    latest = {(stored.file, stored.evaluation.training_seed): stored.evaluation.run for stored in evaluations}
    kept = []
    for stored in evaluations:
        run = latest[stored.file, stored.evaluation.training_seed]
        if stored.split != "validation" or stored.evaluation.run == run:
            kept.append(stored)
        else:
            other = stored.evaluation.run
            notes.append(f"{stored.file} holds several runs. The table shows the latest, not --run {other}.")
    return kept


def _check_one_callback(evaluations: Sequence[Stored]) -> None:
    if len(names := {stored.evaluation.name or "" for stored in evaluations}) > 1:
        raise InputError(f"Several callbacks left records. Choose one with --name: {listed(map(repr, sorted(names)))}.")


def _check_one_run_a_seed(evaluations: Sequence[Stored]) -> None:
    first: dict[Seed, Stored] = {}
    for stored in evaluations:
        other = first.setdefault(stored.seed, stored)
        if other.evaluation.run != stored.evaluation.run:
            raise InputError(
                f"Two runs have the training seed {stored.seed}: {other.evaluation.run} in {other.file} and "
                f"{stored.evaluation.run} in {stored.file}. They are never pooled: give one run's folder, choose "
                "with --run, or compare them with --against."
            )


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
