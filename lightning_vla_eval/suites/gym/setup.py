"""What a Gymnasium simulator gets from its suite: the settings, the success test, the registry and the display."""

import os
import pickle
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, Literal, NamedTuple, Protocol

import cloudpickle
import numpy as np

from lightning_vla_eval.sim import Task
from lightning_vla_eval.suites.gl import BACKENDS, choose_display
from lightning_vla_eval.suites.gym.conditions import GymCondition


class Step(NamedTuple):
    """The five values of ``env.step``, as the env gave them."""

    observation: Any
    reward: float
    terminated: bool
    truncated: bool
    info: dict[str, Any]


def reported_success(success: str | Callable[[Step], Any], step: Step) -> bool | None:
    """Whether the task is done at this step, or None where the env does not say."""
    value = step.info.get(success) if isinstance(success, str) else success(step)
    if value is None:
        return None
    # Not bool(value): a reward, a distance or a NaN would pass for a success.
    if np.size(value) != 1 or np.asarray(value).item() not in (0, 1):
        source = f"info[{success!r}]" if isinstance(success, str) else "the result of success(step)"
        raise TypeError(f"Expected {source} to be True, False, 1 or 0, got {value!r}.")
    return bool(value)


class GymSetup(Protocol):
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


def is_left_to_us() -> bool:
    """False where ``MUJOCO_GL`` asks for a window, or for no GL at all."""
    return os.environ.get("MUJOCO_GL", "").strip().lower() in ("", *BACKENDS)


def gl_variables() -> dict[str, str]:
    """Environment variables for the best display that works, if one does: an env may draw nothing."""
    try:
        return choose_display().variables() if is_left_to_us() else {}
    except RuntimeError:
        return {}
