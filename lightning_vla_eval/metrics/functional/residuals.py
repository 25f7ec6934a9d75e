"""The one computation under every metric: residuals (sample minus target) and the distances between them."""

from __future__ import annotations  # or those of the inner function would be evaluated at each call

import math
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple, cast

import torch
from torch import Tensor

from lightning_vla_eval._arguments import InputError

# Values in one block of work. On a CPU a block should stay in the cache; on a GPU it only bounds the memory.
_CPU_BLOCK, _DEVICE_BLOCK = 2**20, 2**25
_UP_TO_SINGLE = (torch.float16, torch.bfloat16, torch.float32)
#: Distances are summed in strips of this many samples, so that the whole matrix is never held.
_STRIP = 32


class Scores(NamedTuple):
    """Each observation's value or values, which are 0 where it does not count, and whether it does: None if all do."""

    values: Tensor
    counted: Tensor | None

    def number(self) -> Tensor | int:
        """How many observations count."""
        return self.values.shape[0] if self.counted is None else self.counted.sum()

    def mean(self, like: Tensor, finish: Callable[[Tensor], Tensor] = torch.positive) -> Tensor:
        """``finish`` of the mean, on the device of ``like`` and in at least single precision."""
        mean = finish(self.values.sum(dim=0) / self.number())
        return mean.to(like.device, torch.float64 if like.dtype == torch.float64 else torch.float32)


