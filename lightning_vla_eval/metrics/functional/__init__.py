"""The metrics as functions.

``samples`` is ``(B, S, *shape)`` and ``target`` is ``(B, *shape)``. ``mask`` is boolean, True where a value counts, and
has the target's shape or a leading part of it. Each observation weighs the same, and those that have nothing unmasked
are left out. A masked value has no effect; an unmasked NaN or infinity makes the result NaN.
"""

from lightning_vla_eval.metrics.functional.scores import (
    action_mse,
    energy_score,
    reverse_kl,
    robust_action_error,
    sample_spread,
    velocity_loss,
)

__all__ = ["action_mse", "energy_score", "reverse_kl", "robust_action_error", "sample_spread", "velocity_loss"]
