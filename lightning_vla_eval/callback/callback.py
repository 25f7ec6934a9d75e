"""The hooks."""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, Literal

import pytorch_lightning
import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from lightning_vla_eval._checks import check_count
from lightning_vla_eval.analysis.score_records import HeldOutScores
from lightning_vla_eval.callback import monitors, validation_loop
from lightning_vla_eval.callback.evaluator import Evaluator, Results
from lightning_vla_eval.callback.keys import Mode
from lightning_vla_eval.callback.patches import Patches
from lightning_vla_eval.callback.publisher import Publisher
from lightning_vla_eval.callback.settings import Settings
from lightning_vla_eval.callback.trainer_checks import check_trainer, check_validation_runs
from lightning_vla_eval.callback.weights import watch_saves
from lightning_vla_eval.evaluation import Example, Rollouts
from lightning_vla_eval.evaluation.breakdown import Breakdown
from lightning_vla_eval.evaluation.team import ALONE, Team
from lightning_vla_eval.policy.checkpoints import warn_if_marked
from lightning_vla_eval.sim import Evaluation
from lightning_vla_eval.sim.records import new_run_id

MAX_SAMPLES = 4096


@dataclass
class _Run:
    """What lasts for one call of ``fit`` or ``validate``."""

    evaluator: Evaluator
    publisher: Publisher
    #: Undoes what forced the last validation.
    forced: ExitStack = field(default_factory=ExitStack)
    #: The keys that the module logs in validation, once they are known.
    module_keys: set[str] | None = None
    loaded_step: int | None = None
    results: Results | None = None
    fresh_keys: set[str] = field(default_factory=set)


# Both namespaces' Trainers check that a callback is of their own class.
_OtherCallback: Any = pytorch_lightning.Callback


