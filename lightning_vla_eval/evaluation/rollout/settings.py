"""Which episodes to play, and how."""

import copy
import math
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

from lightning_vla_eval._arguments import InputError, check_choice, check_count
from lightning_vla_eval.records.types import as_stored
from lightning_vla_eval.sim import IN_DISTRIBUTION, SPLITS, Scene, Suite
from lightning_vla_eval.sim.simulator import Job

MAX_EPISODES = 1_000_000


@dataclass(frozen=True)
class Rollouts:
    """A factored evaluation on a suite. ``None`` stands for the suite's default, which is recorded with the results.

    Args:
        suite: the benchmark.
        episodes: how many to play for each task and condition.
        conditions: their names; by default all. The reference, ``in_distribution``, always runs. On any suite,
            ``"latency_2"`` is the reference with 2 more steps of latency.
        split: ``"validation"`` (the default of the callback and of ``Evaluator``), ``"selection"`` or
            ``"test"`` (the default elsewhere).
        execute: how many actions of a chunk run before the next is asked for.
        latency: the control steps from an observation until its chunk takes effect. The robot goes on with its last
            chunk meanwhile, and the new one's first actions are skipped.
        ensemble: average all chunks that cover a step, with the weights ``exp(-ensemble * i)`` from the oldest on, as
            ACT does with 0.01. ``execute`` is then 1 by default. None follows the policy's ``ensemble``, if it has one.
        prepare: maps a batch of observations to the model's own format.
        workers: simulator processes for each training process; 0 simulates in the training process.
        max_batch: the most episodes in one call of the policy.
        timeout: seconds that a started simulator may stay silent before it is replaced.
        every_n_validations: the callback plays at every n-th validation, and at the last.
        seed: picks the scenes and the policy's noise.
        first_episode: the number of the first episode, to go on where an earlier evaluation stopped.

    Example:
        >>> from lightning_vla_eval.suites import Tabletop
        >>> rollouts = Rollouts(Tabletop(), episodes=20, conditions=["recoloured"])
        >>> rollouts.condition_names, len(rollouts.jobs())
        (['in_distribution', 'recoloured'], 40)
    """

    suite: Suite
    _: KW_ONLY
    episodes: int | None = None
    conditions: Sequence[str] | None = None
    split: str | None = None
    execute: int | None = None
    latency: int = 0
    ensemble: float | None = None
    prepare: Callable[[dict[str, Any]], Any] | None = None
    workers: int | None = None
    max_batch: int | None = None
    timeout: float | None = None
    every_n_validations: int = 1
    seed: int = 0
    first_episode: int = 0

    def __post_init__(self) -> None:
        if not isinstance(self.suite, Suite):
            raise TypeError(f"suite must be an instance of Suite, such as Tabletop(), got {self.suite!r}.")
        _check_suite(self.suite)
        least = {"episodes": 1, "execute": 1, "max_batch": 1, "every_n_validations": 1}
        for name, minimum in (least | {"latency": 0, "workers": 0, "seed": 0, "first_episode": 0}).items():
            if getattr(self, name) is not None:
                check_count(name, getattr(self, name), minimum)
        if self.timeout is not None and not 0 < self.timeout <= 1e6:
            raise InputError(f"timeout must be between 0 and 1e6 seconds, got {self.timeout!r}.")
        if isinstance(self.conditions, str):
            object.__setattr__(self, "conditions", [self.conditions])
        if self.ensemble is not None and (isinstance(self.ensemble, bool) or not math.isfinite(self.ensemble)):
            raise InputError(f"ensemble must be the decay of the weights, such as 0.01, got {self.ensemble!r}.")
        object.__setattr__(self, "suite", _with_latencies(self.suite, self.conditions or ()))
        for name in self.conditions or ():
            check_choice("condition", name, [condition.name for condition in self.suite.conditions])
        if self.split is not None:
            check_choice("split", self.split, SPLITS)
        self._check_size()

    def _check_size(self) -> None:
        total = self.episode_count * len(self.suite.tasks) * len(self.condition_names)
        if total > MAX_EPISODES:
            raise InputError(f"One evaluation plays at most {MAX_EPISODES:,} episodes, and this one has {total:,}.")
        held = None if self.split is None else self.suite.split_size(self.split)
        if held is not None and self.first_episode + self.episode_count > held:
            raise InputError(
                f"The {self.split} split of {self.suite.name} holds {held} scenes for each task, "
                f"but {self.first_episode + self.episode_count} are needed. Lower `episodes`."
            )

    @property
    def episode_count(self) -> int:
        """How many episodes each task and condition gets."""
        return self.episodes or self.suite.default_episodes

    @property
    def condition_names(self) -> list[str]:
        """The conditions that run, in the suite's order."""
        names = [condition.name for condition in self.suite.conditions]
        return [name for name in names if self.conditions is None or name in (IN_DISTRIBUTION.name, *self.conditions)]

    def with_default_split(self, split: str) -> "Rollouts":
        """A copy that plays ``split``, unless a split is named already."""
        return replace(self, split=self.split or split)

    def protocol(self) -> dict[str, Any]:
        """The settings that decide which episodes are played and how, as JSON values."""
        own: dict[str, Any] = {
            "split": self.split,
            "seed": self.seed,
            "episodes": self.episode_count,
            "execute": self.execute,
        }
        # Left out at their defaults, so that records from before these settings stay comparable.
        own |= {"latency": self.latency} if self.latency else {}
        own |= {} if self.ensemble is None else {"ensemble": self.ensemble}
        return as_stored({"suite": self.suite.name, **own, "settings": self.suite.protocol()})

    def jobs(self) -> list[Job]:
        """Every episode to play, by task, then condition, then number."""
        numbers = range(self.first_episode, self.first_episode + self.episode_count)
        return [
            Job(Scene(self.seed, self.split or "test", task.name, number), condition)
            for task in self.suite.tasks
            for condition in self.condition_names
            for number in numbers
        ]


def _with_latencies(suite: Suite, names: Sequence[str]) -> Suite:
    """The suite, or a copy that also has those of these conditions that are named as ``latency_2``."""
    known = {condition.name: condition for condition in suite.conditions}
    added = [
        replace(known[IN_DISTRIBUTION.name], name=name, axis="latency", policy_latency=int(found[1]))
        for name in dict.fromkeys(names)
        if name not in known and (found := re.fullmatch(r"latency_(\d{1,6})", name))
    ]
    if added:
        suite = copy.copy(suite)
        suite.conditions = [*suite.conditions, *added]
    return suite


def _check_suite(suite: Suite) -> None:
    conditions = [condition.name for condition in suite.conditions]
    if IN_DISTRIBUTION.name not in conditions:
        raise InputError(f"A suite needs a reference condition named {IN_DISTRIBUTION.name!r}, got {conditions}.")
    if not suite.tasks:
        raise InputError(f"The suite {suite.name} has no task.")
    for kind, names in (("condition", conditions), ("task", [task.name for task in suite.tasks])):
        if repeated := [name for name, count in Counter(names).items() if count > 1]:
            raise InputError(f"Each {kind} of a suite needs a name of its own, but {repeated} stand twice.")
