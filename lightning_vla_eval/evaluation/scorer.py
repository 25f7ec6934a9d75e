"""Scores several batches' samples in one go: on one small batch, the calls to torch cost more than the maths."""

from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_vla_eval.evaluation.breakdown import Breakdown
from lightning_vla_eval.evaluation.tally import Labels, Tally
from lightning_vla_eval.metrics.functional.squared_error import velocity_losses

_MOST_HELD_VALUES = 2**20


@dataclass(frozen=True)
class Sampled:
    """What a policy made of one batch.

    Attributes:
        chunks: the samples, their target and its mask.
        velocities: the velocity loss's arguments, where the policy has one.
    """

    chunks: tuple[Tensor, Tensor, Tensor | None]
    velocities: tuple[Tensor | None, ...]


class Scorer:
    def __init__(self, breakdown: Breakdown, tally: Tally) -> None:
        self._breakdown, self._tally = breakdown, tally
        self._held: list[list[Tensor | None]] = []
        self._labels: list[Labels] = []
        self._form: object = None
        self._values = 0

    def add(self, sampled: Sampled, labels: Labels) -> None:
        tensors = (*sampled.chunks, *sampled.velocities)
        form = [None if each is None else (each.shape[1:], each.dtype) for each in tensors]
        if form != self._form or self._values > _MOST_HELD_VALUES:
            self.flush()
        # Copied, as a compiled model may write its next result over this one.
        self._held.append([None if each is None else each.clone() for each in tensors])
        self._labels.append(labels)
        self._form, self._values = form, self._values + sampled.chunks[0].numel()

    def flush(self) -> None:
        """Call after the last batch."""
        if not self._held:
            return
        joined: list = [None if column[0] is None else torch.cat(column) for column in zip(*self._held, strict=True)]
        scores = self._breakdown.score(*joined[:3])
        if joined[3:]:
            scores["velocity_loss"] = velocity_losses(*joined[3:])
        self._tally.add(scores, self._labels)
        self._held, self._labels, self._values = [], [], 0
