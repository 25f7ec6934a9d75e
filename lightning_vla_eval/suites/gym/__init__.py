"""Any Gymnasium environment as a suite, and conditions that fit most scenes."""

from lightning_vla_eval.suites.gym.conditions import (
    GymCondition,
    action_delay,
    actuator_speed,
    camera_moved,
    friction,
    lighting,
    mass,
    recoloured,
    reworded,
)
from lightning_vla_eval.suites.gym.settings import Step
from lightning_vla_eval.suites.gym.suite import GymSuite

__all__ = [
    "GymCondition",
    "GymSuite",
    "Step",
    "action_delay",
    "actuator_speed",
    "camera_moved",
    "friction",
    "lighting",
    "mass",
    "recoloured",
    "reworded",
]
