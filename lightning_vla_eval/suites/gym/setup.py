"""What a Gymnasium simulator needs to know of its suite. ``GymSuite`` says what each of these means."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, Protocol

from lightning_vla_eval.sim import Task
from lightning_vla_eval.suites.gym.conditions import GymCondition
from lightning_vla_eval.suites.gym.steps import Step


class GymSetup(Protocol):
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
