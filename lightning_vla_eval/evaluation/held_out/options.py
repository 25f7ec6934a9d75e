"""The settings of held-out scoring, and the scores that they ask for."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from torchmetrics import Metric

from lightning_vla_eval._arguments import InputError, check_count, check_name
from lightning_vla_eval.metrics import ActionMSE, EnergyScore, ReverseKL, RobustActionError, SampleSpread
from lightning_vla_eval.policy.protocol import Policy

MAX_SAMPLES = 4096
SAMPLED = {
    "robust_action_error": RobustActionError,
    "energy_score": EnergyScore,
    "action_mse": ActionMSE,
    "reverse_kl": ReverseKL,
    "sample_spread": SampleSpread,
}
WITH_STANDARD_ERROR = ("robust_action_error", "energy_score", "action_mse", "velocity_loss")
#: What each action dimension is divided by: numbers, None for the data's units, or "std" until the data has given them.
Scale = Sequence[float] | Literal["std"] | None


@dataclass(frozen=True)
class ScoreOptions:
    """How held-out samples are scored. :class:`Evaluator` describes each field, under the name of its argument."""

    num_samples: int = 8
    action_scale: Scale = "std"
    action_groups: Mapping[str, Sequence[int]] = field(default_factory=dict)
    executed: int | None = None
    metrics: Mapping[str, Metric] = field(default_factory=dict)

    def __post_init__(self) -> None:
        check_count("num_samples", self.num_samples, minimum=2)
        if self.num_samples > MAX_SAMPLES:
            raise InputError(f"num_samples must be at most {MAX_SAMPLES}, got {self.num_samples}.")
        if (scale := self.action_scale) is not None and not (isinstance(scale, str) and scale == "std"):
            if isinstance(scale, str) or not isinstance(scale, Iterable):
                raise TypeError(f"action_scale must be None, 'std' or one number for each dimension, got {scale!r}.")
            object.__setattr__(self, "action_scale", numbers := tuple(map(float, scale)))
            if not all(0 < value < math.inf for value in numbers):
                raise InputError(f"Each value of action_scale must be positive and finite, got {numbers}.")
        for name, dimensions in self.action_groups.items():
            check_name("A group's name", name)
            if not isinstance(dimensions, Sequence) or not dimensions:
                raise InputError(f"The group {name!r} must be a list of action dimensions, got {dimensions!r}.")
            for dimension in dimensions:
                check_count(f"A dimension of the group {name!r}", dimension, minimum=0)
        if self.executed is not None:
            check_count("executed", self.executed)
        taken = {*SAMPLED, *WITH_STANDARD_ERROR, *(f"{name}_se" for name in WITH_STANDARD_ERROR)}
        for name, metric in self.metrics.items():
            check_name("A metric's name", name)
            if not isinstance(metric, Metric):
                raise TypeError(f"metrics[{name!r}] must be an instance of torchmetrics.Metric, got {metric!r}.")
            if name in taken or name in ("energy_score_executed", "sampled_chunks", "seconds", "start_rate"):
                raise InputError(f"val/{name} is logged already. Give your metric another name.")

    def check_fit(self, size: int, scale: Sequence[float] | None) -> None:
        """Refuse a scale or a group that does not fit actions of this size."""
        if scale is not None and len(scale) != size:
            raise InputError(f"Actions have {size} dimensions, but action_scale has {len(scale)} values.")
        for name, group in self.action_groups.items():
            if max(group) >= size:
                raise InputError(f"Actions have dimensions 0 to {size - 1}, but the group {name!r} names {max(group)}.")

    def parts(self) -> dict[str, tuple[slice, Any]]:
        """The steps and the dimensions of each part of a chunk that gets an energy score of its own, by its name."""
        parts = {
            f"by_group/energy_score/{name}": (slice(None), list(each)) for name, each in self.action_groups.items()
        }
        return ({"energy_score_executed": (slice(self.executed), slice(None))} if self.executed else {}) | parts

    def names(self, policy: Policy | None) -> list[str]:
        """The scores that a pass gives for this policy, or may give for any, whatever the data."""
        has_velocities = policy is None or hasattr(policy, "velocities")
        return [*SAMPLED, *self.parts(), *(["velocity_loss"] if has_velocities else []), *self.metrics]
