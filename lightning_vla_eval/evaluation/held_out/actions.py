"""Statistics of each dimension of the demonstrated actions, and the scale that they give it in the scores."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_vla_eval.metrics.functional.residuals import full_mask

#: A standard deviation up to this share of a dimension's magnitude is rounding, or the jitter of an idle joint.
_JITTER = 1 / 2000
#: So is one up to this share of the widest dimension, or of 1 if that is less: a dimension at 0 has no magnitude.
_ROUNDING = 1e-5
#: No scale is below this share of the range: a gripper that closes once in the whole subset has almost no variance.
_LEAST_SHARE_OF_RANGE = 1 / 20
_MOST_HELD_VALUES = 2**20


class ActionStats(NamedTuple):
    """Of the finite, unmasked values of each action dimension. All have shape ``(A,)``."""

    counts: np.ndarray
    mean: np.ndarray
    variance: np.ndarray
    low: np.ndarray
    high: np.ndarray

    def scale(self) -> list[float]:
        """Each dimension's standard deviation. One that is as good as constant gets a wide scale, and drowns none."""
        deviation, magnitude = np.sqrt(self.variance), abs(self.mean)
        widest = deviation.max(initial=0)
        # Around 0, rounding shows only beside other dimensions. Anything larger may be a real motion in a small unit.
        is_constant = deviation <= np.maximum(_JITTER * magnitude, _ROUNDING * min(widest, 1))
        varying = np.maximum(deviation, _LEAST_SHARE_OF_RANGE * (self.high - self.low))
        scale = np.where(is_constant, np.maximum(magnitude, max(widest, 1)), varying)
        return [float(f"{value:.7g}") for value in scale]  # the last bits depend on the batches and the ranks


class ActionCollector:
    """Sums up a pass's actions, without making the host wait for the device at each batch."""

    def __init__(self) -> None:
        self._held: list[Tensor] = []
        self._held_values, self._parts = 0, list[ActionStats]()

    def add(self, actions: Tensor, mask: Tensor | None, rows: list[int] | None) -> None:
        """Take these rows of a batch, or with None all."""
        values = actions.detach().to(torch.promote_types(actions.dtype, torch.float32), copy=True)
        values = values if mask is None else values.where(full_mask(mask, values), math.nan)
        if self._held and (self._held_values > _MOST_HELD_VALUES or values.shape[-1] != self._held[0].shape[-1]):
            self.parts()
        self._held.append((values if rows is None else values[rows]).flatten(0, -2))
        self._held_values += self._held[-1].numel()

    def parts(self) -> list[ActionStats]:
        """The statistics of all that was added, in parts for :func:`join_stats`."""
        if self._held:
            values = torch.cat(self._held).cpu().numpy().T.astype(np.float64, order="C")
            counted = np.isfinite(values)
            low, high = values.min(1, where=counted, initial=np.inf), values.max(1, where=counted, initial=-np.inf)
            self._parts.append(ActionStats(*_pooled(counted, np.where(counted, values, 0), 0), low, high))
            self._held, self._held_values = [], 0
        return self._parts


def join_stats(parts: Iterable[ActionStats]) -> dict[int, ActionStats]:
    """The statistics of all parts together, for each size of action among them."""
    by_size: dict[int, list[ActionStats]] = {}
    for part in parts:
        by_size.setdefault(len(part.mean), []).append(part)
    columns = {size: np.stack(group, axis=-1) for size, group in by_size.items()}
    return {size: ActionStats(*_pooled(*each[:3]), each[3].min(1), each[4].max(1)) for size, each in columns.items()}


def _pooled(
    counts: np.ndarray, means: np.ndarray, variances: np.ndarray | float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The count, mean and variance of each row's groups together."""
    total = counts.sum(axis=1)
    mean = (counts * means).sum(axis=1) / np.maximum(total, 1)
    return total, mean, (counts * (variances + (means - mean[:, None]) ** 2)).sum(axis=1) / np.maximum(total, 1)
