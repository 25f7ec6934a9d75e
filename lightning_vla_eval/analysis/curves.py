"""A run's held-out curves: how they rank its checkpoints, and how well that agrees with success."""

import json
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from operator import attrgetter

import numpy as np
from numpy.typing import ArrayLike
from scipy.stats import spearmanr

from lightning_vla_eval._arguments import InputError
from lightning_vla_eval.analysis.ranking import ROBUST, Ranking, rank_checkpoints
from lightning_vla_eval.analysis.success import Seed, SuccessCounts, count_successes, sorted_seeds
from lightning_vla_eval.analysis.trends import contraction
from lightning_vla_eval.records import HeldOutDetail, HeldOutScores
from lightning_vla_eval.records.types import Evaluation, comparable

#: The held-out metrics for which lower is meant to be better.
RANKED = (ROBUST, "energy_score", "velocity_loss", "action_mse", "reverse_kl")
LEAST_CHECKPOINTS = 3


@dataclass(frozen=True)
class Agreement:
    """How well a held-out metric, for which lower is better, ranks checkpoints by their success rate.

    Attributes:
        rank_correlation: Spearman's, signed so that 1 is full agreement. None where either side is constant.
        rank_violation: for each checkpoint, the largest difference in success from one that the metric puts on the
            wrong side of it; then the mean. A tie in the metric counts against the worse of the two.
        pick: the index of the checkpoint with the lowest value.
        success_lost: the best success, minus the pick's.
    """

    rank_correlation: float | None
    rank_violation: float
    pick: int
    success_lost: float


@dataclass(frozen=True)
class Curves:
    """The held-out metrics and success rates over the steps of one run, for one callback and validation loader.

    Attributes:
        label: tells it from the report's other curves.
        scores: for each metric, a value at each of ``steps``, or NaN.
        success: the reference condition's row at those of the steps that have one, all under one protocol.
        agreements: for each metric, over the steps of ``success``. Empty where those are too few.
        contraction: the warning of :func:`contraction`, if there is one.
        ranking: of the steps that have a robust action error on the latest held-out data, if any do.
        details: of each of ``steps``.
        run: the run's id.
        comparable: the metrics of ``RANKED`` that every step has, be it as NaN. An older run lacks some at first.
    """

    label: str
    seed: Seed
    steps: list[int]
    scores: dict[str, list[float]]
    success: dict[int, SuccessCounts]
    agreements: dict[str, Agreement]
    contraction: str | None
    ranking: Ranking | None
    details: list[HeldOutDetail]
    run: str
    comparable: list[str]


def agreement(metric: ArrayLike, success: ArrayLike) -> Agreement:
    """Compare a metric with success, checkpoint by checkpoint. A NaN in the metric ranks last.

    Example:
        >>> agreement([3.0, 1.0, 2.0], [0.25, 0.5, 1.0])
        Agreement(rank_correlation=0.5, rank_violation=0.333..., pick=1, success_lost=0.5)
    """
    values, rates = np.asarray(metric, float), np.asarray(success, float)
    if values.ndim != 1 or values.shape != rates.shape or len(values) < 2:
        raise InputError(f"Expected two values or more, and a rate for each, got {values.shape} and {rates.shape}.")
    merit = -np.where(np.isfinite(values), values, np.inf)
    violations = [
        (abs(rates - rate) * ((own < merit) != (rate < rates))).max() for own, rate in zip(merit, rates, strict=True)
    ]
    varies = len(set(merit)) > 1 and len(set(rates)) > 1
    correlation = float(spearmanr(merit, rates).statistic) if varies else None
    pick = int(merit.argmax())
    return Agreement(correlation, float(np.mean(violations)), pick, float(rates.max() - rates[pick]))


def run_curves(
    scores: Sequence[HeldOutScores], evaluations: Sequence[Evaluation], reference: str, seeds: Mapping[str, Seed]
) -> list[Curves]:
    """The curves of each run, callback and loader that has held-out scores.

    Args:
        seeds: what each run's training seed is called.
    """
    histories: dict[tuple[str, str | None, str], list[HeldOutScores]] = defaultdict(list)
    unclear = runs_without_steps(scores)
    for record in sorted(
        _comparable_scores([each for each in scores if each.run not in unclear]), key=attrgetter("step")
    ):
        for loader, part in _by_loader(record).items():
            histories[record.run, record.name, loader].append(part)
    played = defaultdict(list)
    for evaluation in evaluations:
        played[evaluation.run, evaluation.name].append(evaluation)
    seeds = {run: seeds[run] for run, _, _ in histories}
    found = []
    for (run, name, loader), history in histories.items():
        is_ambiguous = list(seeds.values()).count(seeds[run]) > 1
        seed = f"seed {seeds[run]}" if isinstance(seeds[run], int) else str(seeds[run])
        label = ", ".join(filter(None, (seed, f"run {run}" if is_ambiguous else "", name, loader)))
        found.append(_curves(label, seeds[run], history, played[run, name], reference))
    order = sorted_seeds(set(seeds.values()))
    return sorted(found, key=lambda curves: (order.index(curves.seed), curves.label))


