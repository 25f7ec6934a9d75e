"""The one computation under every metric: a score from each observation's residuals, sample minus target."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_vla_eval.metrics.functional.inputs import full_mask

# Values in one block of work. On a CPU a block should stay in the cache; on a GPU it only bounds the memory.
_CPU_BLOCK, _DEVICE_BLOCK = 2**20, 2**25
_UP_TO_SINGLE = (torch.float16, torch.bfloat16, torch.float32)

#: Each observation's number of unmasked values. Without a mask it is a plain number, which saves calls to torch.
Sizes = Tensor | int


class Scores(NamedTuple):
    """Each observation's score, 0 where it does not count, and whether it counts: None where all do."""

    values: Tensor
    counted: Tensor | None

    def number(self) -> Tensor | int:
        return self.values.shape[0] if self.counted is None else self.counted.sum()

    def mean(self, like: Tensor) -> Tensor:
        mean = self.values.sum() / self.number()
        return mean.to(like.device, torch.float64 if like.dtype == torch.float64 else torch.float32)


def score_residuals(
    score: Callable[[Tensor, Sizes], Tensor], samples: Tensor, target: Tensor, mask: Tensor | None, pairs: int = 0
) -> Scores:
    """Apply ``score(residuals, sizes)``, where the residuals are ``(B, S, D)`` with masked values at 0.

    Residuals carry no offset, such as 2,048 servo ticks. ``pairs`` is how many values ``score`` holds for each sample.
    """
    if samples.is_mps:  # it has no float64
        samples, target = samples.cpu(), target.cpu()
    (batch, draws), size = samples.shape[:2], math.prod(target.shape[1:])
    parts = [samples if samples.ndim == 3 else samples.reshape(batch, draws, size), target.reshape(batch, 1, size)]
    # A difference is rounded relative to its own size, so float32 loses nothing to an offset.
    exact = torch.float32 if samples.dtype in _UP_TO_SINGLE and target.dtype in _UP_TO_SINGLE else torch.float64
    if target.dtype != exact:
        parts[1] = parts[1].to(exact)
    if mask is not None or not size:
        mask = torch.ones_like(parts[1]).bool() if mask is None else full_mask(mask, target).reshape(batch, 1, size)
        sizes = mask.sum(dim=(1, 2), dtype=torch.float64)
        parts += [mask, sizes.clamp_min(1)]

    def score_block(samples: Tensor, target: Tensor, mask: Tensor | None = None, sizes: Sizes = size) -> Tensor:
        residuals = samples - target
        return score(residuals if mask is None else residuals.where(mask, 0), sizes)

    rows = max(1, (_CPU_BLOCK if samples.is_cpu else _DEVICE_BLOCK) // (draws * max(size, pairs, 1)))
    if batch <= rows:
        values = score_block(*parts)
    else:
        values = torch.cat([score_block(*block) for block in zip(*(part.split(rows) for part in parts), strict=True)])
    values = values.nan_to_num(math.nan, math.nan, math.nan)
    if mask is None:
        return Scores(values, None)
    counted = sizes > 0
    return Scores(values.where(counted, 0), counted)


def squared_distances(points: Tensor, later: Tensor, later_norms: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """From one matrix product: the squared norms of ``later``, and its squared distances from each of ``points``.

    ``later`` is ``(B, S, D)`` and starts with ``points``. ``later_norms`` are those of its remaining rows. Both are in
    float64, which is out of reach of autocast and TF32.
    """
    gram = torch.bmm(points, later.mT)
    own = gram.diagonal(0, 1, 2)
    norms = own if later_norms is None else torch.cat([own, later_norms], dim=1)
    return norms, (own.unsqueeze(2) + norms.unsqueeze(1)).sub_(gram, alpha=2).clamp_min_(0)
