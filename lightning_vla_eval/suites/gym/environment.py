"""A Gymnasium env as an ``Environment``, and the checks that it must pass before any episode is played."""

from collections.abc import Callable, Sequence
from contextlib import closing
from typing import Any, Literal, NamedTuple, cast

import gymnasium
import numpy as np

from lightning_vla_eval._arguments import InputError
from lightning_vla_eval.sim import Condition, Environment, Observation, Scene, Start
from lightning_vla_eval.sim.simulator import ActionSpace
from lightning_vla_eval.sim.solved import zero_action
from lightning_vla_eval.sim.suite import IMAGE_PREFIX
from lightning_vla_eval.suites.gym.conditions import GymCondition
from lightning_vla_eval.suites.gym.fingerprints import Coverage, choose_coverage
from lightning_vla_eval.suites.gym.instance import Instance
from lightning_vla_eval.suites.gym.observations import convert, text_in
from lightning_vla_eval.suites.gym.settings import GymSettings, Step

_SAMPLED_SCENES = 12


class Traits(NamedTuple):
    """What a trial of the reference env shows.

    Attributes:
        actions: its action space.
        coverage: what its fingerprints must cover.
        refuses_outside: whether it raises on an action outside its space.
    """

    actions: ActionSpace
    coverage: Coverage
    refuses_outside: bool


class GymEnvironment(Environment):
    """An ``Environment`` that builds the user's env for each episode, or with ``reuse_env`` for each condition.

    Args:
        coverage: what the fingerprints cover.
        clips: clip actions to the action space.

    Attributes:
        last_step: what the env last returned, or None before an episode's first action.
        is_success: whether the env reported success at that step, or None where it said nothing.
    """

    def __init__(self, suite: GymSettings, coverage: Coverage | None = None, clips: bool = False) -> None:
        self._suite, self._coverage, self._clips = suite, coverage or Coverage(), clips
        self._instance: Instance | None = None
        self.last_step: Step | None = None
        self.is_success: bool | None = None

    @property
    def instance(self) -> Instance:
        """The env of the present episode."""
        return cast(Instance, self._instance)

    def reset(self, scene: Scene, condition: Condition) -> Start:
        condition = cast(GymCondition, condition)
        if not (self._suite.reuse_env and self._instance and self._instance.condition is condition):
            self._build(condition)
        return self.restart(scene)

    def restart(self, scene: Scene) -> Start:
        """Reset the env that is built already."""
        self._seed = int(scene.rng().integers(2**31))
        raw, info = self.instance.reset(self._seed)
        self._seen, self._steps, self.last_step, self.is_success = convert(raw), 0, None, None
        self.instance.draws |= any(key.startswith(IMAGE_PREFIX) for key in self._seen)
        # Only a True is believed, as many envs put a fixed False into the info of a reset.
        key, ends_at_once = self._suite.success, self._suite.success_at == "any"
        solved = True if ends_at_once and isinstance(key, str) and np.array_equal(info.get(key, 0), 1) else None
        return Start(self._instruction(raw, info), self.fingerprint(self._coverage), self._max_steps, solved)

    def fingerprint(self, coverage: Coverage) -> str:
        """The fingerprint of the start that the env was just reset to."""
        return coverage.fingerprint(self._seed, self._seen, self.instance.data, self.observe)

    def step(self, action: np.ndarray) -> Literal["success", "failure"] | None:
        command = action.clip(self.action_low, self.action_high) if self._clips else action
        step = self.instance.step(command.astype(self._space.dtype).reshape(self._space.shape))
        self._seen = convert(step.observation)
        self._steps += 1
        if self._is_unstable():
            self.last_step = self.is_success = None
            return "failure"
        self.last_step, self.is_success = step, _reported_success(self._suite.success, step)
        is_out_of_steps = self._steps >= self._max_steps
        if self.is_success and (
            self._suite.success_at == "any" or step.terminated or step.truncated or is_out_of_steps
        ):
            return "success"
        return "failure" if step.terminated or (step.truncated and not is_out_of_steps) else None

    def observe(self) -> Observation:
        if self._suite.render is None:
            return self._seen
        return {IMAGE_PREFIX + self._suite.render: self.instance.render()} | self._seen

    def progress(self) -> float:
        if self.is_success:
            return 1.0
        return self._suite.progress(self.last_step) if self._suite.progress and self.last_step else 0.0

    def frame(self) -> np.ndarray | None:
        """What the policy sees, or else what the env can draw."""
        frame = super().frame()
        if frame is None:
            return self.instance.render() if self.instance.env.render_mode == "rgb_array" else None
        return frame.repeat(3, axis=2) if frame.shape[2] == 1 else frame[..., :3]

    def close(self) -> None:
        instance, self._instance = self._instance, None
        if instance:
            instance.close()

    def _build(self, condition: GymCondition) -> None:
        self.close()
        self._instance = Instance(self._suite, condition)
        env = self._instance.env
        if not isinstance(env.action_space, gymnasium.spaces.Box):
            raise TypeError(f"A policy gives vectors, so the action space must be a Box, got {env.action_space}.")
        if self._suite.render is not None and env.render_mode != "rgb_array":
            raise InputError(f"render= needs an env made with render_mode='rgb_array', got {env.render_mode!r}.")
        self._space = env.action_space
        self.action_low, self.action_high = self._space.low.ravel(), self._space.high.ravel()
        self.control_rate = _control_rate(env)
        self._max_steps = _step_limit(env, self._suite.max_steps)

    def _instruction(self, observation: Any, info: dict[str, Any]) -> str:
        given, reword = self._suite.instruction, self.instance.condition.reword
        if given is None:
            given = text_in(observation) or getattr(self.instance.env.unwrapped, "task_description", "")
        sentence = given(observation, info) if callable(given) else given
        if reword and not sentence:
            raise InputError("The env has no instruction to reword. Pass GymSuite(instruction=...).")
        sentence = reword(sentence) if reword else sentence
        if not isinstance(sentence, str):
            raise TypeError(f"An instruction must be a string, got {sentence!r}.")
        return sentence

    def _is_unstable(self) -> bool:
        if (data := self.instance.data) is not None:
            # Imported here, so that another simulator's env loads no MuJoCo.
            from lightning_vla_eval.suites.mujoco_changes import has_blown_up

            if has_blown_up(data):
                return True
        # An infinite value may be a range finder's honest reading.
        return any(np.isnan(value).any() for value in self._seen.values() if value.dtype.kind == "f")


