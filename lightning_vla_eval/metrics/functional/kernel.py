"""A kernel estimate of the reverse KL divergence."""

import math

from torch import Tensor

from lightning_vla_eval.metrics.functional.inputs import check_samples
from lightning_vla_eval.metrics.functional.residuals import Scores, Sizes, score_residuals, squared_distances


def reverse_kl(samples: Tensor, target: Tensor, mask: Tensor | None = None, bandwidth: float = 1.0) -> Tensor:
    """``mean_i [|x_i - y|^2 / 2h^2 + log mean_j exp(-|x_i - x_j|^2 / 2h^2)]``, with ``j = i`` included.

    It is biased, and its optimum moves with the bandwidth ``h``: read it beside the MSE, and do not select by it.

    Example:
        >>> import torch
        >>> reverse_kl(torch.tensor([[3.0, 3.0]]), torch.tensor([1.0]))
        tensor(2.)
    """
    return reverse_kls(samples, target, mask, bandwidth).mean(samples)


def reverse_kls(samples: Tensor, target: Tensor, mask: Tensor | None, bandwidth: float) -> Scores:
    def score(residuals: Tensor, _: Sizes) -> Tensor:
        points = residuals.double() / (math.sqrt(2) * bandwidth)
        to_target, between = squared_distances(points, points)
        return (to_target + between.neg().exp().mean(dim=2).log()).mean(dim=1)

    check_bandwidth(bandwidth)
    check_samples(samples, target)
    return score_residuals(score, samples, target, mask, pairs=samples.shape[1])


def check_bandwidth(bandwidth: float) -> None:
    if not 0 < bandwidth < math.inf:
        raise ValueError(f"bandwidth must be positive and finite, got {bandwidth!r}.")
