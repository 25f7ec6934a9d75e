"""Scores a policy's samples with the torchmetrics classes: overall, by task, and with standard errors."""

import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchmetrics import Metric

from lightning_vla_eval._arguments import InputError, check_count, check_name
from lightning_vla_eval.evaluation.distributed import DistributedContext
from lightning_vla_eval.evaluation.held_out.examples import as_list
from lightning_vla_eval.metrics import ActionMSE, EnergyScore, ReverseKL, SampleSpread, VelocityLoss
from lightning_vla_eval.metrics.functional.scores import Scores, score_observations, velocity_losses
from lightning_vla_eval.policy.protocol import Policy

MAX_SAMPLES = 4096
#: Past this many, tasks are more likely free text than tasks, and get no scores of their own.
MAX_TASKS = 200
SAMPLED = {"energy_score": EnergyScore, "action_mse": ActionMSE, "reverse_kl": ReverseKL, "sample_spread": SampleSpread}
_WITH_STANDARD_ERROR = ("energy_score", "action_mse", "velocity_loss")
_SHOWN_EXAMPLES = 4
#: Batches are scored together up to this many sampled values: on one small batch, torch's overhead exceeds the maths.
_MOST_HELD_VALUES = 2**20


@dataclass(frozen=True)
class ScoreOptions:
    """How held-out samples are scored. :class:`Evaluator` describes each field, under the name of its argument."""

    num_samples: int = 8
    action_scale: Any = None
    action_groups: Mapping[str, Sequence[int]] = field(default_factory=dict)
    executed: int | None = None
    metrics: Mapping[str, Metric] = field(default_factory=dict)

    def __post_init__(self) -> None:
        check_count("num_samples", self.num_samples, minimum=2)
        if self.num_samples > MAX_SAMPLES:
            raise InputError(f"num_samples must be at most {MAX_SAMPLES}, got {self.num_samples}.")
        if (scale := self.action_scale) is not None and not (isinstance(scale, str) and scale == "std"):
            if isinstance(scale, str) or not isinstance(scale, Iterable):
                raise TypeError(f"action_scale must be 'std' or one number for each dimension, got {scale!r}.")
            object.__setattr__(self, "action_scale", tuple(map(float, scale)))
            if not all(0 < value < math.inf for value in self.action_scale):
                raise InputError(f"Each value of action_scale must be positive and finite, got {self.action_scale}.")
        for name, dimensions in self.action_groups.items():
            check_name("A group's name", name)
            if not isinstance(dimensions, Sequence) or not dimensions:
                raise InputError(f"The group {name!r} must be a list of action dimensions, got {dimensions!r}.")
            for dimension in dimensions:
                check_count(f"A dimension of the group {name!r}", dimension, minimum=0)
        if self.executed is not None:
            check_count("executed", self.executed)
        taken = {*SAMPLED, *_WITH_STANDARD_ERROR, *(f"{name}_se" for name in _WITH_STANDARD_ERROR)}
        for name, metric in self.metrics.items():
            check_name("A metric's name", name)
            if not isinstance(metric, Metric):
                raise TypeError(f"metrics[{name!r}] must be an instance of torchmetrics.Metric, got {metric!r}.")
            if name in taken or name in ("energy_score_executed", "sampled_chunks", "seconds"):
                raise InputError(f"val/{name} is logged already. Give your metric another name.")

    def check_fit(self, size: int) -> None:
        """Refuse a scale or a group that does not fit actions of this size."""
        if self.action_scale is not None and len(self.action_scale) != size:
            raise InputError(f"Actions have {size} dimensions, but action_scale has {len(self.action_scale)} values.")
        for name, group in self.action_groups.items():
            if max(group) >= size:
                raise InputError(f"Actions have dimensions 0 to {size - 1}, but the group {name!r} names {max(group)}.")

    def parts(self) -> dict[str, tuple[slice, Any]]:
        """The steps and the dimensions of each part of a chunk that gets an energy score of its own, by its name."""
        parts = {
            f"by_group/energy_score/{name}": (slice(None), list(each)) for name, each in self.action_groups.items()
        }
        return ({"energy_score_executed": (slice(self.executed), slice(None))} if self.executed else {}) | parts

    def names(self, policy: Policy) -> list[str]:
        """The scores that a pass gives for this policy, whatever the data."""
        return [*SAMPLED, *self.parts(), *(["velocity_loss"] if hasattr(policy, "velocities") else []), *self.metrics]


