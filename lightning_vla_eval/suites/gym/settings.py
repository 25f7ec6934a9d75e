"""What a ``GymSuite`` hands to its simulators: its settings, and Gymnasium's registry."""

import pickle
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, Literal, NamedTuple, Protocol

import cloudpickle

from lightning_vla_eval.sim import Task
from lightning_vla_eval.suites.gym.conditions import GymCondition


class Step(NamedTuple):
    """The five values of ``env.step``, as the env gave them. A ``GymSuite``'s ``success`` and ``progress`` get one.

    Attributes:
        observation: in the env's own format.
        reward: of this step.
        terminated: whether the task has ended.
        truncated: whether a limit, such as the time limit, has ended the episode.
        info: the env's further values.

    Example:
        >>> def success(step):
        ...     return step.info["distance"] < 0.05
        >>> success(Step([0.0], reward=1.0, terminated=False, truncated=False, info={"distance": 0.01}))
        True
    """

    observation: Any
    reward: float
    terminated: bool
    truncated: bool
    info: dict[str, Any]


class GymSettings(Protocol):
    """The attributes of a ``GymSuite`` that its simulators read. ``GymSuite`` documents them."""

    factory: Callable[..., Any]
    registry: dict[str, bytes]
    tasks: Sequence[Task]
    conditions: Sequence[GymCondition]
    success: str | Callable[[Step], Any]
    success_at: Literal["any", "last"]
    progress: Callable[[Step], float] | None
    max_steps: int | None
    instruction: str | Callable[[Any, dict[str, Any]], str] | None
    render: str | None
    reuse_env: bool


def packed_registry() -> dict[str, bytes]:
    """Gymnasium's registry, pickled for a worker, which does not run the imports that filled it.

    Each entry is pickled alone, so that one that cannot be pickled stops no other.
    """
    packed = {}
    for name, spec in getattr(sys.modules.get("gymnasium"), "registry", {}).items():
        with suppress(Exception):
            packed[name] = cloudpickle.dumps(spec)
    return packed


def register_missing(packed: dict[str, bytes]) -> None:
    """Add to this process's registry the entries of :func:`packed_registry` that it lacks."""
    registry = sys.modules["gymnasium"].registry
    for name, spec in packed.items():
        if name not in registry:
            with suppress(Exception):
                registry[name] = pickle.loads(spec)
