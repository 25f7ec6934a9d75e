"""Sums up where a pass's error lies: by episode, by action dimension, by step of the chunk and by phase."""

import hashlib
import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_vla_eval.analysis.ranking import standard_error

PHASES = 5
#: Past this many, episodes share clusters, which keeps a record small. An interval stays valid.
_MOST_CLUSTERS = 200


def as_chunks(values: Tensor, leading: int) -> Tensor:
    """``(..., H, A)`` after the first ``leading`` dimensions. Actions without a dimension of steps are one step."""
    return values.reshape(*values.shape[:leading], values.shape[leading] if values.ndim > leading + 1 else 1, -1)


class ErrorSums:
    """Sums the samples' absolute errors, for each shape of chunk.

    Attributes:
        cells: by shape, ``(2, H, A)``: the sum over the examples of each value's mean error, and how many count.
    """

    def __init__(self) -> None:
        self.cells: dict[tuple[int, ...], Tensor] = {}

    def add(self, residuals: Tensor, mask: Tensor | None) -> Tensor:
        """Take ``(B, S, ...)`` residuals, and give each example's mean error."""
        errors = as_chunks(residuals.abs().mean(dim=1, dtype=torch.float32), 1)
        counts = torch.ones_like(errors) if mask is None else as_chunks(mask, 1).float()
        errors = errors.where(counts > 0, 0)
        sums = torch.stack([errors.sum(dim=0), counts.sum(dim=0)])
        self.cells[sums.shape] = self.cells.get(sums.shape, 0) + sums
        return errors.sum(dim=(1, 2)) / counts.sum(dim=(1, 2)).clamp_min(1)


def by_dimension_and_step(parts: Sequence[np.ndarray]) -> dict[str, Any]:
    """The mean errors from the ranks' ``cells``. There are none where the chunks differ in shape."""
    if len({part.shape for part in parts}) > 1:
        return {}
    sums = np.sum(parts, axis=0, dtype=float)
    return {"by_dimension": _means(*sums.sum(axis=1)), "by_step": _means(*sums.sum(axis=2))}


def by_phase(episodes: Sequence[Hashable], frames: Sequence[Any], errors: np.ndarray) -> list[float | None]:
    """The mean error in each fifth of an episode, over the episodes that have five examples or more.

    Args:
        errors: each example's mean error, and whether it counts.
    """
    groups, at = group_numbers(episodes)[1], np.array(frames, float)
    sizes, last = np.bincount(groups), np.zeros(groups.max() + 1)
    np.maximum.at(last, groups, at)
    # The last of n frames that are drawn at random lies about 1 / (n + 1) short of the end.
    lengths = (last + 1) * (1 + 1 / sizes.clip(1)) - 1
    phases = (PHASES * (at + 0.5) / lengths[groups]).astype(int).clip(0, PHASES - 1)
    kept = sizes[groups] >= PHASES
    return _means(*(np.bincount(phases[kept], column[kept], PHASES) for column in errors.T)) if kept.any() else []


def group_numbers(labels: Iterable[Hashable]) -> tuple[list[Hashable], np.ndarray]:
    """The distinct labels, in an order that does not depend on the rows', and each row's place among them."""
    distinct = sorted(set(labels := list(labels)), key=str)
    places = {label: place for place, label in enumerate(distinct)}
    return distinct, np.array([places[label] for label in labels])


def sums_by(labels: Iterable[Hashable], rows: np.ndarray) -> dict[Any, np.ndarray]:
    """The sum of each label's rows. Rows whose label is None are left out."""
    distinct, groups = group_numbers(labels)
    np.add.at(sums := np.zeros((len(distinct), *rows.shape[1:])), groups, rows)
    return {label: sums[place] for place, label in enumerate(distinct) if label is not None}


def by_episode(
    episodes: Sequence[Hashable], columns: Mapping[str, np.ndarray], finishes: Mapping[str, Callable[[Tensor], Tensor]]
) -> tuple[dict[str, float], dict[str, Any]]:
    """The scores' standard errors, and the fields of a ``HeldOutDetail`` that pair two passes.

    Args:
        columns: those of a ``Share``.
        finishes: each score's, from its ``Formula``.
    """
    names, groups = group_numbers(episodes)
    sums = {
        name: np.stack([np.bincount(groups, each) for each in column.T], axis=1) for name, column in columns.items()
    }
    counts = sums["size"][:, -1]
    identity = repr((names, counts.tolist(), f"{sums['size'][:, 0].sum():.4g}")).encode()
    fields: dict[str, Any] = {"examples": hashlib.sha256(identity).hexdigest()[:16]}
    if (kept := (counts > 0) & [name is not None for name in names]).sum() < 2:
        return {}, fields
    totals = {name: _linearised(sums[name][kept], finish) for name, finish in finishes.items()}
    clusters = np.arange(kept.sum()) % _MOST_CLUSTERS
    sizes = np.bincount(clusters, counts[kept])
    fields["counts"] = [*map(int, sizes)]
    fields["by_episode"] = {name: _means(np.bincount(clusters, each), sizes) for name, each in totals.items()}
    return {name: standard_error(each, sums[name][kept, -1]) for name, each in totals.items()}, fields


def _linearised(sums: np.ndarray, finish: Callable[[Tensor], Tensor]) -> np.ndarray:
    """A total for each episode, whose plain mean has the value of the score and, to first order, its error."""
    totals, counts = sums[:, :-1], sums[:, -1]
    means = totals.sum(axis=0) / counts.sum()

    def score(means: np.ndarray) -> float:
        return finish(torch.from_numpy(means)).item()

    # By differences, since autograd is off during an evaluation.
    steps = np.diag(1e-6 * np.where(means, means, 1))
    slopes = [(score(means + step) - score(means - step)) / (2 * step.sum()) for step in steps]
    return counts * score(means) + (totals - counts[:, None] * means) @ slopes


def _means(totals: np.ndarray, counts: np.ndarray) -> list[float | None]:
    pairs = zip(totals.tolist(), counts.tolist(), strict=True)
    return [float(f"{total / count:.7g}") if count and math.isfinite(total) else None for total, count in pairs]
