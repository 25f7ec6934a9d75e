"""The running mean under every metric class."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

from lightning_vla_eval.metrics.functional.residuals import Scores


class ObservationMean(Metric):
    """A mean over observations, summed in float64. With no observation it is NaN.

    Args:
        state: names the states. ``MetricCollection`` merges metrics whose states agree in name and in value after
            the first update, so each metric and each of its variants needs a name of its own.
    """

    is_differentiable = False
    higher_is_better: bool | None = False
    full_state_update = False

    def __init__(self, state: str, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._total_name, self._count_name = f"{state}_total", f"{state}_count"
        self.add_state(self._total_name, torch.zeros((), dtype=torch.float64), dist_reduce_fx="sum")
        self.add_state(self._count_name, torch.zeros((), dtype=torch.int64), dist_reduce_fx="sum")

    def _add(self, scores: Scores) -> None:
        states = vars(self)  # a Module's setattr takes as long as a small batch's score
        for name, amount in ((self._total_name, scores.values.detach().sum()), (self._count_name, scores.number())):
            # Not in place: a state that was reset in inference mode could not be changed outside it.
            states[name] = states[name] + (amount.to(states[name]) if isinstance(amount, Tensor) else amount)

    def compute(self) -> Tensor:
        return (getattr(self, self._total_name) / getattr(self, self._count_name)).float()

    def plot(self, val: Tensor | Sequence[Tensor] | None = None, ax: Any = None) -> Any:
        """Draw one value or a series, by default the present value. Returns the figure and its axes."""
        return self._plot(val, ax)

    def _apply(self, fn: Callable[[Tensor], Tensor], exclude_state: Sequence[str] = "") -> torch.nn.Module:
        """Follow the parent module to its device, but not to its type: a sum in bfloat16 stops growing."""
        device = fn(torch.zeros(1, dtype=torch.float32, device=self.device)).device
        widest = torch.float32 if device.type == "mps" else torch.float64
        return super()._apply(
            lambda state: state.to(device, widest if state.is_floating_point() else None), exclude_state
        )
