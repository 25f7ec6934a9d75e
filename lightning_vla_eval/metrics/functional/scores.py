"""Each metric's formula, and the public function that averages it over a batch."""

import math
from functools import partial
from typing import Literal

import torch
from torch import Tensor

from lightning_vla_eval._arguments import InputError, check_choice
from lightning_vla_eval.metrics.functional.residuals import (
    Formula,
    Residuals,
    Scores,
    check_tensors,
    root,
    score_observations,
)

Distance = Literal["rms", "euclidean"]
#: Any weight from 4 to 8 picked the same checkpoints on the runs that chose the definition (docs/selection.md).
_SHORTFALL_WEIGHT = 4


def robust_action_error(samples: Tensor, target: Tensor, mask: Tensor | None = None) -> Tensor:
    """The error to choose a checkpoint by. It is lowest on the data's modes, and not at their mean.

    For samples ``x`` and their targets ``y`` it is ``(mean sqrt(d(x, y)))^2 + 4 max(0, mean m(y) - mean m(x))``.
    ``d`` is the root mean square of a difference. The motion ``m`` is that of a parabola through a chunk's
    steps, about its mean. The first term forgives a sample on another valid mode. The second counts against a policy
    that moves less than the demonstrations, as one does that is undertrained or that averages their modes.

    Args:
        samples: ``(B, S, H, ...)``: ``S`` draws of ``H`` steps for each of ``B`` observations.
        target: ``(B, H, ...)``: the demonstrated actions. One of shape ``(B, A)`` is a single step, without motion.
        mask: boolean, True where a value counts, of the target's shape or a leading part of it.

    Returns:
        A scalar in the actions' unit, from means over all the observations. Lower is better.

    Example:
        >>> import torch
        >>> left_or_right = torch.tensor([-1.0, 1.0])
        >>> always_left, their_mean = torch.tensor([[-1.0], [-1.0]]), torch.tensor([[0.0], [0.0]])
        >>> robust_action_error(always_left, left_or_right), robust_action_error(their_mean, left_or_right)
        (tensor(0.5000), tensor(1.))
    """
    return score_observations([ROBUST_ERROR], samples, target, mask)[0].mean(samples, ROBUST_ERROR.finish)


def energy_score(samples: Tensor, target: Tensor, mask: Tensor | None = None, distance: Distance = "rms") -> Tensor:
    """The unbiased energy score. Its expectation is lowest only where the samples follow the data's distribution.

    For samples ``x_i`` and the target ``y`` it is ``mean_i d(x_i, y) - mean_{i != j} d(x_i, x_j) / 2``.

    Args:
        samples: ``(B, S, *shape)``: two independent draws or more for each of ``B`` observations.
        target: ``(B, *shape)``: the demonstrated actions.
        mask: boolean, True where a value counts, of the target's shape or a leading part of it.
        distance: ``d`` is the Euclidean norm. ``"rms"`` divides it by the root of the number of unmasked values,
            which keeps the actions' unit; ``"euclidean"`` does not.

    Returns:
        A scalar: the mean over the observations. Lower is better.

    Example:
        >>> import torch
        >>> both_modes, their_mean = torch.tensor([[-1.0, 1.0]]), torch.tensor([[0.0, 0.0]])
        >>> energy_score(both_modes, torch.tensor([1.0])), energy_score(their_mean, torch.tensor([1.0]))
        (tensor(0.), tensor(1.))
    """
    return score_observations([energy_formula(distance)], samples, target, mask)[0].mean(samples)


def sample_spread(samples: Tensor, target: Tensor, mask: Tensor | None = None, distance: Distance = "rms") -> Tensor:
    """The mean distance between an observation's samples, ``mean_{i != j} d(x_i, x_j)``. It falls in a collapse.

    Args:
        samples: ``(B, S, *shape)``: two independent draws or more for each of ``B`` observations.
        target: ``(B, *shape)``: the demonstrated actions.
        mask: boolean, True where a value counts, of the target's shape or a leading part of it.
        distance: as in :func:`energy_score`.

    Returns:
        A scalar: the mean over the observations. Neither end is best.

    Example:
        >>> import torch
        >>> sample_spread(torch.tensor([[-1.0, 1.0]]), torch.tensor([1.0]))
        tensor(2.)
    """
    return score_observations([spread_formula(distance)], samples, target, mask)[0].mean(samples)


def action_mse(samples: Tensor, target: Tensor, mask: Tensor | None = None) -> Tensor:
    """The mean of ``(x_i - y)^2`` over samples and values. It is lowest for a policy that collapses to the mean.

    Args:
        samples: ``(B, S, *shape)``: ``S`` draws for each of ``B`` observations.
        target: ``(B, *shape)``: the demonstrated actions.
        mask: boolean, True where a value counts, of the target's shape or a leading part of it.

    Returns:
        A scalar: the mean over the observations.

    Example:
        >>> import torch
        >>> both_modes, their_mean = torch.tensor([[-1.0, 1.0]]), torch.tensor([[0.0, 0.0]])
        >>> action_mse(both_modes, torch.tensor([1.0])), action_mse(their_mean, torch.tensor([1.0]))
        (tensor(2.), tensor(1.))
    """
    return score_observations([SQUARED_ERROR], samples, target, mask)[0].mean(samples)


