"""A run's held-out curves: how well each ranks the checkpoints, and whether the policy is contracting."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy.stats import kendalltau, spearmanr

from lightning_vla_eval._arguments import InputError
from lightning_vla_eval.analysis.success import Seed, SuccessCounts, count_successes, sorted_seeds
from lightning_vla_eval.records import HeldOutScores
from lightning_vla_eval.records.types import Evaluation, comparable

#: The held-out metrics for which lower is meant to be better.
RANKED = ("energy_score", "velocity_loss", "action_mse", "reverse_kl")
LEAST_CHECKPOINTS = 3

# For the detection of a contraction.
_ENERGY = "val/energy_score"
#: The way that each curve goes in a contraction.
_DIRECTIONS = {_ENERGY: 1, "val/action_mse": -1, "val/sample_spread": -1}
_LEAST_POINTS = 5
_LEAST_CHANGE = 0.02
_LEAST_CHANGE_IN_JITTERS = 3.5
_TREND_LEVEL = 0.01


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
    """

    label: str
    seed: Seed
    steps: list[int]
    scores: dict[str, list[float]]
    success: dict[int, SuccessCounts]
    agreements: dict[str, Agreement]
    contraction: str | None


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
    """The curves of each run, callback and loader that has held-out scores at two steps or more.

    Args:
        seeds: what each run's training seed is called.
    """
    histories: dict[tuple[str, str | None, str], list[HeldOutScores]] = defaultdict(list)
    for record in sorted(_comparable_scores(scores), key=lambda record: record.step):
        for loader, part in _by_loader(record).items():
            histories[record.run, record.name, loader].append(part)
    played = defaultdict(list)
    for evaluation in evaluations:
        played[evaluation.run, evaluation.name].append(evaluation)
    histories = {key: history for key, history in histories.items() if len(history) > 1}
    seeds = {run: seeds[run] for run, _, _ in histories}
    found = []
    for (run, name, loader), history in histories.items():
        is_ambiguous = list(seeds.values()).count(seeds[run]) > 1
        seed = f"seed {seeds[run]}" if isinstance(seeds[run], int) else str(seeds[run])
        label = ", ".join(filter(None, (seed, f"run {run}" if is_ambiguous else "", name, loader)))
        found.append(_curves(label, seeds[run], history, played[run, name], reference))
    order = sorted_seeds(set(seeds.values()))
    return sorted(found, key=lambda curves: (order.index(curves.seed), curves.label))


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
    return parts


def _curves(
    label: str, seed: Seed, history: Sequence[HeldOutScores], evaluations: Sequence[Evaluation], reference: str
) -> Curves:
    steps = [record.step for record in history]
    keys = dict.fromkeys(key for record in history for key in record.scores)
    scores = {key.removeprefix("val/"): [record.scores.get(key, np.nan) for record in history] for key in keys}
    success = _success(evaluations, set(steps), reference)
    played, rates = np.isin(steps, list(success)), [row.successes / row.trials for row in success.values()]
    values = {metric: np.array(scores[metric])[played] for metric in RANKED if metric in scores}
    agreements = {
        metric: agreement(series, rates)
        for metric, series in values.items()
        if len(rates) >= LEAST_CHECKPOINTS and np.isfinite(series).any()
    }
    return Curves(label, seed, steps, scores, success, agreements, contraction(history))


def _success(evaluations: Sequence[Evaluation], steps: set[int], reference: str) -> dict[int, SuccessCounts]:
    """The reference condition's success at each step, under the protocol that covers the most of the steps."""
    by_protocol: dict[str, dict[int, SuccessCounts]] = defaultdict(dict)
    for each in sorted(evaluations, key=lambda each: (str(each.protocol.get("split")), each.step, each.made)):
        for row in count_successes((e for e in each.episodes if e.condition == reference), each.seed):
            if each.step in steps and row.trials:
                by_protocol[json.dumps(comparable(each.protocol), sort_keys=True)][each.step] = row
    return max(by_protocol.values(), key=len, default={})


def contraction(history: Sequence[HeldOutScores]) -> str | None:
    """A warning where a policy's samples are collapsing towards their mean, or else None.

    That is where action MSE is still falling while the energy score rises and the spread shrinks. ``history`` is one
    run's. Since the lowest energy score, over five passes or more, each of the three curves must show a steady trend
    that is large beside its own jitter.
    """
    ordered = sorted(history, key=lambda record: record.step)
    # With several validation loaders, each key ends in its loader's index.
    endings = {key.removeprefix(_ENERGY) for record in ordered for key in record.scores if key.startswith(_ENERGY)}
    return next(filter(None, (_in_loader(ordered, ending) for ending in sorted(endings))), None)


def _in_loader(history: Sequence[HeldOutScores], ending: str) -> str | None:
    """The warning of :func:`contraction` for the loader whose keys end in ``ending``."""
    values = np.array([[record.scores.get(key + ending, np.nan) for key in _DIRECTIONS] for record in history])
    usable = np.isfinite(values).all(axis=1)
    steps, values = np.array([record.step for record in history])[usable], values[usable]
    if len(steps) < _LEAST_POINTS or not usable[-1]:
        return None
    start = int(values[:, 0].argmin())
    if len(steps) - start < _LEAST_POINTS or (values[start] <= 0).any():
        return None
    relative = values / values[start]
    if not all(_rises(sign * curve, start) for sign, curve in zip(_DIRECTIONS.values(), relative.T, strict=True)):
        return None
    energy, mse, spread = abs(relative[-1] - 1)
    return (
        f"Contraction{' in ' + ending[1:] if ending else ''}: from step {steps[start]} to step {steps[-1]} action MSE "
        f"fell {mse:.0%} while the energy score rose {energy:.0%} and the sample spread shrank {spread:.0%}, so the "
        "policy is narrowing, and a lower MSE need not mean a better one."
    )


def _rises(curve: np.ndarray, start: int) -> bool:
    """Whether a curve rises from index ``start`` on, significantly and by more than its jitter."""
    since = curve[start:]
    # Second differences cancel a trend. For Gaussian noise, their median size is 1.65 standard deviations.
    jitter = np.median(abs(np.diff(curve, 2))) / 1.65
    # Medians at both ends, since the start was picked for being extreme.
    if np.median(since[-3:]) - np.median(since[:3]) < max(_LEAST_CHANGE, _LEAST_CHANGE_IN_JITTERS * jitter):
        return False
    # A stricter level for a longer run, which is tested more often and has more possible starts.
    level = _TREND_LEVEL * (_LEAST_POINTS / len(curve)) ** 2
    is_steady = kendalltau(range(len(since)), since, alternative="greater").pvalue < level
    return bool(is_steady and since[-1] >= np.median(since))
