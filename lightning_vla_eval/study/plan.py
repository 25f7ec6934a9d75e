"""Which checkpoints to score, how to build each one's policy, and what they all play."""

import inspect
import json
import os
import pkgutil
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from lightning_vla_eval._arguments import InputError, check_count
from lightning_vla_eval.evaluation import DistributedContext, Rollouts
from lightning_vla_eval.records.configs import class_and_arguments, find_config
from lightning_vla_eval.records.files import RUNS_FOLDER
from lightning_vla_eval.records.recipes import PARTIAL, as_recipe
from lightning_vla_eval.records.types import as_stored, differences, library_versions
from lightning_vla_eval.sim import Suite
from lightning_vla_eval.study.checkpoints import Checkpoint, digest_of, find_checkpoints, identify
from lightning_vla_eval.study.config import Config, read_config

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
        config: the file or the folder that the user gave for the configs.
        keeps_units: whether the default ``action_scale`` is the data's units, as for a watcher that began in format 1.
    """

    configs: dict[Checkpoint, Config]
    rollouts: Rollouts | None
    name: str | None = None
    load: Load | None = None
    max_examples: int | None = None
    accelerator: str = "auto"
    team: DistributedContext = field(default_factory=DistributedContext)
    config: Path | None = None
    keeps_units: bool = False

    def playing(self, **changes: Any) -> "Plan":
        """With these fields of the rollouts changed. None leaves a field as it is."""
        given = {key: value for key, value in changes.items() if value is not None}
        return replace(self, rollouts=replace(self.required_rollouts(), **given)) if given else self

    def narrowed(self, episodes: int | None, max_examples: int | None, **changes: Any) -> "Plan":
        """With a command's options, as in :meth:`playing`. 0 ``episodes`` leave the rollouts out."""
        check_count("max_examples", max_examples or 0, minimum=0)
        if episodes == 0:
            return replace(self, max_examples=max_examples, rollouts=None)
        plan = replace(self, max_examples=max_examples)
        return plan.playing(episodes=episodes, **changes | ({} if plan.rollouts else {"workers": None, "split": None}))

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
                {
                    f"run {each.run}, step {each.step}, {index}": self.identity(each)
                    for index, each in enumerate(self.configs)
                }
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
        """The settings that decide a checkpoint's episodes, but for their number, as JSON values."""
        own = {
            "the checkpoint's digest": checkpoint.digest,
            "load": _described(self.load),
            "versions": library_versions(),
        }
        identity = own | self.settings(checkpoint) | _identity_of(self.rollouts)
        return {key: value for key, value in identity.items() if key not in ("episodes", "max_examples")}

    def default_folder(self, command: str) -> Path:
        """The same for the same work, so that a repeated command goes on and any other starts afresh."""
        identities = json.dumps([self.identity(checkpoint) for checkpoint in self.configs])
        return Path("runs") / command / digest_of([identities.encode()])

    def reread(self, checkpoint: Checkpoint) -> "Plan":
        """A plan for what a checkpoint's path holds now."""
        now = replace(identify(checkpoint.path, self.name, self.load is not None), is_named=checkpoint.is_named)
        return replace(self, configs=_configs([now], self.config, self.load, self.name))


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
        config: as for ``fit``, or the run's folder that holds it. By default the one that ``fit`` saved with each
            checkpoint, or none where ``load`` is given.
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
    load = imported("--load", load) if isinstance(load, str) else load
    given = None if config is None else Path(config).expanduser()
    configs = _configs(find_checkpoints(checkpoints, name, any_format=load is not None), given, load, name)
    first_users = {id(own): checkpoint for checkpoint, own in reversed(configs.items())}
    (first, summary), *others = ((each, configs[each].summary) for each in first_users.values())
    rollouts = on_test_split(summary.rollouts, suite)
    for checkpoint, other in others:
        if unlike := differences(_identity_of(rollouts), _identity_of(on_test_split(other.rollouts, suite))):
            raise InputError(
                f"The configs of {first.path} and {checkpoint.path} ask for different rollouts: "
                f"{'; '.join(unlike.values())}. Evaluate them apart, or give one --config for both."
            )
    name = summary.empty_result.name
    return Plan(configs, rollouts, name, load, accelerator=accelerator, team=team or DistributedContext(), config=given)


