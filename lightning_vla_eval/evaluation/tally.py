"""Sums examples' scores overall, by episode and by task, without making the host wait for each batch."""

import math
from collections.abc import Hashable, Mapping, Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_vla_eval.metrics.functional.residuals import Scores

_MOST_HELD = 16


class Labels(NamedTuple):
    """A batch's number of rows, and each row's episode and task where they are known."""

    rows: int
    episodes: Any
    tasks: Any


def as_list(labels: Any) -> list[Hashable]:
    """One label for each row, from a list, an array or a tensor. With a history, a row's last label counts."""
    if isinstance(labels, Tensor | np.ndarray):
        return labels.reshape(len(labels), -1)[:, -1].tolist()
    return list(labels)


class Tally:
    """``overall`` and each value of ``by_episode`` and ``by_task`` are ``(2, scores)``: totals, then counts."""

    def __init__(self, names: Sequence[str]) -> None:
        self.names = list(names)
        self.overall = np.zeros((2, len(names)))
        self.by_episode: dict[Hashable, np.ndarray] = {}
        self.by_task: dict[Hashable, np.ndarray] = {}
        self._held: list[tuple[Tensor, Sequence[Labels]]] = []

    def add(self, scores: Mapping[str, Scores], batches: Sequence[Labels]) -> None:
        """``scores`` has the rows of these batches, one after the other."""
        values = [scores[name].values for name in self.names]
        counts = [torch.ones_like(values[0]) if (c := scores[name].counted) is None else c for name in self.names]
        self._held.append((torch.stack([*values, *counts], dim=1).unflatten(1, (2, -1)), batches))
        if len(self._held) == _MOST_HELD:
            self.settle()

    def settle(self) -> None:
        """Call after the last batch."""
        for on_device, batches in self._held:
            rows = on_device.cpu().numpy()
            self.overall += rows.sum(axis=0)
            _add_rows(self.by_episode, rows, [(batch.rows, batch.episodes) for batch in batches])
            _add_rows(self.by_task, rows, [(batch.rows, batch.tasks) for batch in batches])
        self._held.clear()

    def merge(self, other: "Tally") -> None:
        self.overall += other.overall
        _add_to(self.by_episode, other.by_episode.items())
        _add_to(self.by_task, other.by_task.items())

    def mean(self, name: str, sums: np.ndarray | None = None) -> float:
        total, count = (self.overall if sums is None else sums)[:, self.names.index(name)].tolist()
        return total / count if count else math.nan

    def standard_error(self, name: str) -> float | None:
        """Of the mean, with each episode as one cluster: its frames are far from independent. It needs two."""
        totals, counts = np.reshape([sums[:, self.names.index(name)] for sums in self.by_episode.values()], (-1, 2)).T
        if (clusters := np.count_nonzero(counts)) < 2:
            return None
        residuals = totals - counts * self.mean(name)
        return float(np.sqrt(clusters / (clusters - 1) * np.square(residuals).sum()) / counts.sum())


def _add_rows(sums: dict[Hashable, np.ndarray], rows: np.ndarray, batches: Sequence[tuple[int, Any]]) -> None:
    """Add each row to its label's sums. ``batches`` gives each batch's size and labels, which may be None."""
    places: dict[Hashable, int] = {None: 0}
    columns = [labels for _, labels in batches]
    if all(labels is None for labels in columns):
        return
    if all(isinstance(labels, Tensor) and labels.shape[1:] == columns[0].shape[1:] for labels in columns):
        batches = [(len(rows), torch.cat(columns))]  # one wait for the device
    labels = (label for size, each in batches for label in ([None] * size if each is None else as_list(each)))
    groups = np.array([places.setdefault(label, len(places)) for label in labels], dtype=int)
    totals = np.stack([np.bincount(groups, column, len(places)) for column in rows.reshape(len(rows), -1).T], axis=1)
    _add_to(sums, islice(zip(places, totals.reshape(-1, *rows.shape[1:]), strict=True), 1, None))


def _add_to(sums: dict[Hashable, np.ndarray], additions: Any) -> None:
    for label, amount in additions:
        sums[label] = sums.get(label, 0) + amount