def validate_conditions(suite: GymSettings) -> Traits:
    """Check that each condition can be built, keeps the reference's shapes and reports success.

    A fault that was found only later would be recorded as a broken simulator.

    Returns:
        The reference condition's traits.
    """
    reference = None
    for condition in suite.conditions:
        try:
            with closing(GymEnvironment(suite)) as env:
                shapes = _validate_condition(suite, env, condition)
                if reference is None:
                    reference, traits = shapes, _traits(suite, env)
        except Exception as error:
            if reference is None:
                raise
            raise InputError(f"The condition {condition.name!r} cannot run. {type(error).__name__}: {error}") from error
        if shapes != reference:
            raise InputError(
                f"Conditions share a batch, so they need the same shapes: the reference has {reference}, "
                f"but {condition.name!r} has {shapes}."
            )
    return traits


def _traits(suite: GymSettings, env: GymEnvironment) -> Traits:
    """Try a built env on a few scenes, and on an action outside its space."""

    def sample(coverages: Sequence[Coverage]) -> list[list[str]]:
        found: list[list[str]] = [[] for _ in coverages]
        for number in range(_SAMPLED_SCENES):
            env.restart(Scene(0, "validation", suite.tasks[0].name, number))
            for fingerprints, coverage in zip(found, coverages, strict=True):
                fingerprints.append(env.fingerprint(coverage))
        return found

    actions, coverage = ActionSpace(env.action_low, env.action_high), choose_coverage(sample)
    try:
        env.step(np.where(np.isfinite(actions.high), actions.high + 1.0, np.nan_to_num(actions.low, neginf=0) - 1.0))
    except Exception:
        return Traits(actions, coverage, refuses_outside=True)
    return Traits(actions, coverage, refuses_outside=False)


