"""Scores a policy's samples with the torchmetrics classes: overall, by task, and with standard errors."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities.data import dim_zero_cat

from lightning_vla_eval._arguments import InputError
from lightning_vla_eval.evaluation.held_out import errors
from lightning_vla_eval.evaluation.held_out.errors import ErrorSums, as_chunks
from lightning_vla_eval.evaluation.held_out.examples import Labels, joined_labels
from lightning_vla_eval.evaluation.held_out.options import SAMPLED, WITH_STANDARD_ERROR, Scale, ScoreOptions
from lightning_vla_eval.metrics import EnergyScore, VelocityLoss
from lightning_vla_eval.metrics.functional.residuals import Scores, score_observations
from lightning_vla_eval.metrics.functional.scores import velocity_losses
from lightning_vla_eval.policy.batches import map_tensors
from lightning_vla_eval.records import HeldOutDetail

#: Past this many, tasks are more likely free text than tasks, and get no scores of their own.
MAX_TASKS = 200
_SHOWN_EXAMPLES = 4
#: What is kept of each example: its scores, its mean absolute error, and the magnitude of its target.
_COLUMNS = (*WITH_STANDARD_ERROR, "error", "size")
#: Batches are scored together up to this many sampled values: on one small batch, torch's overhead exceeds the maths.
MOST_HELD_VALUES = 2**20


@dataclass
class HeldOutResult:
    """The result of one pass over one loader.

    Attributes:
        scores: by name. Where examples have episodes, ``<name>_se`` is a score's standard error.
        by_task: the energy score, where there are several tasks.
        labels: of all the examples.
        shown: a few samples ``(N, S, H, A)`` and their targets ``(N, H, A)`` to draw, with NaN where masked.
        scale: what each dimension was divided by, or None.
        examples: how many were scored.
        non_finite: how many of them have an unmasked NaN or infinity in their samples, and how many in their target.
    """

    scores: dict[str, float]
    by_task: dict[str, float]
    labels: Labels
    shown: tuple[np.ndarray, np.ndarray]
    scale: list[float] | None
    examples: int
    non_finite: list[int]
    detail: HeldOutDetail


class Share(NamedTuple):
    """One rank's part of a pass.

    Attributes:
        rows: for each of ``_COLUMNS``, each example's values and then whether it counts.
        cells: those of :class:`ErrorSums`.
        states: those of every metric, and of the metrics inside it.
    """

    rows: dict[str, np.ndarray]
    labels: Labels
    cells: list[np.ndarray]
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
        self._rows: list[dict[str, Tensor]] = []
        self._non_finite: list[Tensor] = []
        self._labels: list[Labels] = []
        self._errors = ErrorSums()
        self._shown: tuple[np.ndarray, np.ndarray] | None = None

    def add(self, tensors: Sequence[Any], labels: Labels) -> None:
        """Take one batch: the samples, their target and its mask, and then any arguments of the velocity loss."""
        form = [None if each is None else (each.shape[1:], each.dtype) for each in tensors]
        if form != self._form or self._held_values > MOST_HELD_VALUES:
            self._flush()
        self._held.append(tensors)
        self._labels.append(labels)
        self._form, self._held_values = form, self._held_values + tensors[0].numel()
        self._shown = self._shown or _shown(*tensors[:3])

    def share(self) -> Share | None:
        """After the last batch, this rank's part of the result, or None where it had no batch."""
        self._flush()
        if self._shown is None:
            return None
        states = [map_tensors(Tensor.cpu, part.metric_state) for part in self._all_parts] if self._is_shared else []
        non_finite = torch.stack(self._non_finite).sum(dim=0).tolist()
        rows = {name: torch.cat([each[name] for each in self._rows]).cpu().numpy() for name in self._rows[0]}
        cells = [each.cpu().numpy() for each in self._errors.cells.values()]
        return Share(rows, joined_labels(self._labels), cells, self._shown, states, self._scale, non_finite)

    def result(self, shares: Sequence[Share | None], with_own: bool) -> HeldOutResult | None:
        """The result from every rank's share, or None where no example counts. ``with_own`` adds the user's metrics."""
        if not any(shares):
            return None
        rows, labels, cells, shown, states, scales, non_finite = zip(*filter(None, shares), strict=True)
        columns = {name: np.concatenate([each[name] for each in rows]) for name in rows[0]}
        if not columns["error"][:, -1].any():
            return None
        for part, *its_states in zip(self._all_parts, *states, strict=True) if self._is_shared else ():
            _join_states(part, its_states)
        names = [name for name in self._metrics if with_own or name not in self._options.metrics]
        scores = {name: _number(name, self._metrics[name].compute()) for name in names}
        joined = joined_labels(labels)
        finishes = {name: self._metrics[name].formula.finish for name in WITH_STANDARD_ERROR if name in columns}
        standard_errors, paired = errors.by_episode(joined.episodes, columns, finishes)
        scores |= {f"{name}_se": error for name, error in standard_errors.items()}
        detail = HeldOutDetail(
            **paired,
            **errors.by_dimension_and_step([*chain(*cells)]),
            by_phase=errors.by_phase(joined.episodes, joined.frames, columns["error"]) if joined.are_placed() else [],
        )
        by_task = errors.sums_by(
            (None if task is None else str(task) for task in joined.tasks), columns["energy_score"]
        )
        means = {task: float(total / count) for task, (total, count) in by_task.items() if count}
        means, counts = means if 1 < len(means) <= MAX_TASKS else {}, np.sum(non_finite, axis=0).tolist()
        return HeldOutResult(scores, means, joined, shown[0], scales[0], len(joined.keys), counts, detail)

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
        self._options.check_fit(target.shape[-1], self._scale)
        target = target.to(torch.promote_types(target.dtype, torch.float32))
        scale = torch.tensor(self._scale or [1] * target.shape[-1], dtype=torch.float32)
        scores = self._score(samples, target, mask, scale := scale.to(target.device, non_blocking=True))
        if velocities:  # they are in the model's space, to which the actions' scale does not apply
            scores["velocity_loss"] = velocity_losses(*velocities)
        for name, score in scores.items():
            self._metrics[name].update(score)
        sizes = (target if mask is None else target.where(mask, 0)).abs().flatten(1).sum(dim=1)
        counted, error = scores["energy_score"].counted, self._errors.add((samples - target[:, None]) / scale, mask)
        scores |= {"error": Scores(error, counted), "size": Scores(sizes, counted)}
        self._rows.append({name: _with_counts(scores[name]) for name in _COLUMNS if name in scores})

    def _score(self, samples: Tensor, target: Tensor, mask: Tensor | None, scale: Tensor) -> dict[str, Scores]:
        """Each example's scores by our metrics. Those over whole chunks share their residuals and distances."""
        formulas = [self._metrics[name].formula for name in SAMPLED]
        scores = dict(zip(SAMPLED, score_observations(formulas, samples, target, mask, scale), strict=True))
        for name, (steps, dimensions) in self._options.parts().items():
            # A target without a dimension of steps is one step.
            part: Any = (..., *[steps, *[slice(None)] * target.ndim][: target.ndim - 2], dimensions)
            inputs = samples[part], target[part], None if mask is None else mask[part], scale[dimensions]
            (scores[name],) = score_observations([self._metrics[name].formula], *inputs)
        return scores


def _with_counts(scores: Scores) -> Tensor:
    counted = (
        torch.ones_like(scores.values.reshape(len(scores.values), -1)[:, 0])
        if scores.counted is None
        else scores.counted
    )
    return torch.column_stack([scores.values, counted.to(scores.values)])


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


def _shown(samples: Tensor, target: Tensor, mask: Tensor | None) -> tuple[np.ndarray, np.ndarray]:
    """A few rows from across the batch, as ``(N, S, H, A)`` and ``(N, H, A)``."""
    rows = np.unique(np.linspace(0, len(target) - 1, _SHOWN_EXAMPLES).astype(int)).tolist()
    both = torch.cat([samples[rows].float(), target[rows, None].float()], dim=1)
    if mask is not None:
        both = both.where(mask[rows, None], math.nan)
    chunks = as_chunks(both, 2).cpu().numpy()
    return chunks[:, :-1], chunks[:, -1]