def _configs(
    checkpoints: list[Checkpoint], given: Path | None, load: Load | None, name: str | None
) -> dict[Checkpoint, Config]:
    """Each checkpoint's config. A run's own also supplies the seed and the recipe that the checkpoint lacks."""
    read, configs = cache(lambda file: read_config(file, name)), {}
    for checkpoint in checkpoints:
        if given.is_dir() if given else not load:
            folders = [given, *given.glob(f"{RUNS_FOLDER}/*")] if given else checkpoint.folders
            own = read(find_config(folders, checkpoint.branch.id if checkpoint.has_run_id else None, checkpoint.path))
            checkpoint = _completed(checkpoint, own)
        else:
            own = read(given) if given else Config()
        if own.model is None and load is None:
            raise InputError(f"{own.file} names no model. Give it a model with a class_path, or give --load.")
        configs[checkpoint] = own
    return configs


def _completed(checkpoint: Checkpoint, own: Config) -> Checkpoint:
    seed, recipe = own.seed if checkpoint.training_seed is None else checkpoint.training_seed, checkpoint.branch.recipe
    if PARTIAL in recipe:
        parts = {"model": own.model, "data": own.data}
        named = {key: class_and_arguments(part.described) for key, part in parts.items() if part}
        recipe = as_recipe(named) | {key: value for key, value in recipe.items() if key != "path"}
    return replace(checkpoint, training_seed=seed, branch=replace(checkpoint.branch, recipe=recipe))


def _settings_of(rollouts: Rollouts | None) -> dict[str, Any]:
    if rollouts is None:
        return {}
    protocol = rollouts.protocol()
    return {"the suite's settings": protocol.pop("settings"), "conditions": rollouts.condition_names} | protocol


def _identity_of(rollouts: Rollouts | None) -> dict[str, Any]:
    if rollouts is None:
        return {}
    texts = (f"{each!r}{each.policy_latency or ''}" for each in rollouts.suite.conditions)
    conditions = (re.sub(r" at 0x\w+", "", text).encode() for text in texts)
    return _settings_of(rollouts) | {
        "suite": _described(rollouts.suite),
        "tasks": [task.name for task in rollouts.suite.tasks],
        "the conditions' digest": digest_of(conditions),
        "prepare": _described(rollouts.prepare),
        "max_batch": rollouts.max_batch,
    }


def _described(code: Any) -> dict[str, Any]:
    """A function's or an object's name and plain arguments. They can show only that it has changed."""
    if code is None or isinstance(code, partial):
        return as_recipe(code, "is")
    cells = inspect.getclosurevars(code).nonlocals if inspect.isfunction(code) else getattr(code, "__dict__", {})
    # A list or a dict may be a cache or a log, which changes as the work goes on.
    held = {
        name: value for name, value in cells.items() if isinstance(value, str | float | tuple | Path | partial | int)
    }
    return as_recipe({"is": getattr(code, "__qualname__", type(code)), **held})


def imported(option: str, path: str) -> Callable[..., Any]:
    """The function that an option names."""
    try:
        function = pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(f"{option} {path} cannot be imported: {error}. Expected my_module.my_function.") from None
    if not callable(function):
        raise InputError(f"{option} {path} must name a function, got a {type(function).__name__}.")
    return function


def on_test_split(during_training: Rollouts | None, suite: Suite | None) -> Rollouts | None:
    """Training's rollouts on the test split, with the suite's default number of episodes and all its conditions."""
    if during_training is None:
        return None if suite is None else Rollouts(suite, split="test")
    suite = suite or during_training.suite
    return replace(during_training, suite=suite, episodes=None, conditions=None, split="test", first_episode=0)