def runs_without_steps(scores: Sequence[HeldOutScores]) -> set[str]:
    """The runs of which several files were scored at step 0, which stands for unknown. They have no curves."""
    files = {(record.run, record.checkpoint) for record in scores if record.checkpoint and record.step == 0}
    return {run for run, count in Counter(run for run, _ in files).items() if count > 1}


def _comparable_scores(scores: Sequence[HeldOutScores]) -> list[HeldOutScores]:
    """For each run and callback, the latest scores of each step, in the scale and subset that cover the most steps."""
    groups: dict[object, dict[str, dict[int, HeldOutScores]]] = defaultdict(lambda: defaultdict(dict))
    for record in sorted(scores, key=lambda record: record.made):
        groups[record.run, record.name][json.dumps(record.protocol, sort_keys=True)][record.step] = record
    kept: list[HeldOutScores] = []
    for by_protocol in groups.values():
        of_format_1 = by_protocol.pop("{}", {})
        most = max(reversed(by_protocol.values()), key=len, default={})
        # A run that began in format 1 has kept its scale, which by default was the data's units.
        goes_on = any(
            "" in each.branch.ancestors or not any(each.protocol.get("action_scale", {}).values())
            for each in most.values()
        )
        kept += (of_format_1 | most if goes_on else max(most, of_format_1, key=len)).values()
    return kept


def _by_loader(record: HeldOutScores) -> dict[str, HeldOutScores]:
    """Split a record by validation loader, and drop the loader's name from its keys."""
    parts: dict[str, HeldOutScores] = {}
    for key, score in record.scores.items():
        metric, _, loader = key.removeprefix("val/").partition("/")
        if metric in (*RANKED, "sample_spread"):
            part = parts.setdefault(loader, HeldOutScores(*record.key, record.training_seed, {}))
            part.scores[f"val/{metric}"] = score
            part.by_loader[""] = record.by_loader.get(loader, HeldOutDetail())
    return parts


def _curves(
    label: str, seed: Seed, history: Sequence[HeldOutScores], evaluations: Sequence[Evaluation], reference: str
) -> Curves:
    steps = [record.step for record in history]
    keys = dict.fromkeys(key for record in history for key in record.scores)
    scores = {key.removeprefix("val/"): [record.scores.get(key, np.nan) for record in history] for key in keys}
    success = _success(evaluations, set(steps), reference)
    played, rates = np.isin(steps, list(success)), [row.successes / row.trials for row in success.values()]
    whole = [metric for metric in RANKED if all(f"val/{metric}" in record.scores for record in history)]
    values = {metric: np.array(scores[metric])[played] for metric in whole}
    agreements = {
        metric: agreement(series, rates)
        for metric, series in values.items()
        if len(rates) >= LEAST_CHECKPOINTS and np.isfinite(series).any()
    }
    # Steps from before the run had this score, or its present data, are unknown, and must not read as diverged.
    details = [record.by_loader[""] for record in history]
    ranked = [
        record
        for record, detail in zip(history, details, strict=True)
        if f"val/{ROBUST}" in record.scores and detail.examples == details[-1].examples
    ]
    ranking = rank_checkpoints(ranked) if ranked else None
    return Curves(
        label, seed, steps, scores, success, agreements, contraction(history), ranking, details, history[0].run, whole
    )


def _success(evaluations: Sequence[Evaluation], steps: set[int], reference: str) -> dict[int, SuccessCounts]:
    """The reference condition's success at each step, under the protocol that covers the most of the steps."""
    by_protocol: dict[str, dict[int, SuccessCounts]] = defaultdict(dict)
    for each in sorted(evaluations, key=lambda each: (str(each.protocol.get("split")), each.step, each.made)):
        for row in count_successes((e for e in each.episodes if e.condition == reference), each.seed):
            if each.step in steps and row.trials:
                by_protocol[json.dumps(comparable(each.protocol), sort_keys=True)][each.step] = row
    return max(by_protocol.values(), key=len, default={})
