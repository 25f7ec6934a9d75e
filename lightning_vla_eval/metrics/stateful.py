"""The metrics as torchmetrics classes. Each keeps a running mean of one formula of ``metrics.functional``."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

from lightning_vla_eval.metrics.functional import scores as formulas
from lightning_vla_eval.metrics.functional.residuals import Formula, Scores, score_observations


class ObservationMean(Metric):
    """The mean of a formula over observations, summed in float64. With no observation it is NaN.

    Args:
        state: names the states. ``MetricCollection`` merges metrics whose states agree in name and in value after
            the first update, so each metric and each of its variants needs a name of its own.
        formula: gives each observation's score.
    """

    is_differentiable = False
    higher_is_better: bool | None = False
    full_state_update = False

    def __init__(self, state: str, formula: Formula, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.formula, self._total_name, self._count_name = formula, f"{state}_total", f"{state}_count"
        self.add_state(self._total_name, torch.zeros(formula.shape, dtype=torch.float64), dist_reduce_fx="sum")
        self.add_state(self._count_name, torch.zeros((), dtype=torch.int64), dist_reduce_fx="sum")

    def update(self, samples: Tensor | Scores, target: Any = None, mask: Tensor | None = None) -> None:
        """Add a batch. The held-out pass scores a batch for all metrics at once, and gives each its ``Scores``."""
        self._add(
            samples if isinstance(samples, Scores) else score_observations([self.formula], samples, target, mask)[0]
        )

    def compute(self) -> Tensor:
        """The metric over all observations since the last ``reset``."""
        return self.formula.finish(getattr(self, self._total_name) / getattr(self, self._count_name)).float()

    def plot(self, val: Tensor | Sequence[Tensor] | None = None, ax: Any = None) -> Any:
        """Draw one value or a series, by default the present value. Returns the figure and its axes."""
        return self._plot(val, ax)

    def _add(self, scores: Scores) -> None:
        states = vars(self)  # a Module's setattr takes as long as a small batch's score
        for name, amount in (
            (self._total_name, scores.values.detach().sum(dim=0)),
            (self._count_name, scores.number()),
        ):
            # Not in place: a state that was reset in inference mode could not be changed outside it.
            states[name] = states[name] + (amount.to(states[name]) if isinstance(amount, Tensor) else amount)

    def _apply(self, fn: Callable[[Tensor], Tensor], exclude_state: Sequence[str] = "") -> torch.nn.Module:
        """Follow the parent module to its device, but not to its type: a sum in bfloat16 stops growing."""
        device = fn(torch.zeros(1, dtype=torch.float32, device=self.device)).device
        widest = torch.float32 if device.type == "mps" else torch.float64
        return super()._apply(
            lambda state: state.to(device, widest if state.is_floating_point() else None), exclude_state
        )


class RobustActionError(ObservationMean):
    """The error to choose a checkpoint by. It is lowest on the data's modes, and not at their mean.

    For samples ``x`` and their targets ``y`` it is ``(mean sqrt(d(x, y)))^2 + 4 max(0, mean m(y) - mean m(x))``.
    ``d`` is the root mean square of a difference. The motion ``m`` is that of a parabola through a chunk's
    steps, about its mean. The first term forgives a sample on another valid mode. The second counts against a policy
    that moves less than the demonstrations, as one does that is undertrained or that averages their modes.

    ``update`` and ``forward`` take ``samples`` ``(B, S, H, ...)``, ``target`` ``(B, H, ...)``, and an optional boolean
    ``mask`` of the target's shape or a leading part of it, True where a value counts. ``compute`` returns a scalar in
    the actions' unit, from means over all observations. Lower is better.

    Args:
        kwargs: those of :class:`torchmetrics.Metric`.

    Example:
        >>> metric = RobustActionError()
        >>> metric.update(torch.tensor([[0.0, 4.0]]), torch.tensor([0.0]))
        >>> metric.compute()
        tensor(1.)
    """

    def __init__(self, **kwargs: Any) -> None:
        super().__init__("robust_action_error", formulas.ROBUST_ERROR, **kwargs)


class EnergyScore(ObservationMean):
    """The unbiased energy score. Its expectation is lowest only where the samples follow the data's distribution.

    For samples ``x_i`` and the target ``y`` it is ``mean_i d(x_i, y) - mean_{i != j} d(x_i, x_j) / 2``.

    ``update`` and ``forward`` take ``samples`` ``(B, S, *shape)`` with ``S >= 2``, ``target`` ``(B, *shape)``, and an
    optional boolean ``mask`` of the target's shape or a leading part of it, True where a value counts. ``compute``
    returns a scalar: the mean over all observations. Lower is better.

    Args:
        distance: ``d`` is the Euclidean norm. ``"rms"`` divides it by the root of the number of unmasked values,
            which keeps the actions' unit; ``"euclidean"`` does not.
        kwargs: those of :class:`torchmetrics.Metric`.

    Example:
        >>> metric = EnergyScore()
        >>> metric.update(torch.tensor([[0.0, 2.0]]), torch.tensor([3.0]))
        >>> metric.compute()
        tensor(1.)
    """

    def __init__(self, distance: formulas.Distance = "rms", **kwargs: Any) -> None:
        super().__init__(f"energy_{distance}", formulas.energy_formula(distance), **kwargs)
        self.distance = distance


class ActionMSE(ObservationMean):
    """The squared error of sampled actions. It is lowest for a policy that collapses to the mean action.

    For samples ``x_i`` and the target ``y`` it is the mean of ``(x_i - y)^2`` over samples and values.

    ``update`` and ``forward`` take ``samples`` ``(B, S, *shape)``, ``target`` ``(B, *shape)``, and an optional
    boolean ``mask`` of the target's shape or a leading part of it, True where a value counts. ``compute`` returns a
    scalar: the mean over all observations. Lower is closer, but need not be better.

    Args:
        kwargs: those of :class:`torchmetrics.Metric`.

    Example:
        >>> metric = ActionMSE()
        >>> metric.update(torch.tensor([[0.0, 2.0]]), torch.tensor([3.0]))
        >>> metric.compute()
        tensor(5.)
    """

    def __init__(self, **kwargs: Any) -> None:
        super().__init__("action_mse", formulas.SQUARED_ERROR, **kwargs)


class ReverseKL(ObservationMean):
    """A kernel estimate of the reverse KL divergence. It is biased: read it beside the MSE, and do not select by it.

    It is ``mean_i [|x_i - y|^2 / 2h^2 + log mean_j exp(-|x_i - x_j|^2 / 2h^2)]``, with ``j = i`` included.

    ``update`` and ``forward`` take ``samples`` ``(B, S, *shape)``, ``target`` ``(B, *shape)``, and an optional
    boolean ``mask`` of the target's shape or a leading part of it, True where a value counts. ``compute`` returns a
    scalar: the mean over all observations. Lower is better.

    Args:
        bandwidth: the kernel's width ``h``, in the actions' unit. The optimum moves with it.
        kwargs: those of :class:`torchmetrics.Metric`.

    Example:
        >>> metric = ReverseKL()
        >>> metric.update(torch.tensor([[3.0, 3.0]]), torch.tensor([1.0]))
        >>> metric.compute()
        tensor(2.)
    """

    def __init__(self, bandwidth: float = 1.0, **kwargs: Any) -> None:
        formula = formulas.reverse_kl_formula(bandwidth)
        super().__init__(f"reverse_kl_{float(bandwidth)}".replace(".", "_"), formula, **kwargs)
        self.bandwidth = bandwidth


class SampleSpread(ObservationMean):
    """The mean distance between an observation's samples. It falls when a policy collapses.

    For samples ``x_i`` it is ``mean_{i != j} d(x_i, x_j)``: twice the second term of :class:`EnergyScore`.

    ``update`` and ``forward`` take ``samples`` ``(B, S, *shape)`` with ``S >= 2``, ``target`` ``(B, *shape)``, and an
    optional boolean ``mask`` of the target's shape or a leading part of it, True where a value counts. ``compute``
    returns a scalar: the mean over all observations. Neither end is best.

    Args:
        distance: as in :class:`EnergyScore`.
        kwargs: those of :class:`torchmetrics.Metric`.

    Example:
        >>> metric = SampleSpread()
        >>> metric.update(torch.tensor([[0.0, 2.0]]), torch.tensor([3.0]))
        >>> metric.compute()
        tensor(2.)
    """

    higher_is_better = None

    def __init__(self, distance: formulas.Distance = "rms", **kwargs: Any) -> None:
        super().__init__(f"spread_{distance}", formulas.spread_formula(distance), **kwargs)
        self.distance = distance


class VelocityLoss(ObservationMean):
    """The flow-matching loss: the mean of ``(predicted - target)^2``. It compares checkpoints of one flow model.

    ``update`` and ``forward`` take the ``predicted`` and the ``target`` velocities, both ``(B, *shape)``, and an
    optional boolean ``mask`` of that shape or a leading part of it, True where a value counts. ``compute`` returns a
    scalar: the mean over all observations. Lower is better.

    Args:
        kwargs: those of :class:`torchmetrics.Metric`.

    Example:
        >>> metric = VelocityLoss()
        >>> metric.update(torch.tensor([[1.0, 3.0]]), torch.tensor([[0.0, 0.0]]))
        >>> metric.compute()
        tensor(5.)
    """

    def __init__(self, **kwargs: Any) -> None:
        super().__init__("velocity_loss", formulas.SQUARED_ERROR, **kwargs)

    def update(self, predicted: Tensor | Scores, target: Any = None, mask: Tensor | None = None) -> None:
        """Add a batch, or its ``Scores``."""
        self._add(predicted if isinstance(predicted, Scores) else formulas.velocity_losses(predicted, target, mask))