class VLAEvalCallback(Callback, _OtherCallback):
    """At each validation, scores a policy on held-out demonstrations and plays it in a simulator.

    Args:
        policy: ``policy(module) -> Policy``; by default the module's ``configure_eval_policy()``.
        dataloader: the held-out data, or a list of loaders; by default the Trainer's validation data.
        unpack: ``unpack(batch) -> Example``; the default reads ``(observation, actions)`` pairs and LeRobot's dicts.
        num_samples: chunks drawn for each observation.
        max_examples: the size of a fixed, seeded subset spread over each held-out set. ``None`` takes all, and 0
            leaves the held-out pass out.
        rollouts: what to play in a simulator, by default on the ``"validation"`` split.
        name: put before each key, as in ``<name>/rollout/score``, so that several callbacks can run together.
        seed: picks the held-out subset and its noise.
        action_scale: what each action dimension is divided by before it is scored, so that a gripper or a unit does
            not drown the rest. ``"std"`` takes the held-out actions' standard deviations.
        action_groups: named lists of action dimensions, each of which gets an energy score of its own.
        executed: the first steps of a chunk that get an energy score of their own; by default those that the
            rollouts execute.
    """

    def __init__(
        self,
        policy: Callable[[Any], Any] | None = None,
        *,
        dataloader: Any = None,
        unpack: Callable[[Any], Example] | None = None,
        num_samples: int = 8,
        max_examples: int | None = 2048,
        rollouts: Rollouts | None = None,
        name: str | None = None,
        seed: int = 0,
        action_scale: Sequence[float] | Literal["std"] | None = None,
        action_groups: Mapping[str, Sequence[int]] | None = None,
        executed: int | None = None,
    ) -> None:
        check_count("num_samples", num_samples, minimum=2)
        if num_samples > MAX_SAMPLES:
            raise ValueError(f"num_samples must be at most {MAX_SAMPLES}, got {num_samples}.")
        check_count("seed", seed, minimum=0)
        if max_examples is not None:
            check_count("max_examples", max_examples, minimum=0)
        if policy is not None and (not callable(policy) or isinstance(policy, torch.nn.Module)):
            raise TypeError(f"policy must be a function from the module to a Policy, got {type(policy).__name__}.")
        if rollouts is not None and not isinstance(rollouts, Rollouts):
            raise TypeError(f"rollouts must be Rollouts(suite, ...), got {type(rollouts).__name__}.")
        if name is not None and not re.fullmatch(r"[\w.\-]+", name):
            raise ValueError(f"name may hold letters, digits and . _ - only, got {name!r}.")
        self.name = name
        #: The latest rollouts: their episodes, step and protocol.
        self.last_evaluation: Evaluation | None = None
        rollouts = rollouts and rollouts.with_default_split("validation")
        if executed is None and rollouts:
            executed = rollouts.execute or rollouts.suite.default_execute
        by_data = isinstance(action_scale, str) and action_scale == "std"
        breakdown = Breakdown(None if by_data else action_scale, dict(action_groups or {}), executed)  # type: ignore[arg-type]
        self.settings = Settings(
            policy, dataloader, unpack, num_samples, max_examples, rollouts, int(seed), breakdown, by_data
        )
        self._prefix = f"{name}/" if name else ""
        self._state: dict[str, Any] = {}
        self._own_patches = Patches()
        self._run: _Run | None = None

    @cached_property  # Lightning reads it at every hook
    def state_key(self) -> str:
        return self._generate_state_key(name=self.name)

    def state_dict(self) -> dict[str, Any]:
        return dict(self._state)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._state = dict(state_dict)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        # Handing over `log` is the Trainer's only contact with a callback before it turns away a module without a
        # validation_step, so the loop has to be lent here.
        if name == "log" and isinstance(module := getattr(value, "__self__", None), torch.nn.Module):
            trainer: Any = module.trainer
            if trainer.state.fn in ("fit", "validate"):
                validation_loop.lend_loop(trainer, module, self._patches(trainer))  # type: ignore[arg-type]

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage not in ("fit", "validate"):
            return
        check_trainer(trainer, [callback.name for callback in _all_ours(trainer)])
        if not self._state or (stage == "fit" and trainer.global_step == 0):
            self._state = {"run": new_run_id(), "training_seed": torch.initial_seed(), "validations": 0}
        settings = self.settings.shrunken() if _is_dev_run(trainer) else self.settings
        evaluator = Evaluator(settings, trainer, pl_module, Team.joined() if trainer.world_size > 1 else ALONE)
        self._run = run = _Run(evaluator, Publisher(trainer, pl_module, self._prefix, evaluator.runner))
        if trainer.world_size > 1 and not validation_loop.is_lent(trainer):
            validation_loop.include_empty_ranks(trainer, self._patches(trainer))
        if stage == "fit":
            watch_saves(trainer, lambda: run.results.weights if run.results else None, self._patches(trainer))
        else:
            # Lightning 2.4 shows a checkpoint to callbacks only in `fit`.
            self._patches(trainer).after_next(pl_module, "on_load_checkpoint", partial(self._note_loaded, trainer, run))

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if trainer.state.fn != "validate":
            warn_if_marked(checkpoint, trainer.ckpt_path)

    def on_sanity_check_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._run:
            self._run.module_keys = set(trainer.callback_metrics)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if run := self._run:
            self._patches(trainer).after_next(pl_module, "on_train_start", lambda: self._start_training(trainer, run))

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        if self._run:
            self._run.evaluator.held_out.training_episodes.add(batch)

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        if self._run:
            self._run.fresh_keys.clear()
        if self._run and validation_loop.is_last_batch(trainer):
            self._state["ends_epoch_forced"] = trainer.is_last_batch
            validation_loop.force_validation(trainer, _all_ours(trainer)[0]._forced())

    def on_validation_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # By the end of the module's hook, averaged weights are swapped in whatever the callbacks' order, and unlike
        # a batch hook it is reached by every rank.
        if run := self._run:
            self._patches(trainer).after_next(
                pl_module, "on_validation_epoch_start", lambda: self._evaluate(trainer, run)
            )

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        run = self._run
        if run is None or run.results is None or trainer.sanity_checking:
            return
        run.fresh_keys = run.publisher.log(run.results, self._patches(trainer))
        # Each call of validate() stands alone: it may score other weights at the same step.
        identity = self._state["run"] if trainer.state.fn == "fit" else new_run_id()
        stamp = identity, self.name, self._step(trainer, run), self._state["training_seed"]
        scores, played = run.results.scores, run.results.rollouts
        evaluation = Evaluation(*stamp, played.protocol, played.episodes) if played else None
        self.last_evaluation = evaluation or self.last_evaluation
        if not _is_dev_run(trainer):
            run.publisher.store(HeldOutScores(*stamp, scores) if scores else None, evaluation)
        run.publisher.draw(run.results, evaluation)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._state.pop("ends_epoch_forced", None)
        self._forced().close()

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._close(trainer)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._close(trainer)

    def _patches(self, trainer: Trainer) -> Patches:
        """One set for all of a Trainer's callbacks, as each may patch over another."""
        return next(iter(_all_ours(trainer)), self)._own_patches

    def _forced(self) -> ExitStack:
        return self._run.forced if self._run else ExitStack()

    def _modes(self) -> dict[str, Mode]:
        return {self._prefix + key: mode for key, mode in self._run.evaluator.modes.items()} if self._run else {}

    def _step(self, trainer: Trainer, run: _Run) -> int:
        return trainer.global_step if run.loaded_step is None else run.loaded_step

    def _note_loaded(self, trainer: Trainer, run: _Run, checkpoint: dict[str, Any]) -> None:
        warn_if_marked(checkpoint, trainer.ckpt_path)
        run.loaded_step = checkpoint.get("global_step")
        self._state = dict(checkpoint.get("callbacks", {}).get(self.state_key, self._state))

    def _start_training(self, trainer: Trainer, run: _Run) -> None:
        keys = [key for callback in _all_ours(trainer) for key in callback._modes()]
        is_lent = validation_loop.is_lent(trainer)
        check_validation_runs(any(run.evaluator.team.gather(lambda: validation_loop.has_batches(trainer))))
        run.evaluator.check()
        monitors.check_keys(trainer, keys, run.module_keys, is_lent)
        if is_lent:
            monitors.keep_epoch_end_saves(trainer, keys, self._patches(trainer))
        if self._state.pop("ends_epoch_forced", False):
            validation_loop.resume_from_forced_validation(trainer, self._patches(trainer))
        monitors.bind_monitors(trainer, self._modes(), lambda key: key in run.fresh_keys, self._patches(trainer))
        run.evaluator.held_out.check_for_training_data()
        if self is _all_ours(trainer)[0]:
            run.publisher.lay_out(keys)

    def _evaluate(self, trainer: Trainer, run: _Run) -> None:
        run.evaluator.check()
        if not trainer.sanity_checking:
            run.results = run.evaluator.evaluate(self._count_validation(trainer), self._step(trainer, run))
        validation_loop.rewind(trainer)

    def _count_validation(self, trainer: Trainer) -> bool:
        """Whether rollouts are due."""
        if trainer.state.fn != "fit" or self.settings.rollouts is None:
            return True
        self._state["validations"] += 1
        is_last = validation_loop.is_last_batch(trainer) or (trainer.should_stop and trainer.fit_loop._can_stop_early)
        return is_last or self._state["validations"] % self.settings.rollouts.every_n_validations == 0

    def _close(self, trainer: Trainer) -> None:
        self._forced().close()
        self._patches(trainer).undo()
        run, self._run = self._run, None
        if run:
            run.evaluator.close()
            run.publisher.store()


def _is_dev_run(trainer: Any) -> bool:
    return bool(trainer.fast_dev_run)


def _all_ours(trainer: Any) -> list[VLAEvalCallback]:
    return [callback for callback in trainer.callbacks if isinstance(callback, VLAEvalCallback)]
