"""The interface of a simulated benchmark, and the worker processes that run one."""

from lightning_vla_eval.sim.suite import (
    IN_DISTRIBUTION,
    SPLITS,
    Condition,
    Environment,
    Observation,
    Scene,
    Start,
    Suite,
    Task,
    fingerprint,
)

__all__ = [
    "IN_DISTRIBUTION",
    "SPLITS",
    "Condition",
    "Environment",
    "Observation",
    "Scene",
    "Start",
    "Suite",
    "Task",
    "fingerprint",
]
