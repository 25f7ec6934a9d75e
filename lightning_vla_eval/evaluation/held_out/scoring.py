"""Scores a policy's samples with the torchmetrics classes: overall, by task, and with standard errors."""

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities.data import dim_zero_cat

from lightning_vla_eval._arguments import InputError
from lightning_vla_eval.evaluation.held_out.examples import as_list
from lightning_vla_eval.evaluation.held_out.options import SAMPLED, WITH_STANDARD_ERROR, Scale, ScoreOptions
from lightning_vla_eval.metrics import EnergyScore, VelocityLoss
from lightning_vla_eval.metrics.functional.residuals import Scores, score_observations
from lightning_vla_eval.metrics.functional.scores import velocity_losses
from lightning_vla_eval.policy.batches import map_tensors

#: Past this many, tasks are more likely free text than tasks, and get no scores of their own.
MAX_TASKS = 200
_SHOWN_EXAMPLES = 4
#: Batches are scored together up to this many sampled values: on one small batch, torch's overhead exceeds the maths.
_MOST_HELD_VALUES = 2**20


@dataclass
class HeldOutResult:
    """The result of one pass over one loader.

    Attributes:
        scores: by name. Where examples have episodes, ``<name>_se`` is a score's standard error.
        by_task: the energy score, where there are several tasks.
        episodes: those that the examples come from.
        shown: a few samples ``(N, S, H, A)`` and their targets ``(N, H, A)`` to draw, with NaN where masked.
        scale: what each dimension was divided by, or None.
        examples: how many were scored.
        non_finite: how many of them have an unmasked NaN or infinity in their samples, and how many in their target.
    """

    scores: dict[str, float]
    by_task: dict[str, float]
    episodes: set[Hashable]
    shown: tuple[np.ndarray, np.ndarray]
    scale: list[float] | None
    examples: int
    non_finite: list[int]


class Share(NamedTuple):
    """One rank's part of a pass.

    Attributes:
        rows: for each example and each score with a standard error, its value and whether it counts.
        episodes, tasks: each example's, or None.
        states: those of every metric, and of the metrics inside it.
    """

    rows: np.ndarray
    episodes: list[Hashable]
    tasks: list[str | None]
    shown: tuple[np.ndarray, np.ndarray]
    states: list[dict[str, Any]]
    scale: list[float] | None
    non_finite: list[int]