class Residuals:
    """The residuals of a block of observations. What several metrics need of them is computed once.

    Residuals carry no offset, such as 2,048 servo ticks. Products are in float64, which autocast and TF32 leave alone.

    Attributes:
        values: ``(B, S, D)``, with masked values at 0. ``points`` is the same in float64.
        sizes: each observation's number of unmasked values; without a mask, a plain number.
    """

    def __init__(
        self, values: Tensor, target: Tensor, mask: Tensor | None, sizes: Tensor | int, steps: int, all_pairs: bool
    ) -> None:
        self.values, self.points, self.sizes, self.draws = values, values.double(), sizes, values.shape[1]
        self._target, self._mask, self._steps = target, mask, steps
        self._in_strips = self.draws > _STRIP and not all_pairs

    def lengths(self, values: Tensor) -> Tensor:
        """The norms of ``(B, S, N)`` values over the root of each observation's size, as ``(B, S)``."""
        return root((values.square().sum(dim=2).T / self.sizes).T)

    def motions(self) -> Tensor:
        """How far the target, and then each sample, strays from its mean along a fitted parabola: ``(B, 1 + S)``.

        The fit leaves out most of what is only jitter.
        """
        target = self._target if self._mask is None else self._target.where(self._mask, 0)
        chunks = torch.cat([target, self.points + target], dim=1)
        chunks = chunks.view(len(chunks), 1 + self.draws, self._steps, chunks.shape[2] // self._steps)
        time = torch.linspace(-1, 1, self._steps, dtype=chunks.dtype, device=chunks.device)[:, None]
        counted = torch.ones_like(time) if self._mask is None else self._mask.reshape_as(chunks[:, :1]).to(time)
        basis: list[Tensor] = []
        for power in range(3):  # Gram-Schmidt, over the steps that count
            vector = counted * time**power
            for earlier in basis:
                vector = vector - earlier * (vector * earlier).sum(dim=-2, keepdim=True)
            norm = vector.norm(dim=-2, keepdim=True)
            basis.append(torch.where(norm > 1e-10, vector / norm, 0))
        return self.lengths(torch.cat([(chunks * vector).sum(dim=2) for vector in basis[1:]], dim=2))

    @cached_property
    def squared_distances(self) -> tuple[Tensor, Tensor]:
        """From each sample to the target, ``(B, S)``, and between the samples, ``(B, S, S)``."""
        return _squared_distances(self.points, self.points)

    @cached_property
    def distance_sums(self) -> tuple[Tensor, Tensor]:
        """For each observation, the sum of the distances to the target, and of those between ordered pairs."""
        if not self._in_strips:
            to_target, between = self.squared_distances
            return root(to_target).sum(dim=1), root(between).sum(dim=(1, 2))
        # Distances are symmetric, so a strip of samples meets only itself and those after it, which count twice.
        points, norms, once, twice = self.points, None, [], []
        for start in reversed(range(0, self.draws, _STRIP)):
            norms, squares = _squared_distances(points[:, start : start + _STRIP], points[:, start:], norms)
            # What needed float64 was the cancellation. The roots are faster without it.
            sums = root(squares.to(self.values.dtype), in_place=True).sum(dim=1)
            once.append(sums[:, :_STRIP])
            twice.append(sums[:, _STRIP:])
        return root(cast(Tensor, norms)).sum(dim=1), torch.cat([*once, *twice, *twice], dim=1).double().sum(dim=1)


class Formula(NamedTuple):
    """A metric: its value for each observation of a block, and what it needs.

    Attributes:
        all_pairs: whether it reads the distance of each pair of samples.
        finish: turns the mean of the values into the metric.
        shape: of one observation's values.
    """

    score: Callable[[Residuals], Tensor]
    min_samples: int = 1
    all_pairs: bool = False
    finish: Callable[[Tensor], Tensor] = torch.positive
    shape: tuple[int, ...] = ()


def score_observations(
    formulas: Sequence[Formula],
    samples: Tensor,
    target: Tensor,
    mask: Tensor | None = None,
    scale: Tensor | None = None,
) -> list[Scores]:
    """Apply several formulas to the same residuals, a block of observations at a time.

    Args:
        scale: what the last dimension's values are divided by.
    """
    _, least_samples, reads_pairs, *_ = zip(*formulas, strict=True)
    _check_samples(samples, target, max(least_samples))
    if samples.is_mps:  # it has no float64
        samples, target = samples.cpu(), target.cpu()
    (batch, draws), size = samples.shape[:2], math.prod(target.shape[1:])
    parts = [samples if samples.ndim == 3 else samples.reshape(batch, draws, size), target.reshape(batch, 1, size)]
    # A difference is rounded relative to its own size, so float32 loses nothing to an offset.
    exact = torch.float32 if samples.dtype in _UP_TO_SINGLE and target.dtype in _UP_TO_SINGLE else torch.float64
    if target.dtype != exact:
        parts[1] = parts[1].to(exact)
    counted, all_pairs, steps = None, any(reads_pairs), max(target.shape[1], 1) if target.ndim > 2 else 1
    if scale is not None:
        scale = scale.to(target.device).expand(target.shape[1:]).flatten()
    if mask is not None or not size:
        mask = torch.ones_like(parts[1]).bool() if mask is None else full_mask(mask, target).reshape(batch, 1, size)
        sizes = mask.sum(dim=(1, 2), dtype=torch.float64)
        parts, counted = [*parts, mask, sizes.clamp_min(1)], sizes > 0

    def score(samples: Tensor, target: Tensor, mask: Tensor | None = None, sizes: Tensor | int = size) -> list[Tensor]:
        # The difference comes first, so that an offset such as 2,048 servo ticks costs no precision.
        values, target = samples - target, target.double()
        if scale is not None:
            values, target = values / scale, target / scale
        residuals = Residuals(values if mask is None else values.where(mask, 0), target, mask, sizes, steps, all_pairs)
        return [formula.score(residuals) for formula in formulas]

    pairs = draws if all_pairs else min(draws, _STRIP)
    rows = max(1, (_CPU_BLOCK if samples.is_cpu else _DEVICE_BLOCK) // (draws * max(size, pairs)))
    if batch <= rows:
        columns = score(*parts)
    else:
        blocks = [score(*block) for block in zip(*(part.split(rows) for part in parts), strict=True)]
        columns = [torch.cat(column) for column in zip(*blocks, strict=True)]
    columns = [values.nan_to_num(math.nan, math.nan, math.nan) for values in columns]
    return [Scores(values if counted is None else values.t().where(counted, 0).t(), counted) for values in columns]


def full_mask(mask: Tensor, target: Tensor) -> Tensor:
    """A mask over leading dimensions, expanded to the target's shape."""
    check_tensors(mask=mask)
    if mask.dtype != torch.bool:
        raise TypeError(f"mask must be boolean, True where a value counts, got {mask.dtype}.")
    if mask.shape != target.shape[: mask.ndim]:
        raise InputError(
            f"mask must have the target's shape {tuple(target.shape)} or a leading part of it, got {tuple(mask.shape)}."
        )
    return mask.to(target.device).reshape(*mask.shape, *[1] * (target.ndim - mask.ndim)).expand_as(target)


def check_tensors(**tensors: object) -> None:
    """Refuse anything but real tensors with a batch dimension."""
    for name, tensor in tensors.items():
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} must be a torch.Tensor, got {type(tensor).__name__}.")
        if tensor.ndim == 0 or tensor.is_complex():
            raise InputError(
                f"{name} must be real and have a batch dimension, got {tensor.dtype} {tuple(tensor.shape)}."
            )


def _check_samples(samples: Tensor, target: Tensor, least: int) -> None:
    check_tensors(samples=samples, target=target)
    if samples.ndim < 2 or samples.shape[:1] + samples.shape[2:] != target.shape:
        expected = ", ".join(map(str, (*target.shape[:1], "S", *target.shape[1:])))
        raise InputError(
            f"For a target of shape {tuple(target.shape)}, expected samples of shape ({expected}), "
            f"got {tuple(samples.shape)}."
        )
    if samples.shape[1] < least:
        raise InputError(f"Expected at least {least} samples for each observation, got {samples.shape[1]}.")


def _squared_distances(points: Tensor, later: Tensor, later_norms: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """From one matrix product: the squared norms of ``later``, and its squared distances from each of ``points``.

    ``later`` is ``(B, S, D)`` and starts with ``points``. ``later_norms`` are those of its remaining rows.
    """
    gram = torch.bmm(points, later.mT)
    own = gram.diagonal(0, 1, 2)
    norms = own if later_norms is None else torch.cat([own, later_norms], dim=1)
    return norms, (own.unsqueeze(2) + norms.unsqueeze(1)).sub_(gram, alpha=2).clamp_min_(0)


def root(squares: Tensor, in_place: bool = False) -> Tensor:
    """The square root, with a gradient that stays finite."""
    if squares.requires_grad:  # the root's slope at 0 is infinite, which would turn every gradient into NaN
        return squares.clamp_min(torch.finfo(squares.dtype).tiny).sqrt()
    return squares.sqrt_() if in_place else squares.sqrt()
