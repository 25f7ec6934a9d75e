"""A Gymnasium env as a suite."""

import re
from collections.abc import Callable, Sequence
from functools import partial
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, Literal

from lightning_vla_eval._arguments import check_choice, check_count
from lightning_vla_eval.sim import IN_DISTRIBUTION, Environment, Suite
from lightning_vla_eval.suites.gl import variables_if_available
from lightning_vla_eval.suites.gym.conditions import GymCondition
from lightning_vla_eval.suites.gym.settings import Step, packed_registry

if TYPE_CHECKING:
    from lightning_vla_eval.suites.gym.environment import Traits

_REFERENCE = GymCondition(IN_DISTRIBUTION.name, IN_DISTRIBUTION.axis)


class GymSuite(Suite):
    """A suite of one task, played in a Gymnasium env whose action space is a Box.

    The policy gets the env's observation in LeRobot's keys: ``observation.state`` for the main vector, and
    ``observation.images.<name>`` for each image. Actions reach it as they are. docs/your-scene.md has the details.

    Args:
        make_env: builds one env. It runs in the worker processes, and may be a lambda.
        conditions: changes to it. The reference, ``in_distribution``, is added unless one has that name.
        success: a key of ``info``, or ``success(step) -> bool`` on a :class:`Step`.
        success_at: ``"any"`` ends an episode at its first success; ``"last"`` judges only its last step.
        progress: ``progress(step)``, from 0 to 1. It breaks ties between checkpoints.
        max_steps: an episode's budget; by default the env's time limit.
        instruction: the policy's ``task``, or ``instruction(observation, info)`` on what a reset gave. By default
            the text in the observation, or the env's ``task_description``.
        render: a camera name, under which the policy gets ``env.render()``. Only frames that it reads are drawn.
        reuse_env: keep an env from one episode to the next. It saves the time to build one, but whatever its reset
            forgets reaches the next episode: run ``check_suite`` first.
        envs_per_worker: the most envs that one process holds at a time; by default its share of two full batches.
        name: recorded with each episode.

    Example:
        >>> import gymnasium
        >>> from lightning_vla_eval.suites.gym import action_delay
        >>> suite = GymSuite(
        ...     lambda: gymnasium.make("MountainCarContinuous-v0"),
        ...     conditions=[action_delay(2)],
        ...     success=lambda step: step.terminated,
        ... )
        >>> [condition.name for condition in suite.conditions]
        ['in_distribution', 'action_delay']
    """

    conditions: Sequence[GymCondition]

    def __init__(
        self,
        make_env: Callable[..., Any],
        conditions: Sequence[GymCondition] = (),
        *,
        success: str | Callable[[Step], Any] = "is_success",
        success_at: Literal["any", "last"] = "any",
        progress: Callable[[Step], float] | None = None,
        max_steps: int | None = None,
        instruction: str | Callable[[Any, dict[str, Any]], str] | None = None,
        render: str | None = None,
        reuse_env: bool = False,
        envs_per_worker: int | None = None,
        name: str = "gym",
    ) -> None:
        if find_spec("gymnasium") is None:
            raise ImportError('GymSuite needs Gymnasium: pip install ".[gym]" in a checkout of lightning-vla-eval.')
        _require(callable(make_env), "make_env", "a function such as `lambda: gymnasium.make(...)`", make_env)
        _require(isinstance(success, str) or callable(success), "success", "a key of info or a function", success)
        _require(progress is None or callable(progress), "progress", "a function of a step", progress)
        _require(isinstance(render, str | None), "render", "a camera name such as 'front'", render)
        _require(isinstance(conditions, Sequence), "conditions", "a list", conditions)
        for condition in conditions:
            _require(isinstance(condition, GymCondition), "Each condition", "a GymCondition", condition)
        check_choice("success_at", success_at, ("any", "last"))
        for label, count in (("envs_per_worker", envs_per_worker), ("max_steps", max_steps)):
            check_count(label, 1 if count is None else count)
        references = [condition for condition in conditions if condition.name == _REFERENCE.name] or [_REFERENCE]
        self.conditions = references + [condition for condition in conditions if condition.name != _REFERENCE.name]
        self.factory, self.name, self.instruction, self.render = make_env, name, instruction, render
        self.success, self.success_at, self.progress, self.max_steps = success, success_at, progress, max_steps
        self.reuse_env, self.envs_per_worker = reuse_env, envs_per_worker
        #: The registry of the process that pickled this suite.
        self.registry: dict[str, bytes] = {}
        self._traits: Traits | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"registry": self.registry | packed_registry(), "_traits": None}

    def make_env(self) -> Environment:
        # Imported here, so that only the processes that simulate load Gymnasium.
        from lightning_vla_eval.suites.gym.environment import GymEnvironment, validate_conditions

        self._traits = self._traits or validate_conditions(self)  # once in each process
        env = GymEnvironment(self, self._traits.coverage, self._traits.refuses_outside)
        env.action_low, env.action_high = self._traits.actions.low, self._traits.actions.high
        return env

    def worker_environment(self, worker: int) -> dict[str, str]:
        return variables_if_available()

    def protocol(self) -> dict[str, Any]:
        settings = ("success", "success_at", "progress", "max_steps", "instruction", "render", "reuse_env")
        changes = ("kwargs", "wrapper", "options", "reword")
        return {name: _describe(getattr(self, name)) for name in settings} | {
            "conditions": {
                condition.name: {name: _describe(value) for name in changes if (value := getattr(condition, name))}
                for condition in self.conditions
            }
        }


def _require(holds: bool, name: str, expected: str, value: object) -> None:
    if not holds:
        raise TypeError(f"{name} must be {expected}, got {value!r}.")


def _describe(value: Any) -> Any:
    """A setting as a JSON value that is the same in every process."""
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, partial):
        given = [*map(_describe, value.args), *(f"{key}={_describe(part)}" for key, part in value.keywords.items())]
        return f"{_describe(value.func)}({', '.join(map(str, given))})"
    return getattr(value, "__name__", None) or re.sub(r" at 0x[0-9a-fA-F]+", "", repr(value))
