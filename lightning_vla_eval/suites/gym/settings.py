"""What a Gymnasium simulator gets from its suite: the settings, the success test, the registry and the display."""

import pickle
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, Literal, NamedTuple, Protocol

import cloudpickle

from lightning_vla_eval.sim import Task
from lightning_vla_eval.suites.gym.conditions import GymCondition


class Step(NamedTuple):
    """The five values of ``env.step``, as the env gave them."""

    observation: Any
    reward: float
    terminated: bool
    truncated: bool
    info: dict[str, Any]


class GymSettings(Protocol):
    """The settings of a ``GymSuite``, which says what each of them means."""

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
    """Gymnasium's registry for a worker, which does not run the imports that filled it.

    Each entry is packed alone, so that one that cannot travel stops no other.
    """
    packed = {}
    for name, spec in getattr(sys.modules.get("gymnasium"), "registry", {}).items():
        with suppress(Exception):
            packed[name] = cloudpickle.dumps(spec)
    return packed


def register_missing(packed: dict[str, bytes]) -> None:
    registry = sys.modules["gymnasium"].registry
    for name, spec in packed.items():
        if name not in registry:
            with suppress(Exception):
                registry[name] = pickle.loads(spec)
