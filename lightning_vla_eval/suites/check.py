"""Checks that a suite's episodes repeat, and that each condition changes only what its axis allows."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from itertools import islice

import numpy as np

from lightning_vla_eval._arguments import InputError, check_count
from lightning_vla_eval._rng import isolate_globals
from lightning_vla_eval.sim import IN_DISTRIBUTION, Condition, Observation, Scene, Start, Suite
from lightning_vla_eval.sim.simulator import Done, Job, Observed, Reset, Simulator, Step, play_episode
from lightning_vla_eval.sim.solved import zero_action
from lightning_vla_eval.sim.suite import IMAGE_MARK, IMAGE_PREFIX

_ASPECTS = ("instruction", "start", "states", "images", "progress", "budget")
#: The aspects that a condition may change, by its axis. It must change the first. A new instruction may set another
#: goal, and so change the progress.
_MAY_CHANGE = {"none": (), "language": ("instruction", "progress"), "camera": ("images",), "lighting": ("images",)}
#: The aspects that a condition on any other axis may change. It must change at least one.
_PHYSICAL = ("start", "states", "images", "progress")
_TRUE_STATE = "observation.environment_state"
#: For how many control steps a random action is held.
_HOLD = 5
#: The tolerance between two frames, out of 255: a GPU need not draw a frame the same twice.
_PIXEL_NOISE = 2

Actor = Callable[[Observation], np.ndarray]


@dataclass
class SuiteReport:
    """The findings of :func:`check_suite`. Print it, or assert it: it is true where there are no ``problems``.

    Attributes:
        suite: the suite's name.
        scenes: how many scenes were played under each condition.
        changes: what each condition changed, out of ``instruction``, ``start`` (the scene's fingerprint),
            ``states``, ``images``, ``progress`` (with the outcome, and ``observation.environment_state``, which may
            hold the goal) and ``budget``.
        problems: a sentence for each problem.
    """

    suite: str
    scenes: int
    changes: dict[str, list[str]] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)

    def __bool__(self) -> bool:
        return not self.problems

    def __repr__(self) -> str:
        width = max(map(len, self.changes), default=0)
        rows = [f"  {name:{width}}  changes {', '.join(found) or 'nothing'}" for name, found in self.changes.items()]
        verdict = [f"Problem: {problem}" for problem in self.problems] or ["No problem found."]
        return "\n".join([f"{self.suite}, on {self.scenes} scenes:", *rows, *verdict])


@dataclass
class _Trace:
    """One played episode: its start, what was observed, the chunks that ran, and how it ended."""

    start: Start
    observations: list[Observation]
    actions: list[np.ndarray] = field(default_factory=list)
    end: tuple[object, ...] = ()


def check_suite(suite: Suite, episodes: int = 3, steps: int = 30, act: Actor | None = None) -> SuiteReport:
    """Play the same actions under every condition, in this process, and compare what happens.

    It finds episodes that do not repeat or that depend on earlier ones, scenes that are all alike or solved from the
    start, and conditions that change nothing, or something off their axis.

    Args:
        suite: the suite to check.
        episodes: scenes of each task to play. Ten times as many are looked at for being solved from the start.
        steps: control steps to play in each.
        act: ``act(observation) -> action``, on one unbatched observation. By default actions are random, and may
            never reach what a condition changes.

    Returns:
        A report to print, which is true where there are no problems.

    Example:
        >>> from lightning_vla_eval.suites import Tabletop
        >>> check_suite(Tabletop(), episodes=1, steps=5).changes["recoloured"]
        ['images']
    """
    if not isinstance(suite, Suite):
        raise TypeError(f"suite must be an instance of Suite, such as Tabletop(), got {suite!r}.")
    check_count("episodes", episodes)
    check_count("steps", steps)
    conditions = {condition.name: condition for condition in suite.conditions}
    if (reference := conditions.pop(IN_DISTRIBUTION.name, None)) is None:
        raise InputError(f"A suite needs a condition named {IN_DISTRIBUTION.name!r}, got {list(conditions)}.")
    scenes = _scenes(suite, episodes)
    report = SuiteReport(suite.name, len(scenes))
    with isolate_globals():
        with closing(Simulator(suite)) as simulator:
            traces = {scene: _record(simulator, scene, reference, steps, act) for scene in scenes}
        with closing(Simulator(suite)) as simulator:
            if problem := _unrepeatable(simulator, reference, traces):
                report.problems.append(f"{problem} Conditions cannot be compared until that is mended.")
                return report
            report.problems += _alike(traces) + _solved(simulator, reference, _scenes(suite, 10 * episodes))
        for condition in conditions.values():
            # A new simulator for each, so that what one condition leaves behind is not blamed on the next.
            with closing(Simulator(suite)) as simulator:
                _check_condition(simulator, condition, reference, traces, report)
    return report


def _scenes(suite: Suite, episodes: int) -> list[Scene]:
    count = min(episodes, suite.split_size("validation") or episodes)
    return [Scene(0, "validation", task.name, number) for task in suite.tasks for number in range(count)]


def _unrepeatable(simulator: Simulator, condition: Condition, traces: dict[Scene, _Trace]) -> str | None:
    """Replay the traces in reverse order, and describe the first that comes out differently."""
    for scene, trace in reversed(traces.items()):
        if found := _differences(trace, _play(simulator, scene, condition, trace.actions)):
            return (
                f"{condition.name} does not repeat: played again in another order, episode {scene.episode} of "
                f"{scene.task} differs in its {', '.join(found)}. An episode must follow from its seed alone."
            )
    return None


def _alike(traces: dict[Scene, _Trace]) -> list[str]:
    """A problem for each task whose scenes all start alike."""
    problems = []
    for task in dict.fromkeys(scene.task for scene in traces):
        first, *others = [_Trace(trace.start, trace.observations[:1]) for s, trace in traces.items() if s.task == task]
        if others and not any(_differences(first, other) for other in others):
            problems.append(f"All {len(others) + 1} scenes of {task} start alike, so more episodes would add nothing.")
    return problems


def _solved(simulator: Simulator, condition: Condition, scenes: list[Scene]) -> list[str]:
    """A problem if doing nothing solves any of the scenes."""
    idle, solved = Step(zero_action(**vars(simulator.action_space))[None]), []
    for scene in scenes:
        simulator.handle(Reset(Job(scene, condition.name), history=1))
        if isinstance(end := simulator.handle(idle), Done) and end.outcome == "solved_at_reset":
            solved.append(scene)
    if not solved:
        return []
    return [
        f"{condition.name} is solved before the policy acts in {len(solved)} of {len(scenes)} scenes, such as "
        f"episode {solved[0].episode} of {solved[0].task}."
    ]


def _check_condition(
    simulator: Simulator, condition: Condition, reference: Condition, traces: dict[Scene, _Trace], report: SuiteReport
) -> None:
    """Replay the reference's actions under ``condition``, and add its changes and problems to ``report``."""
    changed = {scene: _play(simulator, scene, condition, trace.actions) for scene, trace in traces.items()}
    found = {aspect for scene in traces for aspect in _differences(traces[scene], changed[scene])}
    report.changes[condition.name] = aspects = [aspect for aspect in _ASPECTS if aspect in found]
    allowed = _MAY_CHANGE.get(condition.axis, _PHYSICAL)
    if allowed and not aspects:
        report.problems.append(
            f"{condition.name} changes nothing that the policy gets or does. If it takes a purposeful robot to "
            "show, pass `act` or more `steps`."
        )
    elif allowed and condition.axis in _MAY_CHANGE and allowed[0] not in found:
        report.problems.append(f"{condition.name} is on the {condition.axis} axis, but leaves the {allowed[0]} alone.")
    if stray := [aspect for aspect in aspects if aspect not in allowed]:
        report.problems.append(f"{condition.name} is on the {condition.axis} axis, but changes the {', '.join(stray)}.")
    first = next(iter(traces))
    if problem := _unrepeatable(simulator, condition, {first: changed[first]}):
        report.problems.append(problem)
    if found & {"start", "states", "progress"}:
        report.problems += _solved(simulator, condition, list(traces))
    if left := _differences(traces[first], _play(simulator, first, reference, traces[first].actions)):
        report.problems.append(f"{condition.name} outlasts its episode: it changes the next one's {', '.join(left)}.")


def _record(simulator: Simulator, scene: Scene, condition: Condition, steps: int, act: Actor | None) -> _Trace:
    """Play one episode with ``act``, or else with random actions."""
    rng, space = scene.rng("check"), simulator.action_space
    low = np.where(np.isfinite(space.low), space.low, np.minimum(space.high, 1) - 2)
    high = np.where(np.isfinite(space.high), space.high, low + 2)

    def chunks() -> Iterator[np.ndarray]:
        for step in range(0, steps, 1 if act else _HOLD):
            action = np.asarray(act(simulator.env.observe()), dtype=np.float64) if act else rng.uniform(low, high)
            if action.shape != low.shape:
                raise InputError(f"act must return one action of shape {low.shape}, got {action.shape}.")
            yield np.tile(action, (1 if act else min(_HOLD, steps - step), 1))

    return _play(simulator, scene, condition, chunks())


def _play(simulator: Simulator, scene: Scene, condition: Condition, chunks: Iterable[np.ndarray]) -> _Trace:
    remaining, seen, played = iter(chunks), [], []

    def next_chunk(observed: Observed) -> np.ndarray | None:
        seen.append(observed)
        played.extend(chunk := list(islice(remaining, 1)))
        return chunk[0].copy() if chunk else None

    done = play_episode(simulator.handle, Job(scene, condition.name), next_chunk)
    return _Trace(seen[0].start, [each.observation for each in seen], played, (done, str(simulator.env.progress())))


def _differences(one: _Trace, other: _Trace) -> list[str]:
    """The aspects in which two episodes differ."""
    pairs = zip(one.observations, other.observations, strict=False)
    keys = {key for a, b in pairs for key in a.keys() | b.keys() if not _same(key, a.get(key), b.get(key))}
    differs = {
        "instruction": one.start.instruction != other.start.instruction,
        "start": one.start.scene.partition(IMAGE_MARK)[0] != other.start.scene.partition(IMAGE_MARK)[0],
        "states": any(not key.startswith(IMAGE_PREFIX) for key in keys - {_TRUE_STATE}),
        "images": any(key.startswith(IMAGE_PREFIX) for key in keys),
        "progress": one.end != other.end or _TRUE_STATE in keys,
        "budget": one.start.max_steps != other.start.max_steps,
    }
    return [aspect for aspect in _ASPECTS if differs[aspect]]


def _same(key: str, one: np.ndarray | None, other: np.ndarray | None) -> bool:
    if one is None or other is None or one.shape != other.shape:
        return False
    tolerance = _PIXEL_NOISE if key.startswith(IMAGE_PREFIX) else 1e-9
    return bool(np.allclose(one.astype(np.float64), other, rtol=0, atol=tolerance, equal_nan=True))