@dataclass
class HeldOutResult:
    """The result of one pass over one loader.

    Attributes:
        scores: by name. Where examples have episodes, ``<name>_se`` is a score's standard error.
        by_task: the energy score, where there are several tasks.
        episodes: those that the examples come from.
        shown: a few samples ``(N, S, H, A)`` and their targets ``(N, H, A)`` to draw, with NaN where masked.
    """

    scores: dict[str, float]
    by_task: dict[str, float]
    episodes: set[Hashable]
    shown: tuple[np.ndarray, np.ndarray]


class Scorer:
    """Feeds one pass's batches to the metrics, without making the host wait for the device at each.

    Args:
        names: the scores to give, from ``options.names``.
    """

    def __init__(
        self, options: ScoreOptions, names: list[str], device: torch.device, ranks: DistributedContext
    ) -> None:
        makers: dict[str, Any] = {**SAMPLED, "velocity_loss": VelocityLoss}
        makers |= {name: metric.clone for name, metric in options.metrics.items()}
        self._options, self._metrics = options, {name: makers.get(name, EnergyScore)().to(device) for name in names}
        for name in options.metrics:
            self._metrics[name].reset()
        for metric in (part for each in self._metrics.values() for part in each.modules() if isinstance(part, Metric)):
            # States are joined over the evaluation's own ranks, which need not be all of the process group's.
            metric.distributed_available_fn, metric.dist_sync_fn = lambda: ranks.size > 1, partial(_all_gather, ranks)
        self._held: list[Sequence[Tensor | None]] = []
        self._form, self._held_values = list[Any](), 0
        self._rows: list[Tensor] = []
        self._labels: list[tuple[int, Any, Any]] = []
        self._shown: tuple[np.ndarray, np.ndarray] | None = None

    def add(self, tensors: Sequence[Any], episodes: Any, tasks: Any) -> None:
        """Take one batch: the samples, their target and its mask, and then any arguments of the velocity loss."""
        form = [None if each is None else (each.shape[1:], each.dtype) for each in tensors]
        if form != self._form or self._held_values > _MOST_HELD_VALUES:
            self._flush()
        self._held.append(tensors)
        self._labels.append((len(tensors[0]), _owned(episodes), _owned(tasks)))
        self._form, self._held_values = form, self._held_values + tensors[0].numel()
        self._shown = self._shown or _shown(*tensors[:3])

    def share(self) -> tuple[Any, ...]:
        """After the last batch, this rank's part of what :meth:`result` needs."""
        self._flush()
        rows = torch.cat(self._rows).cpu().numpy() if self._rows else np.zeros((0, len(_WITH_STANDARD_ERROR), 2))
        episodes, tasks = (_joined_labels([(batch[0], batch[column]) for batch in self._labels]) for column in (1, 2))
        return rows, episodes, [None if task is None else str(task) for task in tasks], self._shown

    def result(self, shares: Sequence[tuple[Any, ...]]) -> HeldOutResult | None:
        """The whole result from every rank's share, or None where no example counts. Every rank must call it."""
        rows, episodes, tasks, shown = zip(*shares, strict=True)
        if not (table := np.concatenate(rows))[:, 0, 1].any():
            return None
        scores = {name: _number(name, metric.compute()) for name, metric in self._metrics.items()}
        by_episode, by_task = _sums_by(chain(*episodes), table), _sums_by(chain(*tasks), table[:, 0])
        clusters = np.reshape([*by_episode.values()], (-1, *table.shape[1:]))
        for name, (totals, counts) in zip(_WITH_STANDARD_ERROR, clusters.transpose(1, 2, 0), strict=True):
            if (number := np.count_nonzero(counts)) > 1:
                # Each episode is one cluster: its frames are far from independent.
                residuals = totals - counts * totals.sum() / counts.sum()
                scores[f"{name}_se"] = float(np.sqrt(number / (number - 1) * np.square(residuals).sum()) / counts.sum())
        means = {task: float(total / count) for task, (total, count) in sorted(by_task.items()) if count}
        return HeldOutResult(
            scores, means if 1 < len(means) <= MAX_TASKS else {}, set(by_episode), next(filter(None, shown))
        )

    def _flush(self) -> None:
        if not self._held:
            return
        joined: list = [None if column[0] is None else torch.cat(column) for column in zip(*self._held, strict=True)]
        (samples, target, mask), self._held, self._held_values = joined[:3], [], 0
        for name in self._options.metrics:
            copies = [each.to(torch.promote_types(each.dtype, torch.float32), copy=True) for each in (samples, target)]
            self._metrics[name].update(*copies, torch.ones_like(target).bool() if mask is None else mask.clone())
        scores = self._score(samples, target, mask)
        if joined[3:]:
            scores["velocity_loss"] = velocity_losses(*joined[3:])
        for name, each in scores.items():
            self._metrics[name].update(each)
        # For each example and each score with a standard error: its value, and whether it counts.
        rows = scores["energy_score"].values.new_zeros(len(target), len(_WITH_STANDARD_ERROR), 2)
        for column, each in enumerate(scores[name] for name in _WITH_STANDARD_ERROR if name in scores):
            rows[:, column, 0], rows[:, column, 1] = each.values, 1 if each.counted is None else each.counted
        self._rows.append(rows)

    def _score(self, samples: Tensor, target: Tensor, mask: Tensor | None) -> dict[str, Scores]:
        """Each example's scores by our metrics. Those over whole chunks share their residuals and distances."""
        self._options.check_fit(target.shape[-1])
        if self._options.action_scale is not None:
            scale = torch.tensor(self._options.action_scale, dtype=torch.float32).to(target.device, non_blocking=True)
            samples, target = samples / scale, target / scale
        formulas = [self._metrics[name].formula for name in SAMPLED]
        scores = dict(zip(SAMPLED, score_observations(formulas, samples, target, mask), strict=True))
        for name, (steps, dimensions) in self._options.parts().items():
            # A target without a dimension of steps is one step.
            part: Any = (..., *[steps, *[slice(None)] * target.ndim][: target.ndim - 2], dimensions)
            inputs = samples[part], target[part], None if mask is None else mask[part]
            (scores[name],) = score_observations([self._metrics[name].formula], *inputs)
        return scores


