"""The energy score, and its second term alone."""

from typing import Literal, cast

import torch
from torch import Tensor

from lightning_vla_eval._checks import check_choice
from lightning_vla_eval.metrics.functional.inputs import check_samples
from lightning_vla_eval.metrics.functional.residuals import Scores, Sizes, score_residuals, squared_distances

Distance = Literal["rms", "euclidean"]
DISTANCES = ("rms", "euclidean")
_STRIP = 32


def energy_score(samples: Tensor, target: Tensor, mask: Tensor | None = None, distance: Distance = "rms") -> Tensor:
    """The unbiased energy score, ``mean_i d(x_i, y) - mean_{i != j} d(x_i, x_j) / 2``. It needs two samples or more.

    Its expectation is lowest only where the samples follow the data's distribution. ``d`` is the Euclidean norm;
    ``"rms"`` divides it by the root of the number of unmasked values, which keeps the actions' unit.

    Example:
        >>> both_modes, their_mean = torch.tensor([[-1.0, 1.0]]), torch.tensor([[0.0, 0.0]])
        >>> energy_score(both_modes, torch.tensor([1.0])), energy_score(their_mean, torch.tensor([1.0]))
        (tensor(0.), tensor(1.))
    """
    return energy_scores(samples, target, mask, distance).mean(samples)


def sample_spread(samples: Tensor, target: Tensor, mask: Tensor | None = None, distance: Distance = "rms") -> Tensor:
    """``mean_{i != j} d(x_i, x_j)``, with ``d`` as in :func:`energy_score`. It falls when a policy collapses.

    Example:
        >>> sample_spread(torch.tensor([[-1.0, 1.0]]), torch.tensor([1.0]))
        tensor(2.)
    """
    return sample_spreads(samples, target, mask, distance).mean(samples)


def energy_scores(samples: Tensor, target: Tensor, mask: Tensor | None, distance: Distance) -> Scores:
    def score(residuals: Tensor, sizes: Sizes) -> Tensor:
        to_target, between = _distance_sums(residuals)
        return _in_unit(to_target.sub(between, alpha=0.5 / (draws - 1)), draws, sizes, distance)

    check_samples(samples, target, least=2)
    draws = samples.shape[1]
    return score_residuals(score, samples, target, mask, pairs=min(draws, _STRIP))


def sample_spreads(samples: Tensor, target: Tensor, mask: Tensor | None, distance: Distance) -> Scores:
    def score(residuals: Tensor, sizes: Sizes) -> Tensor:
        # Centred on one sample, so that equal samples give exactly 0 however far off the target is.
        _, between = _distance_sums(residuals - residuals[:, :1])
        return _in_unit(between, draws * (draws - 1), sizes, distance)

    check_samples(samples, target, least=2)
    draws = samples.shape[1]
    return score_residuals(score, samples, target, mask, pairs=min(draws, _STRIP))


def _distance_sums(residuals: Tensor) -> tuple[Tensor, Tensor]:
    """For each observation, the sum of the distances to the target, and of those between ordered pairs of samples."""
    points, draws, norms = residuals.double(), residuals.shape[1], None
    if draws <= _STRIP:
        norms, squares = squared_distances(points, points)
        return _root(norms).sum(dim=1), _root(squares).sum(dim=(1, 2))
    # Distances are symmetric, so a strip of samples meets only itself and those after it, which count twice.
    once, twice = [], []
    for start in reversed(range(0, draws, _STRIP)):
        norms, squares = squared_distances(points[:, start : start + _STRIP], points[:, start:], norms)
        # What needed float64 was the cancellation. The roots are faster without it.
        sums = _root(squares.to(residuals.dtype)).sum(dim=1)
        once.append(sums[:, :_STRIP])
        twice.append(sums[:, _STRIP:])
    return _root(cast(Tensor, norms)).sum(dim=1), torch.cat([*once, *twice, *twice], dim=1).double().sum(dim=1)


def _root(squares: Tensor) -> Tensor:
    # The root's slope at 0 is infinite, which would turn every gradient into NaN.
    return squares.clamp_min(torch.finfo(squares.dtype).tiny).sqrt() if squares.requires_grad else squares.sqrt_()


def _in_unit(sums: Tensor, terms: int, sizes: Sizes, distance: Distance) -> Tensor:
    check_choice("distance", distance, DISTANCES)
    return sums / (terms * sizes**0.5 if distance == "rms" else terms)
