"""Which checkpoints to score, how to build each one's policy, and what they all play."""

import json
import os
import pkgutil
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

from lightning_vla_eval._checks import check_count
from lightning_vla_eval.analysis.runs import differences
from lightning_vla_eval.callback.settings import Settings
from lightning_vla_eval.evaluation import Rollouts
from lightning_vla_eval.evaluation.team import ALONE, Team
from lightning_vla_eval.sim import Suite
from lightning_vla_eval.study.checkpoints import Checkpoint, digest_of, find_checkpoints
from lightning_vla_eval.study.config import Config, read_config, saved_config
from lightning_vla_eval.study.identity import identity_of, protocol_of

#: From a checkpoint's path to a LightningModule, or to a Policy.
Load = Callable[[Path], Any]


@dataclass(frozen=True)
class Plan:
    """Made by :func:`make_plan`. Use ``dataclasses.replace`` or :meth:`playing` to change it.

    Attributes:
        configs: each checkpoint's own, in the order of run and step.
        rollouts: None leaves them out.
        max_examples: None follows each config's callback.
        team: the processes that share the work. Each must make the same calls.
    """

    configs: dict[Checkpoint, Config]
    rollouts: Rollouts | None
    name: str | None = None
    load: Load | None = None
    max_examples: int | None = None
    accelerator: str = "auto"
    team: Team = ALONE

    def playing(self, **changes: Any) -> "Plan":
        """With these fields of the rollouts changed. None leaves a field as it is."""
        given = {key: value for key, value in changes.items() if value is not None}
        return replace(self, rollouts=replace(self.required_rollouts(), **given)) if given else self

    def narrowed(self, episodes: int | None, max_examples: int | None, **changes: Any) -> "Plan":
        """As :meth:`playing`, but 0 ``episodes`` leave the rollouts out, and ``workers`` then mean nothing."""
        check_count("max_examples", max_examples or 0, minimum=0)
        plan = replace(self, max_examples=max_examples, rollouts=None if episodes == 0 else self.rollouts)
        return plan.playing(episodes=episodes or None, **changes | ({} if plan.rollouts else {"workers": None}))

    def as_in_training(self) -> "Plan":
        """On the scenes that the config's callback plays, which are no test scenes unless it says so."""
        if self.rollouts is None:
            return self
        own = next(iter(self.configs.values())).build_callback().settings.rollouts
        if own is None or own.suite.name != self.rollouts.suite.name:
            return self.playing(split="validation")
        return self.playing(**{key: getattr(own, key) for key in ("split", "episodes", "conditions", "first_episode")})

    def check_same_everywhere(self) -> None:
        """Ranks with other files or libraries would pool episodes that do not belong together."""
        if self.team.size == 1:
            return
        first, *others = self.team.gather(
            lambda: (
                {f"run {each.run}, step {each.step}": self.identity(each) for each in self.configs}
                | {"episodes": self.rollouts and self.rollouts.episode_count}
            )
        )
        for rank, other in enumerate(others, start=1):
            if unlike := differences(first, other):
                raise ValueError(
                    f"Ranks 0 and {rank} were given different work: {next(iter(unlike.values()))[:300]}. "
                    "Each needs the same files at the same paths, the same options and the same library versions."
                )

    def required_rollouts(self) -> Rollouts:
        if self.rollouts is None:
            raise ValueError(
                "There is no simulator to play in. Give the config's VLAEvalCallback rollouts, or name a suite, "
                "as in --suite Tabletop"
            )
        return self.rollouts

    def settings(self, checkpoint: Checkpoint) -> Settings:
        """The callback's settings for the held-out pass."""
        settings = replace(self.configs[checkpoint].build_callback().settings, rollouts=None)
        return settings if self.max_examples is None else replace(settings, max_examples=self.max_examples)

    def identity(self, checkpoint: Checkpoint) -> dict[str, Any]:
        """All that is known to decide a checkpoint's results, but for the number of episodes, as JSON values."""
        return identity_of(checkpoint, self.configs[checkpoint], self.rollouts, self.load, self.max_examples)

    def default_folder(self, command: str) -> Path:
        """The same for the same work, so that a repeated command goes on and any other starts afresh."""
        identities = json.dumps([self.identity(checkpoint) for checkpoint in self.configs])
        return Path("runs") / command / digest_of([identities.encode()])


def make_plan(
    checkpoints: Iterable[str | os.PathLike[str]],
    config: str | os.PathLike[str] | None = None,
    *,
    load: Load | str | None = None,
    suite: Suite | None = None,
    name: str | None = None,
    accelerator: str = "auto",
    team: Team = ALONE,
) -> Plan:
    """Plan the suite's default episodes of every condition, on the test split.

    Args:
        checkpoints: files, or folders that hold ``.ckpt`` files at any depth.
        config: as for ``fit``. By default each run's own ``config.yaml``, or none where ``load`` is given.
        load: builds the LightningModule or the Policy from a path, in place of the config's model. A string
            is its import path.
        suite: in place of the one in the config's callback.
        name: which of the config's callbacks to follow.
        accelerator: as for a Trainer. Each process uses one device.
        team: from :func:`launched_team`, to share the work between processes.
    """
    load = _imported(load) if isinstance(load, str) else load
    read = cache(lambda file: read_config(file.expanduser(), name))
    configs = {}
    for checkpoint in find_checkpoints(checkpoints, name, any_format=load is not None):
        file = Path(config) if config else None if load else saved_config(checkpoint.path)
        own = read(file) if file else Config()
        if own.model is None and load is None:
            raise ValueError(f"{file} names no model. Give it a model with a class_path, or give --load.")
        if config is None and checkpoint.training_seed is None:
            checkpoint = replace(checkpoint, training_seed=own.seed)
        configs[checkpoint] = own
    first_users = {id(own): checkpoint for checkpoint, own in reversed(configs.items())}
    (first, callback), *others = ((each, configs[each].build_callback()) for each in first_users.values())
    rollouts = _for_publishing(callback.settings.rollouts, suite)
    for checkpoint, other in others:
        if unlike := differences(protocol_of(rollouts), protocol_of(_for_publishing(other.settings.rollouts, suite))):
            raise ValueError(
                f"The configs of {first.path} and {checkpoint.path} ask for different rollouts: "
                f"{'; '.join(unlike.values())}. Evaluate them apart, or give one --config for both."
            )
    return Plan(configs, rollouts, callback.name, load, accelerator=accelerator, team=team)


def _imported(path: str) -> Load:
    try:
        function = pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError) as error:
        raise ValueError(f"--load {path} cannot be imported: {error}. Expected my_module.my_function.") from None
    if not callable(function):
        raise ValueError(f"--load {path} must name a function, got a {type(function).__name__}.")
    return function


def _for_publishing(during_training: Rollouts | None, suite: Suite | None) -> Rollouts | None:
    """How a policy is driven carries over. What was cut down to save time in training does not."""
    if during_training is None:
        return None if suite is None else Rollouts(suite, split="test")
    suite = suite or during_training.suite
    return replace(during_training, suite=suite, episodes=None, conditions=None, split="test", first_episode=0)
