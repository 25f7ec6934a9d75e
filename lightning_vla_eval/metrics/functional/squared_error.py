"""Mean squared errors, of sampled actions and of predicted velocities."""

from torch import Tensor

from lightning_vla_eval.metrics.functional.inputs import check_samples, check_tensors
from lightning_vla_eval.metrics.functional.residuals import Scores, Sizes, score_residuals


def action_mse(samples: Tensor, target: Tensor, mask: Tensor | None = None) -> Tensor:
    """The mean of ``(x_i - y)^2`` over samples and values. It is lowest for a policy that collapses to the mean.

    Example:
        >>> import torch
        >>> both_modes, their_mean = torch.tensor([[-1.0, 1.0]]), torch.tensor([[0.0, 0.0]])
        >>> action_mse(both_modes, torch.tensor([1.0])), action_mse(their_mean, torch.tensor([1.0]))
        (tensor(2.), tensor(1.))
    """
    return action_mses(samples, target, mask).mean(samples)


def velocity_loss(predicted: Tensor, target: Tensor, mask: Tensor | None = None) -> Tensor:
    """The mean of ``(predicted - target)^2``; both are ``(B, *shape)``. It compares checkpoints of one flow model.

    Example:
        >>> import torch
        >>> velocity_loss(torch.tensor([[1.0, 9.0]]), torch.zeros(1, 2), mask=torch.tensor([[True, False]]))
        tensor(1.)
    """
    return velocity_losses(predicted, target, mask).mean(predicted)


def action_mses(samples: Tensor, target: Tensor, mask: Tensor | None) -> Scores:
    def score(residuals: Tensor, sizes: Sizes) -> Tensor:
        return residuals.double().square().sum(dim=(1, 2)) / (sizes * residuals.shape[1])

    check_samples(samples, target)
    return score_residuals(score, samples, target, mask)


def velocity_losses(predicted: Tensor, target: Tensor, mask: Tensor | None = None) -> Scores:
    check_tensors(predicted=predicted, target=target)
    if predicted.shape != target.shape:
        raise ValueError(
            f"Expected predicted to have the target's shape {tuple(target.shape)}, got {tuple(predicted.shape)}."
        )
    return action_mses(predicted.unsqueeze(1), target, mask)