def _validate_condition(suite: GymSettings, env: GymEnvironment, condition: GymCondition) -> dict[str, tuple[int, ...]]:
    """Play zero actions until the env reports on success. Returns the observation's and the action's shapes."""
    start = env.reset(Scene(0, "validation", suite.tasks[0].name, 0), condition)
    shapes = {key: value.shape for key, value in env.observe().items()}
    if condition.needs_images and not any(key.startswith(IMAGE_PREFIX) for key in shapes):
        raise InputError(
            f"It changes only what cameras see, and the policy gets no image, only {list(shapes)}. "
            "Pass GymSuite(render='<camera name>') to give it env.render()."
        )
    keys: set[str] = set()
    # To the end if need be, as some envs report only at the last step.
    for _ in range(start.max_steps):
        outcome = env.step(zero_action(env.action_low, env.action_high))
        if env.is_success is not None or env.last_step is None:  # no last step: the physics blew up
            return shapes | {"action": env.action_low.shape}
        keys.update(env.last_step.info)
        if outcome:
            break
    silence = (
        f"info never held {suite.success!r} (it held {sorted(keys) or 'nothing'})"
        if isinstance(suite.success, str)
        else "success(step) gave only None"
    )
    raise InputError(
        f"The env does not report success, so every episode would score 0: in a whole episode, {silence}. Pass "
        "GymSuite(success='<key of info>'), or a function that gives True or False, as in "
        "success=lambda step: step.info.get('solved', False)."
    )


def _reported_success(success: str | Callable[[Step], Any], step: Step) -> bool | None:
    """Whether the task is done at this step, or None where the env does not say."""
    value = step.info.get(success) if isinstance(success, str) else success(step)
    if value is None:
        return None
    # Not bool(value): a reward, a distance or a NaN would pass for a success.
    if np.size(value) != 1 or np.asarray(value).item() not in (0, 1):
        source = f"info[{success!r}]" if isinstance(success, str) else "the result of success(step)"
        raise TypeError(f"Expected {source} to be True, False, 1 or 0, got {value!r}.")
    return bool(value)


def _step_limit(env: gymnasium.Env, wanted: int | None) -> int:
    """An episode's budget in control steps: ``wanted``, or else the env's own time limit."""
    limits = [env.spec.max_episode_steps] if env.spec and env.spec.max_episode_steps else []
    while isinstance(env, gymnasium.Wrapper):  # an env that gymnasium.make did not build has no spec
        if isinstance(env, gymnasium.wrappers.TimeLimit):
            limits.append(env._max_episode_steps)
        env = env.env
    if wanted is None and not limits:
        raise InputError(f"{env} has no time limit, so an episode might never end. Pass GymSuite(max_steps=...).")
    if wanted is not None and limits and wanted > min(limits):
        raise InputError(
            f"max_steps is {wanted}, but the env's own time limit ends an episode after {min(limits)}. "
            "Raise that limit, as in gymnasium.make(..., max_episode_steps=...)."
        )
    return int(wanted or min(limits))


def _control_rate(env: gymnasium.Env[Any, Any]) -> float:
    """The env's control steps in a second. ``render_fps`` comes last, as it may only say how fast a video plays."""
    inner = env.unwrapped
    hertz, frequency, seconds = (getattr(inner, name, None) for name in ("control_hz", "control_freq", "dt"))
    rates = (hertz, frequency, isinstance(seconds, float) and seconds and 1 / seconds, env.metadata.get("render_fps"))
    return float(next(filter(None, rates), Environment.control_rate))
