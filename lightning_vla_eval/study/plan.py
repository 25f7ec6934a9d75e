"""Which checkpoints to score, how to build each one's policy, and what they all play."""

import inspect
import json
import os
import pkgutil
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

from lightning_vla_eval._arguments import InputError, check_count
from lightning_vla_eval.evaluation import DistributedContext, Rollouts
from lightning_vla_eval.records.types import as_stored, differences, library_versions
from lightning_vla_eval.sim import Suite
from lightning_vla_eval.study.checkpoints import Checkpoint, digest_of, find_checkpoints
from lightning_vla_eval.study.config import Config, read_config, saved_config

#: From a checkpoint's path to a LightningModule, or to a Policy.
Load = Callable[[Path], Any]


@dataclass(frozen=True)
class Plan:
    """Which checkpoints to score, and how. :func:`make_plan` makes one.

    Use ``dataclasses.replace`` or :meth:`playing` to change it.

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
    team: DistributedContext = field(default_factory=DistributedContext)

    def playing(self, **changes: Any) -> "Plan":
        """With these fields of the rollouts changed. None leaves a field as it is."""
        given = {key: value for key, value in changes.items() if value is not None}
        return replace(self, rollouts=replace(self.required_rollouts(), **given)) if given else self

    def narrowed(self, episodes: int | None, max_examples: int | None, **changes: Any) -> "Plan":
        """With a command's options, as in :meth:`playing`. 0 ``episodes`` leave the rollouts out."""
        check_count("max_examples", max_examples or 0, minimum=0)
        plan = replace(self, max_examples=max_examples, rollouts=None if episodes == 0 else self.rollouts)
        return plan.playing(episodes=episodes or None, **changes | ({} if plan.rollouts else {"workers": None}))

    def as_in_training(self) -> "Plan":
        """With the split, episodes and conditions that the config's callback plays, or else on the validation split."""
        if self.rollouts is None:
            return self
        own = next(iter(self.configs.values())).summary.rollouts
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
                raise InputError(
                    f"Ranks 0 and {rank} were given different work: {next(iter(unlike.values()))[:300]}. "
                    "Each needs the same files at the same paths, the same options and the same library versions."
                )

    def required_rollouts(self) -> Rollouts:
        """The rollouts, for work that cannot do without them."""
        if self.rollouts is None:
            raise InputError(
                "There is no simulator to play in. Give the config's VLAEvalCallback rollouts, or name a suite, "
                "as in --suite Tabletop"
            )
        return self.rollouts

    def settings(self, checkpoint: Checkpoint) -> dict[str, Any]:
        """What must be equal for the scores of two checkpoints to be compared, as JSON values."""
        config = self.configs[checkpoint]
        model, data, callback = (
            part.described if part else {} for part in (config.model, config.data, config.callback)
        )
        options = {key: value for key, value in callback.get("init_args", {}).items() if key != "metrics" or value}
        # The suite's arguments as the config gives them, since its protocol may leave some out.
        options["rollouts"] = {key: (options.get("rollouts") or {}).get(key) for key in ("suite", "prepare")}
        parts = {"model": model, "data": data, "callback": options, "trainer": config.trainer}
        return as_stored(parts | {"max_examples": self.max_examples} | _settings_of(self.rollouts))

    def identity(self, checkpoint: Checkpoint) -> dict[str, Any]:
        """All that is known to decide a checkpoint's results, but for the number of episodes, as JSON values."""
        settings = self.settings(checkpoint)
        options = settings["callback"]
        code = [self.load, *(settings[part].get("class_path") for part in ("model", "data"))]
        code += [options.get("policy"), options.get("unpack"), *options.get("metrics", {}).values()]
        sources = {"code": [_source(each) for each in code if each], "versions": library_versions()}
        identity = {"the checkpoint's digest": checkpoint.digest} | settings | sources | _identity_of(self.rollouts)
        return {key: value for key, value in identity.items() if key != "episodes"}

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
    team: DistributedContext | None = None,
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

    Returns:
        A :class:`Plan` for :func:`evaluate_checkpoints` or :func:`select_checkpoint`.

    Example:
        >>> plan = make_plan(["lightning_logs/version_0"]).playing(episodes=100)  # doctest: +SKIP
    """
    load = _imported(load) if isinstance(load, str) else load
    read = cache(lambda file: read_config(file.expanduser(), name))
    configs = {}
    for checkpoint in find_checkpoints(checkpoints, name, any_format=load is not None):
        file = Path(config) if config else None if load else saved_config(checkpoint.path)
        own = read(file) if file else Config()
        if own.model is None and load is None:
            raise InputError(f"{file} names no model. Give it a model with a class_path, or give --load.")
        if config is None and checkpoint.training_seed is None:
            checkpoint = replace(checkpoint, training_seed=own.seed)
        configs[checkpoint] = own
    first_users = {id(own): checkpoint for checkpoint, own in reversed(configs.items())}
    (first, summary), *others = ((each, configs[each].summary) for each in first_users.values())
    rollouts = _test_rollouts(summary.rollouts, suite)
    for checkpoint, other in others:
        if unlike := differences(_identity_of(rollouts), _identity_of(_test_rollouts(other.rollouts, suite))):
            raise InputError(
                f"The configs of {first.path} and {checkpoint.path} ask for different rollouts: "
                f"{'; '.join(unlike.values())}. Evaluate them apart, or give one --config for both."
            )
    name = summary.empty_result.name
    return Plan(configs, rollouts, name, load, accelerator=accelerator, team=team or DistributedContext())


def _settings_of(rollouts: Rollouts | None) -> dict[str, Any]:
    if rollouts is None:
        return {}
    protocol = rollouts.protocol()
    return {"the suite's settings": protocol.pop("settings"), "conditions": rollouts.condition_names} | protocol


def _identity_of(rollouts: Rollouts | None) -> dict[str, Any]:
    if rollouts is None:
        return {}
    conditions = (re.sub(r" at 0x\w+", "", repr(each)).encode() for each in rollouts.suite.conditions)
    return _settings_of(rollouts) | {
        "suite": _source(type(rollouts.suite)),
        "tasks": [task.name for task in rollouts.suite.tasks],
        "the conditions' digest": digest_of(conditions),
        "prepare": rollouts.prepare and _source(rollouts.prepare),
        "max_batch": rollouts.max_batch,
    }


def _source(code: Any) -> str:
    """A function's or class's name with a digest of its file, so that mending it voids its results."""
    code = code["class_path"] if isinstance(code, dict) else code
    code = pkgutil.resolve_name(code) if isinstance(code, str) else code
    code = code if hasattr(code, "__qualname__") else type(code)
    if str(code.__module__).startswith("lightning_vla_eval."):  # the library's version stands for its code
        return code.__qualname__
    file = Path(getattr(inspect.getmodule(code), "__file__", None) or "")
    return f"{code.__qualname__} {digest_of([file.read_bytes()]) if file.is_file() else ''}"


def _imported(path: str) -> Load:
    try:
        function = pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(f"--load {path} cannot be imported: {error}. Expected my_module.my_function.") from None
    if not callable(function):
        raise InputError(f"--load {path} must name a function, got a {type(function).__name__}.")
    return function


def _test_rollouts(during_training: Rollouts | None, suite: Suite | None) -> Rollouts | None:
    """Training's rollouts on the test split, with the suite's default number of episodes and all its conditions."""
    if during_training is None:
        return None if suite is None else Rollouts(suite, split="test")
    suite = suite or during_training.suite
    return replace(during_training, suite=suite, episodes=None, conditions=None, split="test", first_episode=0)