def _all_gather(ranks: DistributedContext, state: Tensor, group: Any = None) -> list[Tensor]:
    return [each.to(state.device) for each in ranks.gather(state.cpu)]


def _number(name: str, value: Any) -> float:
    if not isinstance(value, Tensor | float | int) or torch.as_tensor(value).numel() != 1:
        raise InputError(f"metrics[{name!r}].compute() must return one number, got {value!r}.")
    return float(value)


def _owned(labels: Any) -> Any:
    return labels.clone() if isinstance(labels, Tensor) else labels  # a worker's tensor holds a file handle


def _joined_labels(batches: Sequence[tuple[int, Any]]) -> list[Hashable]:
    """One label for each row, from each batch's size and labels, which may be None."""
    if batches and all(isinstance(each, Tensor) and each.shape[1:] == batches[0][1].shape[1:] for _, each in batches):
        return as_list(torch.cat([labels for _, labels in batches]))  # one wait for the device
    return [label for size, labels in batches for label in ([None] * size if labels is None else as_list(labels))]


def _sums_by(labels: Iterable[Hashable], rows: np.ndarray) -> dict[Any, np.ndarray]:
    """The sum of each label's rows. Rows whose label is None are left out."""
    places: dict[Hashable, int] = {None: 0}
    groups = [places.setdefault(label, len(places)) for label in labels]
    np.add.at(sums := np.zeros((len(places), *rows.shape[1:])), groups, rows)
    return {label: sums[place] for label, place in places.items() if place}


def _shown(samples: Tensor, target: Tensor, mask: Tensor | None) -> tuple[np.ndarray, np.ndarray]:
    """A few rows from across the batch, as ``(N, S, H, A)`` and ``(N, H, A)``."""
    rows = np.unique(np.linspace(0, len(target) - 1, _SHOWN_EXAMPLES).astype(int)).tolist()
    both = torch.cat([samples[rows].float(), target[rows, None].float()], dim=1)
    if mask is not None:
        both = both.where(mask[rows, None], math.nan)
    chunks = both.reshape(*both.shape[:2], target.shape[1] if target.ndim > 2 else 1, -1).cpu().numpy()
    return chunks[:, :-1], chunks[:, -1]
