"""Held-out metrics as torchmetrics classes. The maths is in :mod:`lightning_vla_eval.metrics.functional`."""

from lightning_vla_eval.metrics.stateful import (
    ActionMSE,
    EnergyScore,
    ReverseKL,
    RobustActionError,
    SampleSpread,
    VelocityLoss,
)

__all__ = ["ActionMSE", "EnergyScore", "ReverseKL", "RobustActionError", "SampleSpread", "VelocityLoss"]