class Scorer:
    """Feeds one pass's batches to the metrics, without making the host wait for the device at each.

    Args:
        names: the scores to give, from ``options.names``.
        is_shared: whether other ranks score a part of the data.
        scale_of: gives the scale for actions of a size. Samples wait while that is ``"std"``, at most until ``share``.
    """

    def __init__(
        self,
        options: ScoreOptions,
        names: list[str],
        device: torch.device,
        is_shared: bool,
        scale_of: Callable[[int], Scale],
    ) -> None:
        makers: dict[str, Any] = {**SAMPLED, "velocity_loss": VelocityLoss}
        makers |= {name: metric.clone for name, metric in options.metrics.items()}
        self._options, self._metrics = options, {name: makers.get(name, EnergyScore)().to(device) for name in names}
        for name in options.metrics:
            self._metrics[name].reset()
        self._all_parts, self._is_shared = [part for each in self._metrics.values() for part in _parts(each)], is_shared
        for part in self._all_parts:
            part.distributed_available_fn = lambda: False  # `result` joins the ranks' states
        self._held: list[Sequence[Tensor | None]] = []
        self._form, self._held_values = list[Any](), 0
        self._waiting: list[list[Any]] = []
        self._scale_of = scale_of
        self._scale: list[float] | None = None
        self._rows: list[Tensor] = []
        self._non_finite: list[Tensor] = []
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

    def share(self) -> Share | None:
        """After the last batch, this rank's part of the result, or None where it had no batch."""
        self._flush()
        if self._shown is None:
            return None
        episodes, tasks = (_joined_labels([(batch[0], batch[column]) for batch in self._labels]) for column in (1, 2))
        names = [None if task is None else str(task) for task in tasks]
        states = [map_tensors(Tensor.cpu, part.metric_state) for part in self._all_parts] if self._is_shared else []
        non_finite = torch.stack(self._non_finite).sum(dim=0).tolist()
        return Share(torch.cat(self._rows).cpu().numpy(), episodes, names, self._shown, states, self._scale, non_finite)

    def result(self, shares: Sequence[Share | None], with_own: bool) -> HeldOutResult | None:
        """The result from every rank's share, or None where no example counts. ``with_own`` adds the user's metrics."""
        if not any(shares):
            return None
        rows, episodes, tasks, shown, states, scales, non_finite = zip(*filter(None, shares), strict=True)
        if not (table := np.concatenate(rows))[:, 0, 1].any():
            return None
        for part, *its_states in zip(self._all_parts, *states, strict=True) if self._is_shared else ():
            _join_states(part, its_states)
        names = [name for name in self._metrics if with_own or name not in self._options.metrics]
        scores = {name: _number(name, self._metrics[name].compute()) for name in names}
        by_episode, by_task = _sums_by(chain(*episodes), table), _sums_by(chain(*tasks), table[:, 0])
        clusters = np.reshape([*by_episode.values()], (-1, *table.shape[1:]))
        for name, (totals, counts) in zip(WITH_STANDARD_ERROR, clusters.transpose(1, 2, 0), strict=True):
            if (number := np.count_nonzero(counts)) > 1:
                # Each episode is one cluster: its frames are far from independent.
                residuals = totals - counts * totals.sum() / counts.sum()
                scores[f"{name}_se"] = float(np.sqrt(number / (number - 1) * np.square(residuals).sum()) / counts.sum())
        means = {task: float(total / count) for task, (total, count) in sorted(by_task.items()) if count}
        means, counts = means if 1 < len(means) <= MAX_TASKS else {}, np.sum(non_finite, axis=0).tolist()
        return HeldOutResult(scores, means, set(by_episode), shown[0], scales[0], len(table), counts)

    def _flush(self) -> None:
        """Join the held batches into a block, and score the blocks whose scale is known."""
        if self._held:
            columns: Iterable[Any] = zip(*self._held, strict=True)
            self._waiting.append([None if column[0] is None else torch.cat(column) for column in columns])
            self._held, self._held_values = [], 0
        while self._waiting and not isinstance(scale := self._scale_of(self._waiting[0][1].shape[-1]), str):
            self._scale = None if scale is None else list(map(float, scale))
            self._update(*self._waiting.pop(0))

    def _update(self, samples: Tensor, target: Tensor, mask: Tensor | None, *velocities: Tensor) -> None:
        self._non_finite.append(torch.stack([_count_non_finite(each, mask) for each in (samples, target[:, None])]))
        for name in self._options.metrics:
            copies = [each.to(torch.promote_types(each.dtype, torch.float32), copy=True) for each in (samples, target)]
            self._metrics[name].update(*copies, torch.ones_like(target).bool() if mask is None else mask.clone())
        scores = self._score(samples, target, mask)
        if velocities:  # they are in the model's space, to which the actions' scale does not apply
            scores["velocity_loss"] = velocity_losses(*velocities)
        for name, each in scores.items():
            self._metrics[name].update(each)
        rows = scores["energy_score"].values.new_zeros(len(target), len(WITH_STANDARD_ERROR), 2)
        for column, each in enumerate(scores[name] for name in WITH_STANDARD_ERROR if name in scores):
            rows[:, column, 0], rows[:, column, 1] = each.values, 1 if each.counted is None else each.counted
        self._rows.append(rows)

    def _score(self, samples: Tensor, target: Tensor, mask: Tensor | None) -> dict[str, Scores]:
        """Each example's scores by our metrics. Those over whole chunks share their residuals and distances."""
        self._options.check_fit(target.shape[-1], self._scale)
        if self._scale is not None:
            scale = torch.tensor(self._scale, dtype=torch.float32).to(target.device, non_blocking=True)
            # The difference comes first, so that an offset such as 2,048 servo ticks costs no precision.
            target = target.to(torch.promote_types(target.dtype, torch.float32))
            samples, target = (samples - target[:, None]) / scale, torch.zeros_like(target)
        formulas = [self._metrics[name].formula for name in SAMPLED]
        scores = dict(zip(SAMPLED, score_observations(formulas, samples, target, mask), strict=True))
        for name, (steps, dimensions) in self._options.parts().items():
            # A target without a dimension of steps is one step.
            part: Any = (..., *[steps, *[slice(None)] * target.ndim][: target.ndim - 2], dimensions)
            inputs = samples[part], target[part], None if mask is None else mask[part]
            (scores[name],) = score_observations([self._metrics[name].formula], *inputs)
        return scores


def _count_non_finite(chunks: Tensor, mask: Tensor | None) -> Tensor:
    """The number of rows of ``(B, S, ...)`` with a NaN or an infinity that is not masked."""
    zero_or_nan = (chunks * 0).sum(dim=1)  # several times as fast as isfinite
    return (zero_or_nan if mask is None else zero_or_nan.where(mask, 0)).flatten(1).sum(dim=1).isnan().sum()


def _parts(metric: Metric) -> list[Metric]:
    return [part for part in metric.modules() if isinstance(part, Metric)]


def _join_states(metric: Metric, states: Sequence[dict[str, Any]]) -> None:
    """Give a metric the states of all ranks that had data. Its own sync would wait for ranks that have none."""
    for name, reduce in metric._reductions.items():
        values = map_tensors(lambda value: value.to(metric.device), [state[name] for state in states])
        if isinstance(values[0], list):
            setattr(metric, name, [*chain(*values)])
        else:
            parts = values if reduce is dim_zero_cat else torch.stack(values)
            setattr(metric, name, reduce(parts) if callable(reduce) else parts)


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