def reverse_kl(samples: Tensor, target: Tensor, mask: Tensor | None = None, bandwidth: float = 1.0) -> Tensor:
    """A kernel estimate of the reverse KL divergence. It is biased: read it beside the MSE, and do not select by it.

    It is ``mean_i [|x_i - y|^2 / 2h^2 + log mean_j exp(-|x_i - x_j|^2 / 2h^2)]``, with ``j = i`` included.

    Args:
        samples: ``(B, S, *shape)``: ``S`` draws for each of ``B`` observations.
        target: ``(B, *shape)``: the demonstrated actions.
        mask: boolean, True where a value counts, of the target's shape or a leading part of it.
        bandwidth: the kernel's width ``h``, in the actions' unit. The optimum moves with it.

    Returns:
        A scalar: the mean over the observations. Lower is better.

    Example:
        >>> import torch
        >>> reverse_kl(torch.tensor([[3.0, 3.0]]), torch.tensor([1.0]))
        tensor(2.)
    """
    return score_observations([reverse_kl_formula(bandwidth)], samples, target, mask)[0].mean(samples)


def velocity_loss(predicted: Tensor, target: Tensor, mask: Tensor | None = None) -> Tensor:
    """The flow-matching loss: the mean of ``(predicted - target)^2``. It compares checkpoints of one flow model.

    Args:
        predicted: ``(B, *shape)``: the network's velocities.
        target: ``(B, *shape)``: the true ones.
        mask: boolean, True where a value counts, of the target's shape or a leading part of it.

    Returns:
        A scalar: the mean over the observations. Lower is better.

    Example:
        >>> import torch
        >>> velocity_loss(torch.tensor([[1.0, 9.0]]), torch.zeros(1, 2), mask=torch.tensor([[True, False]]))
        tensor(1.)
    """
    return velocity_losses(predicted, target, mask).mean(predicted)


def velocity_losses(predicted: Tensor, target: Tensor, mask: Tensor | None = None) -> Scores:
    """Each observation's :func:`velocity_loss`."""
    check_tensors(predicted=predicted, target=target)
    if predicted.shape != target.shape:
        raise InputError(
            f"Expected predicted to have the target's shape {tuple(target.shape)}, got {tuple(predicted.shape)}."
        )
    return score_observations([SQUARED_ERROR], predicted.unsqueeze(1), target, mask)[0]


def energy_formula(distance: Distance) -> Formula:
    check_choice("distance", distance, ("rms", "euclidean"))
    return Formula(partial(_energy, distance == "rms"), min_samples=2)


def spread_formula(distance: Distance) -> Formula:
    check_choice("distance", distance, ("rms", "euclidean"))
    return Formula(partial(_spread, distance == "rms"), min_samples=2)


def reverse_kl_formula(bandwidth: float) -> Formula:
    if not 0 < bandwidth < math.inf:
        raise InputError(f"bandwidth must be positive and finite, got {bandwidth!r}.")
    return Formula(partial(_reverse_kl, bandwidth), all_pairs=True)


def _energy(is_rms: bool, residuals: Residuals) -> Tensor:
    (to_target, between), draws = residuals.distance_sums, residuals.draws
    return to_target.sub(between, alpha=0.5 / (draws - 1)) / (draws * residuals.sizes**0.5 if is_rms else draws)


def _spread(is_rms: bool, residuals: Residuals) -> Tensor:
    values, pairs = residuals.values, residuals.draws * (residuals.draws - 1)
    # Equal samples must give exactly 0, and a matrix product may round each of them differently.
    differ = (values - values[:, :1]).flatten(1).any(dim=1)
    return residuals.distance_sums[1].where(differ, 0) / (pairs * residuals.sizes**0.5 if is_rms else pairs)


def _reverse_kl(bandwidth: float, residuals: Residuals) -> Tensor:
    (to_target, between), factor = residuals.squared_distances, 0.5 / bandwidth**2
    return (factor * to_target + (-factor * between).exp().mean(dim=2).log()).mean(dim=1)


def _squared_error(residuals: Residuals) -> Tensor:
    return residuals.points.square().sum(dim=(1, 2)) / (residuals.sizes * residuals.draws)


def _robust_terms(residuals: Residuals) -> Tensor:
    """The mean root of the samples' distances, their mean motion, and the target's motion."""
    roots, motions = root(residuals.lengths(residuals.points)), residuals.motions()
    return torch.stack([roots.mean(dim=1), motions[:, 1:].mean(dim=1), motions[:, 0]], dim=1)


def _robust_error(means: Tensor) -> Tensor:
    return means[0].square() + _SHORTFALL_WEIGHT * (means[2] - means[1]).clamp_min(0)


SQUARED_ERROR = Formula(_squared_error)
ROBUST_ERROR = Formula(_robust_terms, finish=_robust_error, shape=(3,))
